"""Operators that write elements by index, and NonZero, which is made from one."""

from __future__ import annotations

import numpy as np

from quantir.errors import ShapeError
from quantir.frontend.onnx.ops.elementwise import cast, widened
from quantir.frontend.onnx.ops.indexing import coordinates_of, iota
from quantir.frontend.onnx.ops.movement import along, concatenate, expand, narrow, require_shape, reshape
from quantir.frontend.onnx.ops.ordering import running_sum
from quantir.frontend.onnx.ops.reductions import reduce
from quantir.frontend.onnx.ops.unsupported import refuse
from quantir.frontend.onnx.trace import Call, Operator, Trace, Value
from quantir.shape_library import show
from quantir.shape_library.movement import axis_in
from quantir.shape_library.symbolic import maximum, minimum, product

_COMBINE = {"none": None, "add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}


def _scatter(g: Trace, call: Call) -> Value | list[Value]:
    """Updates are applied in row-major order, so the last one for an element wins."""
    x, indices, updates = call[0], call[1], call[2]
    if (reduction := call.choice("reduction", *_COMBINE, "mean")) == "mean":
        return refuse(g, call, "reduction='mean' is not supported. Divide a scattered sum by its count.")
    if updates.dtype != x.dtype:
        raise ShapeError(f"the updates are {updates.dtype.name}, but the data is {x.dtype.name}")
    g.require_at_most(minimum(updates.count, 1), x.count, "an index is out of range: the data is empty")
    if combine := _COMBINE[reduction]:
        x, updates = widened(g, x), widened(g, updates)
    if call.op == "ScatterND":
        *leading, depth = indices.shape
        if not isinstance(depth, int) or depth > x.rank:
            raise ShapeError(f"the indices {show(indices.shape)} do not address the data {show(x.shape)}")
        require_shape(g, updates, [*leading, *x.shape[depth:]], "its update tensor")
        rows = product(leading)
        operands = [x, reshape(g, indices, [rows, depth]), reshape(g, updates, [rows, *x.shape[depth:]])]
        result = g.step("ScatterND", operands, x.dtype, x.shape, combine=combine)
    else:
        if indices.rank != x.rank:
            raise ShapeError(f"the data {show(x.shape)} and the indices {show(indices.shape)} differ in rank")
        require_shape(g, updates, indices.shape, "its update tensor")
        axis = axis_in(call.get("axis", 0), x.rank)
        result = g.step(
            "ScatterElements", [x, indices, updates], x.dtype, x.shape, combine=combine, axis=axis
        )
    return cast(g, result, call[0].dtype)


def _non_zero(g: Trace, call: Call) -> Value:
    """Each element's position goes to the slot that counts the non-zeros up to it. Zeros share slot 0."""
    x = call[0]
    chosen = cast(g, cast(g, reshape(g, x, [x.count]), bool), np.int64)
    count = maximum(g.extents(reduce(g, "Add", chosen, [0]))[0], 0)
    slots = g.op("Mul", running_sum(g, chosen, 0), chosen)
    found = g.op("ScatterElements", expand(g, g.constant(0), [x.count + 1]), slots, iota(g, x.count))
    flat = along(g, narrow(g, found, 0, 1, count), 1, 2)
    return concatenate(g, coordinates_of(g, flat, x.shape) or [narrow(g, flat, 0, 0, 0)], 0)


OPERATORS: dict[str, Operator] = {
    "NonZero": _non_zero,
    **dict.fromkeys(("Scatter", "ScatterElements", "ScatterND"), _scatter),
}
