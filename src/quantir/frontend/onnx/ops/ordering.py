"""Operators that depend on the order along one axis: running sums, and the largest elements."""

from __future__ import annotations

import numpy as np

from quantir.errors import ShapeError
from quantir.frontend.onnx.ops.elementwise import cast, widened
from quantir.frontend.onnx.ops.indexing import extend, iota
from quantir.frontend.onnx.ops.movement import along, narrow, reshape, squeeze
from quantir.frontend.onnx.ops.reductions import reduce
from quantir.frontend.onnx.trace import Call, Operator, Trace, Value
from quantir.shape_library.movement import axis_in
from quantir.shape_library.symbolic import Extent


def _wide(g: Trace, x: Value) -> Value:
    return widened(g, x) if x.is_float else cast(g, x, np.int64)


def _one_integer(g: Trace, value: Value, what: str) -> Extent:
    if value.count != 1:
        raise ShapeError(f"its {what} has {value.count} elements, but must have one")
    return g.extents(reshape(g, value, []))[0]


def running_sum(g: Trace, x: Value, axis: int, exclusive: bool = False, reverse: bool = False) -> Value:
    size = x.shape[axis]

    def oriented(value: Value) -> Value:
        return narrow(g, value, axis, size - 1, size, step=-1) if reverse else value

    terms = oriented(_wide(g, x))
    if exclusive:  # Shifted, because subtracting an element again would keep its rounding error, or its NaN.
        before = [int(i == axis) for i in range(x.rank)]
        terms = narrow(g, extend(g, terms, before, [0] * x.rank, g.constant(0, terms.dtype)), axis, 0, size)
    sums = g.step("CumSum", [terms], terms.dtype, terms.shape, axis=axis)
    return cast(g, oriented(sums), x.dtype)


def _cumulative_sum(g: Trace, call: Call) -> Value:
    x, axis = call[0], _one_integer(g, call[1], "axis")
    options = bool(call.get("exclusive", 0)), bool(call.get("reverse", 0))
    if isinstance(axis, int):
        return running_sum(g, x, axis_in(axis, x.rank), *options)
    for low, high in ((-x.rank, axis), (axis, x.rank - 1)):
        g.require_at_most(low, high, f"its axis is out of range for rank {x.rank}")
    result, chosen = running_sum(g, x, 0, *options), g.op("Mod", g.holding(axis), x.rank)
    for other in range(1, x.rank):
        result = g.op("Where", g.op("Equal", chosen, other), running_sum(g, x, other, *options), result)
    return result


def _top_k(g: Trace, call: Call) -> list[Value]:
    """Equal elements keep their order, and NaN is larger than every number."""
    call.ignore("sorted")  # Without it any order will do.
    x, axis = call[0], axis_in(call.get("axis", -1), call[0].rank)
    count = call.need("k") if call.opset < 10 else _one_integer(g, call[1], "k")
    for low, high in ((0, count), (count, x.shape[axis])):
        g.require_at_most(low, high, f"k must be from 0 to the axis's size of {x.shape[axis]}")
    keys = _wide(g, x)
    if x.dtype == np.uint64:
        keys = g.op("BitwiseXor", keys, -(2**63))
    order = g.step("ArgSort", [keys], np.int64, x.shape, axis=axis, descending=bool(call.get("largest", 1)))
    indices = narrow(g, order, axis, 0, count)
    return [g.op("GatherElements", x, indices, axis=axis), indices]


def _hardmax(g: Trace, call: Call) -> Value:
    """Before opset 13, all axes from `axis` on count as one."""
    x = call[0]
    axis = axis_in(call.get("axis", -1 if call.opset >= 13 else 1), x.rank)
    rows = x if call.opset >= 13 else g.op("Flatten", x, axis=axis)
    axis = axis if call.opset >= 13 else 1
    first = _position_of_extremum(g, "Max", rows, axis)
    hot = g.op("Equal", first, along(g, iota(g, rows.shape[axis]), axis, rows.rank))
    return reshape(g, cast(g, hot, x.dtype), x.shape)


def _position_of_extremum(g: Trace, combine: str, x: Value, axis: int, last: bool = False) -> Value:
    """Where the first or last maximum or minimum is, with the axis kept. A NaN counts as either."""
    x = widened(g, x)
    found = g.op("Equal", x, reduce(g, combine, x, [axis]))
    found = g.op("Or", found, g.op("IsNaN", x)) if x.is_float else found
    elsewhere = g.holding(0 if last else x.shape[axis] - 1)
    positions = g.op("Where", found, along(g, iota(g, x.shape[axis]), axis, x.rank), elsewhere)
    return reduce(g, "Max" if last else "Min", positions, [axis])


def _arg_extremum(g: Trace, call: Call) -> Value:
    x, axis = call[0], axis_in(call.get("axis", 0), call[0].rank)
    g.require_at_most(1, x.shape[axis], f"axis {axis} is empty, so it has no extremum")
    result = _position_of_extremum(g, call.op.removeprefix("Arg"), x, axis, call.get("select_last_index", 0))
    return result if call.get("keepdims", 1) else squeeze(g, result, [axis])


OPERATORS: dict[str, Operator] = {
    "ArgMax": _arg_extremum,
    "ArgMin": _arg_extremum,
    "CumSum": _cumulative_sum,
    "Hardmax": _hardmax,
    "TopK": _top_k,
}
