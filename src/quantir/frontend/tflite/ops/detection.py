"""The custom op that ends an SSD: decode boxes by their anchors, and keep the best that do not overlap."""

from __future__ import annotations

import struct
from dataclasses import replace
from typing import Any

import numpy as np
from flatbuffers import flexbuffers

from quantir.errors import InvalidModelError, ShapeError
from quantir.frontend.tflite.node import Converter, Node
from quantir.frontend.tflite.ops.arithmetic import dequantized
from quantir.graph import Builder, Value
from quantir.graph.casts import cast
from quantir.graph.detection import NonMaxSuppression
from quantir.graph.movement import along, concatenate, extend, move_axis, narrow, take, take_along, unsqueeze
from quantir.graph.ordering import top_k
from quantir.graph.reductions import reduce
from quantir.shape_library import show
from quantir.shape_library.symbolic import Extent, minimum

_MOST_OPTIONS = 64
_INERT = (
    "_output_quantized",
    "_output_types",
    "_output_shapes",
    "_support_output_type_float_in_quantized_op",
)
"""Notes from TensorFlow to its converter, which old files keep."""


def _options(data: bytes) -> dict[str, Any]:
    """A FlexBuffer's map. Only its numbers are read, since other values could nest without end."""
    try:
        entries = flexbuffers.GetRoot(data).AsMap
        if len(entries) > _MOST_OPTIONS:
            raise ValueError(len(entries))
        pairs = [(entries.Keys[i].AsKey, entries.Values[i]) for i in range(len(entries))]
        return {key: value.Value if value.IsNumeric or value.IsBool else None for key, value in pairs}
    except (struct.error, AssertionError, LookupError, TypeError, ValueError) as error:
        raise InvalidModelError("its custom options are damaged") from error


def _decode(g: Builder, node: Node) -> Value:
    """[anchors, 4] corners, from centres and sizes that are relative to the anchors'. It works in float64."""
    codes, anchors = (cast(g, dequantized(g, node, i), np.float64) for i in (0, 2))
    scales = g.constant(np.array([node.need(f"{name}_scale") for name in "yxhw"], np.float32), np.float64)
    codes = narrow(g, g.reshape(codes, codes.shape[1:]), 1, 0, 4) / scales  # The rest are key points.
    (offsets, logs), (centres, sizes) = ([narrow(g, x, 1, i, 2) for i in (0, 2)] for x in (codes, anchors))
    centre, half = (
        cast(g, x, np.float32) for x in (offsets * sizes + centres, 0.5 * g.map("exp", logs) * sizes)
    )
    return concatenate(g, [centre - half, centre + half], 1)


def _suppress(g: Builder, node: Node, boxes: Value, scores: Value, most: int) -> Value:
    """For each row of scores, the numbers of the boxes that are kept, and then -1."""
    overlap, least = (np.float32(node.need(f"nms_{name}_threshold")) for name in ("iou", "score"))
    if not 0 < overlap <= 1:
        raise InvalidModelError(f"its nms_iou_threshold is {overlap}, but must be above 0 and at most 1")
    floor = min(np.nextafter(least, -np.inf), least - np.finfo(np.float32).tiny)  # The least score counts.
    count = g.abbreviated(minimum(most, scores.shape[1]))
    operands = unsqueeze(g, boxes, [0]), unsqueeze(g, scores, [0]), g.holding(count)
    op = NonMaxSuppression((1, scores.shape[0], count))
    return g.reshape(g.apply(op, *operands, g.constant(overlap), g.constant(floor)), op.shape[1:])


def _by_class(g: Builder, node: Node, boxes: Value, scores: Value, most: int) -> list[Value]:
    """Suppress within each class, and keep the best of all."""
    scores = move_axis(g, scores, 0, 1)
    kept = _suppress(g, node, boxes, scores, min(node.get("detections_per_class", 100), most))
    ranked = g.where(kept >= 0, take_along(g, scores, g.map("maximum", kept, 0), 1), -np.inf)
    ranked, numbers = (g.reshape(x, [kept.count]) for x in (ranked, kept))
    best = top_k(g, ranked, 0, minimum(most, kept.count), largest=True)
    return [
        take(g, numbers, best, 0),
        *(unsqueeze(g, x, [1]) for x in (best / kept.shape[1], take(g, ranked, best, 0))),
    ]


def _across_classes(
    g: Builder, node: Node, boxes: Value, scores: Value, most: int, labels: int
) -> list[Value]:
    """Suppress by each box's best score, and give each box that is kept its best classes."""
    kept = _suppress(g, node, boxes, along(g, reduce(g, "maximum", scores, [1]), 1, 2), most)
    kept = g.reshape(kept, [kept.count])
    scores = take(g, scores, g.map("maximum", kept, 0), 0)
    classes = top_k(g, scores, 1, minimum(labels, scores.shape[1]), largest=True)
    return [kept, classes, take_along(g, scores, classes, 1)]


def _post_process(g: Builder, given: Node) -> list[Value]:
    """Boxes, classes, scores and their number. Rows past the last detection are zeros."""
    node = replace(given, attributes=_options(given.operator.custom_options))
    node.ignore(*_INERT, "detections_per_class")
    count, most, labels = map(node.need, ("num_classes", "max_detections", "max_classes_per_detection"))
    shapes: list[Any] = [node[i].shape for i in range(3)]
    if (
        list(map(len, shapes)) != [3, 3, 2]
        or shapes[1][2] - count not in (0, 1)
        or min(count, most, labels) < 1
    ):
        raise ShapeError(f"it cannot find {most} boxes of {count} classes in {', '.join(map(show, shapes))}")
    g.require_at_most(4, shapes[0][2], "a box needs 4 numbers")
    for a, b in zip((*shapes[0][:2], *shapes[1][:2], shapes[2][1]), (*(1, shapes[2][0]) * 2, 4), strict=True):
        g.same(a, b, "it takes one image, with a box and scores for each anchor")

    boxes, scores = _decode(g, node), g.reshape(dequantized(g, node, 1), shapes[1][1:])
    scores = narrow(g, scores, 1, scores.shape[1] - count, count)  # Without the background.
    is_regular = node.get("use_regular_nms")
    if is_regular:
        kept, classes, scores = _by_class(g, node, boxes, scores, most)
    else:
        kept, classes, scores = _across_classes(g, node, boxes, scores, most, labels)
    node.check_read()

    def rows(x: Value) -> Value:
        """[detections, labels, ...] as [1, most * labels, ...]."""
        x = g.where(along(g, kept >= 0, 0, x.rank), cast(g, x, np.float32), 0)
        full: list[Extent] = [most * labels, 1] if is_regular else [most, labels]
        missing = [a - b for a, b in zip((*full, *x.shape[2:]), x.shape, strict=True)]
        x = extend(g, x, [0] * x.rank, missing, g.constant(0, np.float32))
        return g.reshape(x, [1, most * labels, *x.shape[2:]])

    corners = g.broadcast(unsqueeze(g, take(g, boxes, g.map("maximum", kept, 0), 0), [1]), (*scores.shape, 4))
    return [*map(rows, (corners, classes, scores)), reduce(g, "add", cast(g, kept >= 0, np.float32), [0])]


CONVERTERS: dict[str, Converter] = {"custom TFLite_Detection_PostProcess": _post_process}
