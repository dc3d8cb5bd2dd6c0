"""Operators that write elements by index."""

from __future__ import annotations

import numpy as np

from quantir.errors import ShapeError
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.frontend.onnx.ops.indexing import coordinates, from_front
from quantir.frontend.onnx.ops.movement import require_shape
from quantir.graph import Value
from quantir.graph.casts import cast, widened
from quantir.graph.movement import put_along, scatter, unsqueeze
from quantir.shape_library.movement import axis_in
from quantir.shape_library.symbolic import minimum

_COMBINE = {"none": "", "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


def _written(g: OnnxBuilder, call: Call, x: Value, updates: Value, combine: str) -> Value:
    indices = call[1]
    if call.op != "ScatterND":
        axis = axis_in(call.get("axis", 0), x.rank)
        require_shape(g, updates, indices.shape, "its update tensor")
        return put_along(g, x, updates, from_front(g, indices, x.shape[axis]), axis, combine)
    if indices.shape[-1] == 0:  # Each update is a whole tensor, and so the one entry of a new axis.
        x, indices = unsqueeze(g, x, [0]), g.broadcast(g.constant(0), (*indices.shape[:-1], 1))
    columns, follows = coordinates(g, x, indices, 0)
    require_shape(g, updates, [*indices.shape[:-1], *x.shape[len(columns) :]], "its update tensor")
    return g.reshape(scatter(g, x, updates, columns, follows, combine), call[0].shape)


def _mean(g: OnnxBuilder, call: Call, x: Value, updates: Value) -> Value:
    """An element counts as one of its own terms. A mean of integers is rounded down."""
    wide = x.dtype if x.is_float else np.dtype(np.uint64 if x.is_unsigned else np.int64)
    total = _written(g, call, cast(g, x, wide), cast(g, updates, wide), "add")
    ones = (g.broadcast(g.constant(1, wide), each.shape) for each in (x, updates))
    counts = _written(g, call, next(ones), next(ones), "add")
    return (total if x.is_float else total - total % counts) / counts


def _scatter(g: OnnxBuilder, call: Call) -> Value:
    """Updates are applied in row-major order, so the last one for an element wins."""
    x, updates, reduction = call[0], call[2], call.choice("reduction", *_COMBINE, "mean")
    if updates.dtype != x.dtype:
        raise ShapeError(f"the updates are {updates.dtype.name}, but the data is {x.dtype.name}")
    g.require_at_most(minimum(updates.count, 1), x.count, "an index is out of range: the data is empty")
    if reduction != "none":
        x, updates = widened(g, x), widened(g, updates)
    result = (
        _mean(g, call, x, updates)
        if reduction == "mean"
        else _written(g, call, x, updates, _COMBINE[reduction])
    )
    return cast(g, result, call[0].dtype)


OPERATORS: dict[str, Operator] = dict.fromkeys(("Scatter", "ScatterElements", "ScatterND"), _scatter)
