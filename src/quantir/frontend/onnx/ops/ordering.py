"""Operators that depend on the order along one axis: running sums, and the largest elements."""

from __future__ import annotations

from quantir.errors import ShapeError
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.graph import Value
from quantir.graph.casts import cast, widened
from quantir.graph.movement import along, extend, narrow, reverse, squeeze, take_along
from quantir.graph.ordering import top_k
from quantir.graph.reductions import position_of, reduce, scan
from quantir.shape_library.movement import axis_in
from quantir.shape_library.symbolic import Extent


def _one_integer(g: OnnxBuilder, value: Value, what: str) -> Extent:
    if value.count != 1:
        raise ShapeError(f"its {what} has {value.count} elements, but must have one")
    return g.extents(g.reshape(value, []))[0]


def running_sum(
    g: OnnxBuilder,
    x: Value,
    axis: int,
    exclusive: bool = False,
    backwards: bool = False,
    function: str = "add",
) -> Value:
    size, start = x.shape[axis], g.constant(function == "multiply", x.dtype)
    terms = reverse(g, x, [axis] if backwards else [])
    if exclusive:  # Shifted, because subtracting an element again would keep its rounding error, or its NaN.
        before = [int(i == axis) for i in range(x.rank)]
        terms = narrow(g, extend(g, terms, before, [0] * x.rank, start), axis, 0, size)
    return reverse(g, scan(g, function, terms, axis), [axis] if backwards else [])


def _cumulative(g: OnnxBuilder, call: Call) -> Value:
    x, axis = call[0], _one_integer(g, call[1], "axis")
    function = "add" if call.op == "CumSum" else "multiply"
    options = bool(call.get("exclusive", 0)), bool(call.get("reverse", 0)), function
    if isinstance(axis, int):
        return running_sum(g, x, axis_in(axis, x.rank), *options)
    for low, high in ((-x.rank, axis), (axis, x.rank - 1)):
        g.require_at_most(low, high, f"its axis is out of range for rank {x.rank}")
    result, chosen = running_sum(g, x, 0, *options), g.holding(axis) % x.rank
    for other in range(1, x.rank):
        result = g.where(chosen.equals(other), running_sum(g, x, other, *options), result)
    return result


def _top_k(g: OnnxBuilder, call: Call) -> list[Value]:
    """Equal elements keep their order, and NaN is larger than every number."""
    call.ignore("sorted")  # Without it any order will do.
    x, axis = call[0], axis_in(call.get("axis", -1), call[0].rank)
    count = call.need("k") if call.opset < 10 else _one_integer(g, call[1], "k")
    for low, high in ((0, count), (count, x.shape[axis])):
        g.require_at_most(low, high, f"k must be from 0 to the axis's size of {x.shape[axis]}")
    indices = top_k(g, x, axis, count, bool(call.get("largest", 1)))
    return [take_along(g, x, indices, axis), indices]


def _hardmax(g: OnnxBuilder, call: Call) -> Value:
    """Before opset 13, all axes from `axis` on count as one."""
    x = call[0]
    axis = axis_in(call.get("axis", -1 if call.opset >= 13 else 1), x.rank)
    rows = x if call.opset >= 13 else g.op("Flatten", x, axis=axis)
    axis = axis if call.opset >= 13 else 1
    first = position_of(g, rows, reduce(g, "maximum", widened(g, rows), [axis]), axis)
    hot = first.equals(along(g, g.iota(rows.shape[axis]), axis, rows.rank))
    return g.reshape(cast(g, hot, x.dtype), x.shape)


def _arg_extremum(g: OnnxBuilder, call: Call) -> Value:
    x, axis = call[0], axis_in(call.get("axis", 0), call[0].rank)
    g.require_at_most(1, x.shape[axis], f"axis {axis} is empty, so it has no extremum")
    extreme = reduce(g, "maximum" if call.op == "ArgMax" else "minimum", widened(g, x), [axis])
    result = position_of(g, x, extreme, axis, call.get("select_last_index", 0))
    return result if call.get("keepdims", 1) else squeeze(g, result, [axis])


OPERATORS: dict[str, Operator] = {
    "ArgMax": _arg_extremum,
    "ArgMin": _arg_extremum,
    "CumProd": _cumulative,
    "CumSum": _cumulative,
    "Hardmax": _hardmax,
    "TopK": _top_k,
}
