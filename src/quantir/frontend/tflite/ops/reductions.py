"""Ops that combine or order the elements along axes."""

from __future__ import annotations

from functools import partial

import numpy as np

from quantir.arithmetic.fixed_point import quantize_multiplier
from quantir.frontend.calls import OnnxBuilder
from quantir.frontend.tflite.node import Converter, Node, by_type, to_result
from quantir.graph import Builder, Value
from quantir.graph.casts import cast
from quantir.graph.composites import mean
from quantir.graph.fixed_point import top_bit
from quantir.graph.movement import squeeze, take_along
from quantir.graph.ordering import top_k
from quantir.graph.reductions import position_of, reduce
from quantir.shape_library.movement import axis_in
from quantir.shape_library.symbolic import maximum, product

_EXTREMES = {
    "REDUCE_MAX": "maximum",
    "REDUCE_MIN": "minimum",
    "REDUCE_ANY": "maximum",
    "REDUCE_ALL": "minimum",
}


def _axes(g: Builder, node: Node) -> list[int]:
    """An axis may be named twice."""
    return sorted({axis_in(axis, node[0].rank) for axis in g.integers(node[1], "axes")})


def _reduce(function: str, g: Builder, node: Node) -> Value:
    return reduce(g, function, node[0], _axes(g, node), node.get("keepDims", False))


def _mean(g: Builder, node: Node) -> Value:
    x = node[0] if node[0].is_float else cast(g, node[0], np.int64)
    return cast(g, mean(g, x, _axes(g, node), node.get("keepDims", False)), node[0].dtype)


def _quantized_sum(g: Builder, node: Node) -> Value:
    """For a mean, the multiplier is divided by the count, after a shift that keeps its precision."""
    x, axes, codes = node[0], _axes(g, node), node.tensor(0).affine
    count = g.holding(product([x.shape[axis] for axis in axes]))
    total = reduce(g, "add", cast(g, x, np.int32), axes, node.get("keepDims", False))
    total = total - cast(g, count, np.int32) * codes.zero_point
    real = node.ratio(0)
    if node.op == "SUM":
        return to_result(g, node, total, real)
    multiplier, shift = map(int, quantize_multiplier(real))
    count = g.map("maximum", count, 1)
    extra = g.map("minimum", top_bit(g, count), min(32, 31 + shift))
    factors = g.map("shift_left", multiplier, extra) / count, shift - extra
    return to_result(g, node, total, (cast(g, factors[0], np.int32), cast(g, factors[1], np.int32)))


def _position(function: str, g: Builder, node: Node) -> Value:
    node.ignore("outputType")  # The tensor says it.
    x, (axis,) = node[0], _axes(g, node)
    place = position_of(g, x, reduce(g, function, x, [axis]), axis)
    return cast(g, squeeze(g, place, [axis]), node.result.dtype)


def _top_k(g: Builder, node: Node) -> list[Value]:
    x, (count,) = node[0], g.extents(node[1])
    g.require_at_most(0, count, "its count is negative")
    g.require_at_most(count, x.shape[-1], "its count is larger than the last axis")
    places = top_k(g, x, x.rank - 1, maximum(count, 0), largest=True)
    return [take_along(g, x, places, x.rank - 1), cast(g, places, node.operator.outputs[1].dtype)]


def _cumsum(g: OnnxBuilder, node: Node) -> Value:
    return g.op(
        "CumSum", node[0], node[1], **{name: int(node.get(name, 0)) for name in ("exclusive", "reverse")}
    )


CONVERTERS: dict[str, Converter] = {
    **{name: partial(_reduce, function) for name, function in _EXTREMES.items()},
    "ARG_MAX": partial(_position, "maximum"),
    "ARG_MIN": partial(_position, "minimum"),
    "CUMSUM": by_type(_cumsum),
    "MEAN": by_type(_mean, _quantized_sum),
    "REDUCE_PROD": by_type(partial(_reduce, "multiply")),
    "SUM": by_type(partial(_reduce, "add"), _quantized_sum),
    "TOPK_V2": _top_k,
}
