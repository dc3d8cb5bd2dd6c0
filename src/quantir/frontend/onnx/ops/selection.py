"""Operators whose results have sizes that depend on the values of their inputs."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

from quantir.errors import ShapeError
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.graph import Value
from quantir.graph.casts import cast, widened
from quantir.graph.detection import non_max_suppression
from quantir.graph.movement import concatenate, split
from quantir.graph.reductions import require_all
from quantir.graph.selection import compress, nonzero, unique


def _compress(g: OnnxBuilder, call: Call) -> Value:
    """The condition may be shorter than the axis."""
    if call[1].rank != 1:
        raise ShapeError(f"its condition has rank {call[1].rank}, but must be a vector")
    return compress(g, call[0], call[1], call.get("axis"))


def _unique(g: OnnxBuilder, call: Call) -> list[Value]:
    """All NaNs count as one value, as they do in NumPy."""
    return list(unique(g, call[0], call.get("axis"), sort=bool(call.choice("sorted", 1, 0)), equal_nan=True))


def _scalar(g: OnnxBuilder, call: Call, index: int, dtype: DTypeLike) -> Value | None:
    if (value := call.optional(index)) is None:
        return None
    g.same(value.count, 1, f"its input {index} must have one element")
    return cast(g, g.reshape(value, []), dtype)


def _non_max_suppression(g: OnnxBuilder, call: Call) -> Value:
    boxes, scores = widened(g, call[0]), widened(g, call[1])
    if boxes.rank != 3:
        raise ShapeError(f"its boxes have rank {boxes.rank}, but must have rank 3")
    first, second = split(g, boxes, 2, [2, 2])
    if call.choice("center_point_box", 0, 1):
        corners = [first - second / 2, first + second / 2]
    else:  # Any two opposite corners.
        corners = [g.map("minimum", first, second), g.map("maximum", first, second)]
    most, overlap = (
        _scalar(g, call, 2, np.int64),
        _scalar(g, call, 3, boxes.dtype) or g.constant(0, boxes.dtype),
    )
    require_all(g, (overlap >= 0) & (overlap <= 1), "its iou_threshold must be from 0 to 1")
    count, floor = g.extents(most)[0] if most else 0, _scalar(g, call, 4, scores.dtype)
    return non_max_suppression(g, concatenate(g, corners, 2), scores, count, overlap, floor)


OPERATORS: dict[str, Operator] = {
    "Compress": _compress,
    "NonMaxSuppression": _non_max_suppression,
    "NonZero": lambda g, call: nonzero(g, call[0]),
    "Unique": _unique,
}
