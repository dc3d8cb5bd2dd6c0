"""Operators that look elements up by index, or make indices."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from quantir.errors import InvalidModelError, ShapeError
from quantir.frontend.onnx.ops.elementwise import cast, widened
from quantir.frontend.onnx.ops.movement import along, listed, narrow, reshape, squeeze
from quantir.frontend.onnx.tensors import dtype_of
from quantir.frontend.onnx.trace import SMALL, Call, Operator, Trace, Value
from quantir.shape_library import show
from quantir.shape_library.movement import axes_in, axis_in
from quantir.shape_library.symbolic import Extent, at_most, maximum, product


def iota(g: Trace, count: Extent) -> Value:
    """0, 1, ... as int64."""
    return g.step("Iota", [], np.int64, [count])


def flat_index(g: Trace, coordinates: Sequence[Value], sizes: Sequence[Extent]) -> Value:
    """The position in row-major order, from the index on each axis."""
    index = coordinates[0]
    for coordinate, size in zip(coordinates[1:], sizes[1:], strict=True):
        index = g.op("Add", g.op("Mul", index, g.holding(size)), coordinate)
    return index


def coordinates_of(g: Trace, flat: Value, sizes: Sequence[Extent]) -> list[Value]:
    """The index on each axis, of positions in row-major order."""
    return [
        g.op("Mod", g.op("Div", flat, g.holding(product(list(sizes[axis + 1 :])))), g.holding(size))
        for axis, size in enumerate(sizes)
    ]


def gather(g: Trace, x: Value, indices: Value, axis: int) -> Value:
    axis = axis_in(axis, x.rank)
    size, shape = x.shape[axis], (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if indices.dtype.kind not in "iu":
        raise ShapeError(f"its indices are {indices.dtype.name}, but must be integers")
    if indices.is_known and indices.count != 0 and at_most(indices.count, SMALL):
        known = indices.contents().reshape(-1).tolist()
        if indices.read is not None:
            for index in (min(known), max(known)):
                g.require_at_most(
                    maximum(index + 1, -index), size, f"the index {index} is outside a size of {size}"
                )
            if len(known) == 1:
                return reshape(g, narrow(g, x, axis, known[0] + (size if known[0] < 0 else 0), 1), shape)
    return g.step("Gather", [x, indices], x.dtype, shape, axis=axis)


def look_up(g: Trace, table: Value, indices: Value, axis: int = 0) -> Value:
    """`gather`, for operators to which a negative index is out of range."""
    outside = g.holding(table.shape[axis], indices.dtype)
    return gather(g, table, g.op("Where", g.op("Less", indices, 0), outside, indices), axis)


def _gather_elements(g: Trace, call: Call) -> Value:
    x, indices = call[0], call[1]
    if indices.rank != x.rank:
        raise ShapeError(f"the data {show(x.shape)} and the indices {show(indices.shape)} differ in rank")
    return g.step(
        "GatherElements", [x, indices], x.dtype, indices.shape, axis=axis_in(call.get("axis", 0), x.rank)
    )


def _gather_nd(g: Trace, call: Call) -> Value:
    x, indices, batch = call[0], call[1], call.get("batch_dims", 0)
    *leading, depth = indices.shape
    if not isinstance(depth, int) or not 0 <= batch <= len(leading) or batch + depth > x.rank:
        raise ShapeError(f"the indices {show(indices.shape)} do not address the data {show(x.shape)}")
    for size, count in zip(x.shape[:batch], leading, strict=False):
        g.same(size, count, "the data and the indices differ in a batch axis")
    return g.step("GatherND", [x, indices], x.dtype, (*leading, *x.shape[batch + depth :]), batch=batch)


def _range(g: Trace, call: Call) -> Value:
    call.only("stash_type", 1)
    start, limit, delta = (widened(g, reshape(g, call[i], [])) for i in range(3))
    step = delta.scalar()
    if step == 0:
        raise InvalidModelError("its delta is 0")
    if step is not None and not start.is_float:
        span = g.extents(limit)[0] - g.extents(start)[0]
        count = maximum(((span if step > 0 else -span) + abs(step) - 1) // abs(step), 0)
    elif step is not None and start.read is not None and limit.read is not None:
        count = max(math.ceil((limit.scalar() - start.scalar()) / step), 0)
    else:
        first, last, stride = (cast(g, value, np.float64) for value in (start, limit, delta))
        steps = g.op("Ceil", g.op("Div", g.op("Sub", last, first), stride))
        finite = g.op("Less", g.op("Abs", steps), 2.0**62)
        g.require_at_most(
            1, g.extents(cast(g, finite, np.int64))[0], "its delta is 0, or a bound is not finite"
        )
        count = maximum(g.extents(cast(g, g.op("Where", finite, steps, 0), np.int64))[0], 0)
    result = cast(g, iota(g, count), start.dtype)
    result = result if step == 1 else g.op("Mul", result, delta)
    return cast(g, result if start.scalar() == 0 else g.op("Add", result, start), call[0].dtype)


def _diagonals(g: Trace, height: Extent, width: Extent) -> Value:
    """How far each element of a matrix lies above the main diagonal."""
    return g.op("Sub", iota(g, width), along(g, iota(g, height), 0, 2))


def _triangle(g: Trace, call: Call) -> Value:
    x, shift = call[0], call.optional(1)
    *_, height, width = x.shape
    relation = "GreaterOrEqual" if call.get("upper", 1) else "LessOrEqual"
    keep = g.op(relation, _diagonals(g, height, width), reshape(g, shift, []) if shift else 0)
    return g.op("Where", keep, x, 0)


def _eye_like(g: Trace, call: Call) -> Value:
    height, width = call[0].shape
    dtype = dtype_of(code) if (code := call.get("dtype")) else call[0].dtype
    return cast(g, g.op("Equal", _diagonals(g, height, width), call.get("k", 0)), dtype)


def pad(g: Trace, x: Value, low: Sequence[Extent], high: Sequence[Extent], filler: Value) -> Value:
    """Surround `x` with a constant. A negative amount crops."""
    return _crop(
        g, extend(g, x, [maximum(n, 0) for n in low], [maximum(n, 0) for n in high], filler), low, high
    )


def _crop(g: Trace, x: Value, low: Sequence[Extent], high: Sequence[Extent]) -> Value:
    """Apply the negative amounts."""
    for axis, (before, after) in enumerate(zip(low, high, strict=True)):
        start, cut = maximum(-before, 0), maximum(-after, 0)
        g.require_at_most(start + cut, x.shape[axis], f"it crops more than axis {axis} holds")
        x = narrow(g, x, axis, start, x.shape[axis] - start - cut)
    return x


def extend(g: Trace, x: Value, low: Sequence[Extent], high: Sequence[Extent], filler: Value) -> Value:
    """`pad`, for amounts that are not negative."""
    if all(amount == 0 for amount in (*low, *high)):
        return x
    if filler.dtype != x.dtype:
        raise ShapeError(f"its padding is {filler.dtype.name}, but its data is {x.dtype.name}")
    shape = [size + before + after for size, before, after in zip(x.shape, low, high, strict=True)]
    return g.step("Pad", [x, reshape(g, filler, [])], x.dtype, shape, low=tuple(low), high=tuple(high))


def _source_of_padding(g: Trace, mode: str, size: Extent, before: Extent, after: Extent) -> Value:
    """For each index of a padded axis, the index that it copies."""
    position = g.op("Sub", iota(g, size + before + after), g.holding(before))
    last = g.holding(size - 1)
    if mode == "edge":
        return g.op("Clip", position, 0, last)
    if mode == "wrap":
        return g.op("Mod", position, g.holding(size))
    if mode == "reflect":
        phase = g.op("Mod", position, g.holding(maximum(2 * size - 2, 1)))
        return g.op("Sub", last, g.op("Abs", g.op("Sub", phase, last)))
    raise InvalidModelError(f"its mode is {mode!r}, but must be constant, edge, reflect or wrap")


def _pad(g: Trace, call: Call) -> Value:
    x, mode = call[0], call.get("mode", "constant")
    amounts = call.get("pads") or g.extents(call[1])
    axes = axes_in(listed(g, call, "axes", 3) or range(x.rank), x.rank)
    if len(amounts) != 2 * len(axes):
        raise ShapeError(f"it has {len(amounts)} pads for {len(axes)} axes")
    low, high = (
        [half[axes.index(i)] if i in axes else 0 for i in range(x.rank)]
        for half in (amounts, amounts[len(axes) :])
    )
    if mode == "constant":
        filler = call.optional(2)
        return pad(
            g,
            x,
            low,
            high,
            filler if filler and filler.count != 0 else g.constant(call.get("value", 0), x.dtype),
        )
    call.ignore("value", 2)  # The other modes copy elements.
    x = _crop(g, x, low, high)
    for axis in axes:
        before, after = maximum(low[axis], 0), maximum(high[axis], 0)
        if before != 0 or after != 0:
            x = gather(g, x, _source_of_padding(g, mode, x.shape[axis], before, after), axis)
    return x


def _one_hot(g: Trace, call: Call) -> Value:
    indices, depth = cast(g, call[0], np.int64), reshape(g, cast(g, call[1], np.int64), [])
    axis = axis_in(call.get("axis", -1), indices.rank + 1)
    indices = g.op(
        "Unsqueeze",
        g.op("Where", g.op("Less", indices, 0), g.op("Add", indices, depth), indices),
        axes=[axis],
    )
    off, on = (squeeze(g, narrow(g, reshape(g, call[2], [2]), 0, i, 1), [0]) for i in range(2))
    return g.op(
        "Where", g.op("Equal", indices, along(g, iota(g, g.extents(depth)[0]), axis, indices.rank)), on, off
    )


OPERATORS: dict[str, Operator] = {
    "EyeLike": _eye_like,
    "Gather": lambda g, call: gather(g, call[0], call[1], call.get("axis", 0)),
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "OneHot": _one_hot,
    "Pad": _pad,
    "Range": _range,
    "Trilu": _triangle,
}
