"""Operators that look elements up by index, or make indices."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from quantir.errors import InvalidModelError, ShapeError
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.frontend.onnx.ops.axes import Axes, as_list, at_run_time, listed
from quantir.frontend.onnx.ops.movement import require_shape
from quantir.frontend.onnx.tensors import dtype_of
from quantir.graph import SMALL, Value
from quantir.graph.casts import cast, widened
from quantir.graph.indexing import INDEXED, Gather
from quantir.graph.movement import (
    along,
    extend,
    extend_by_copies,
    narrow,
    put_along,
    select,
    split,
    take,
    take_along,
    unsqueeze,
)
from quantir.graph.reductions import require_all
from quantir.shape_library import show
from quantir.shape_library.movement import axes_in, axis_in
from quantir.shape_library.symbolic import Extent, at_most, maximum, product


def flat_index(indices: Sequence[Value], sizes: Sequence[Extent]) -> Value:
    """The position in row-major order, from the index on each axis."""
    index = indices[0]
    for coordinate, size in zip(indices[1:], sizes[1:], strict=True):
        index = index * size + coordinate
    return index


def coordinates_of(flat: Value, sizes: Sequence[Extent]) -> list[Value]:
    """The index on each axis, of positions in row-major order."""
    return [flat / product(list(sizes[axis + 1 :])) % size for axis, size in enumerate(sizes)]


def from_front(g: OnnxBuilder, indices: Value, size: Extent) -> Value:
    """Indices that may count from the end, as those that the graph's ops take."""
    if indices.dtype.kind not in "iu":
        raise ShapeError(f"its indices are {indices.dtype.name}, but must be integers")
    wide = cast(g, indices, np.int64)
    return wide if indices.is_unsigned else g.where(wide < 0, wide + size, wide)


def coordinates(g: OnnxBuilder, x: Value, indices: Value, batch: int) -> tuple[list[Value], tuple[int, ...]]:
    """For GatherND and ScatterND: an index for each axis of `x` that is named, and what each axis follows."""
    *leading, depth = indices.shape
    if not isinstance(depth, int) or not 0 <= batch <= len(leading) or batch + depth > x.rank:
        raise ShapeError(f"the indices {show(indices.shape)} do not address the data {show(x.shape)}")
    for size, count in zip(x.shape[:batch], leading, strict=False):
        g.same(size, count, "the data and the indices differ in a batch axis")
    columns = [g.reshape(narrow(g, indices, -1, i, 1), leading) for i in range(depth)]
    rest = range(len(leading), len(leading) + x.rank - batch - depth)
    follows = (*range(batch), *[INDEXED] * depth, *rest)
    return [
        from_front(g, column, size) for column, size in zip(columns, x.shape[batch:], strict=False)
    ], follows


def gather(g: OnnxBuilder, x: Value, indices: Value, axis: int) -> Value:
    axis = axis_in(axis, x.rank)
    size, shape = x.shape[axis], (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    positions = from_front(g, indices, size)
    if indices.is_known and indices.count != 0 and at_most(indices.count, SMALL):
        known = indices.contents().reshape(-1).tolist()
        if indices.read is not None:
            for index in (min(known), max(known)):
                g.require_at_most(
                    maximum(index + 1, -index), size, f"the index {index} is outside a size of {size}"
                )
            if len(known) == 1:
                return g.reshape(narrow(g, x, axis, known[0] + (size if known[0] < 0 else 0), 1), shape)
    return take(g, x, positions, axis)


def look_up(g: OnnxBuilder, table: Value, indices: Value, axis: int = 0) -> Value:
    """`gather`, for operators to which a negative index is out of range."""
    return take(g, table, cast(g, indices, np.int64), axis)


def _gather_elements(g: OnnxBuilder, call: Call) -> Value:
    x, axis = call[0], axis_in(call.get("axis", 0), call[0].rank)
    return take_along(g, x, from_front(g, call[1], x.shape[axis]), axis)


def _gather_nd(g: OnnxBuilder, call: Call) -> Value:
    x, batch = call[0], call.get("batch_dims", 0)
    indices, follows = coordinates(g, x, call[1], batch)
    if indices:
        return g.apply(Gather(follows, 0), x, *indices)
    leading = call[1].shape[:-1]
    return g.broadcast(unsqueeze(g, x, range(batch, len(leading))), (*leading, *x.shape[batch:]))


def _range(g: OnnxBuilder, call: Call) -> Value:
    call.only("stash_type", 1)
    start, limit, delta = (widened(g, g.reshape(call[i], [])) for i in range(3))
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
        steps = g.map("ceil", (last - first) / stride)
        finite = abs(steps) < 2.0**62
        require_all(g, finite, "its delta is 0, or a bound is not finite")
        count = maximum(g.extents(cast(g, g.where(finite, steps, 0), np.int64))[0], 0)
    result = cast(g, g.iota(count), start.dtype)
    result = result if step == 1 else result * delta
    return cast(g, result if start.scalar() == 0 else result + start, call[0].dtype)


def _diagonals(g: OnnxBuilder, height: Extent, width: Extent) -> Value:
    """How far each element of a matrix lies above the main diagonal."""
    return g.iota(width) - along(g, g.iota(height), 0, 2)


def _triangle(g: OnnxBuilder, call: Call) -> Value:
    x, shift = call[0], call.optional(1)
    *_, height, width = x.shape
    above, border = _diagonals(g, height, width), g.reshape(shift, []) if shift else 0
    return g.where(above >= border if call.get("upper", 1) else above <= border, x, 0)


def _eye_like(g: OnnxBuilder, call: Call) -> Value:
    height, width = call[0].shape
    dtype = dtype_of(code) if (code := call.get("dtype")) else call[0].dtype
    return cast(g, _diagonals(g, height, width).equals(call.get("k", 0)), dtype)


def _crop(g: OnnxBuilder, x: Value, low: Sequence[Extent], high: Sequence[Extent]) -> Value:
    """Apply the negative amounts."""
    for axis, (before, after) in enumerate(zip(low, high, strict=True)):
        start, cut = maximum(-before, 0), maximum(-after, 0)
        g.require_at_most(start + cut, x.shape[axis], f"it crops more than axis {axis} holds")
        x = narrow(g, x, axis, start, x.shape[axis] - start - cut)
    return x


def _pad_amounts(g: OnnxBuilder, call: Call, rank: int) -> list[list[Extent]]:
    """The amounts before and after, for every axis."""
    if given := at_run_time(call, 3):
        named, halves = Axes(g, given, rank), split(g, as_list(g, call[1]), 0, [given.count] * 2)
        return [g.extents(named.spread(half, 0)) for half in halves]
    axes = axes_in(listed(g, call, "axes", 3) or range(rank), rank)
    if not (amounts := call.get("pads")):
        pads = as_list(g, call[1])
        amounts = g.extents(pads if isinstance(pads.count, int) else g.reshape(pads, [2 * len(axes)]))
    if len(amounts) != 2 * len(axes):
        raise ShapeError(f"it has {len(amounts)} pads for {len(axes)} axes")
    return [
        [half[axes.index(i)] if i in axes else 0 for i in range(rank)]
        for half in (amounts, amounts[len(axes) :])
    ]


def _pad(g: OnnxBuilder, call: Call) -> Value:
    """A negative amount crops. The modes that copy elements copy what is left after that."""
    x, mode = call[0], call.choice("mode", "constant", "edge", "reflect", "wrap")
    low, high = _pad_amounts(g, call, x.rank)
    before, after = ([maximum(amount, 0) for amount in half] for half in (low, high))
    if mode == "constant":
        given = call.optional(2)
        filler = given if given and given.count != 0 else g.constant(call.get("value", 0), x.dtype)
        return _crop(g, extend(g, x, before, after, filler), low, high)
    call.ignore("value", 2)
    x = _crop(g, x, low, high)
    for axis in range(x.rank):
        if before[axis] != 0 or after[axis] != 0:
            x = extend_by_copies(g, x, axis, mode, before[axis], after[axis])
    return x


def _one_hot(g: OnnxBuilder, call: Call) -> Value:
    indices, (depth,) = cast(g, call[0], np.int64), g.extents(g.reshape(cast(g, call[1], np.int64), []))
    axis = axis_in(call.get("axis", -1), indices.rank + 1)
    indices = unsqueeze(g, from_front(g, indices, depth), [axis])
    off, on = (select(g, g.reshape(call[2], [2]), 0, i) for i in range(2))
    return g.where(indices.equals(along(g, g.iota(depth), axis, indices.rank)), on, off)


def _reverse_sequence(g: OnnxBuilder, call: Call) -> Value:
    x, time, batch = call[0], call.choice("time_axis", 0, 1), call.choice("batch_axis", 1, 0)
    if time == batch or x.rank < 2:
        raise ShapeError("it needs one axis for time and another for the batch")
    require_shape(g, call[1], [x.shape[batch]], "its list of lengths")
    require_all(g, (call[1] >= 0) & (call[1] <= x.shape[time]), "a length is outside the time axis")
    steps, lengths = along(g, g.iota(x.shape[time]), time, 2), along(g, call[1], batch, 2)
    source = g.broadcast(g.where(steps < lengths, lengths - 1 - steps, steps), x.shape[:2])
    return g.apply(Gather(tuple(INDEXED if i == time else i for i in range(x.rank)), 0), x, source)


def _tensor_scatter(g: OnnxBuilder, call: Call) -> Value:
    """Writes a run of positions of a cache, from a start of its own for each sample."""
    cache, update, starts = call[0], call[1], call.optional(2)
    if (axis := axis_in(call.get("axis", -2), cache.rank)) == 0 or update.rank != cache.rank:
        raise ShapeError("its axis must follow the batch, and its update must have the cache's rank")
    size, length = cache.shape[axis], update.shape[axis]
    require_shape(g, update, [*cache.shape[:axis], length, *cache.shape[axis + 1 :]], "its update")
    g.require_at_most(length, size, "its update is longer than the cache")
    at = along(g, g.iota(length), axis, cache.rank)
    if starts is not None:
        require_shape(g, starts, cache.shape[:1], "its list of indices")
        at = at + along(g, starts, 0, cache.rank)
    if call.choice("mode", "linear", "circular") == "circular":
        at = at % maximum(size, 1)
    return put_along(g, cache, update, g.broadcast(at, update.shape), axis)


OPERATORS: dict[str, Operator] = {
    "EyeLike": _eye_like,
    "Gather": lambda g, call: gather(g, call[0], call[1], call.get("axis", 0)),
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "OneHot": _one_hot,
    "Pad": _pad,
    "Range": _range,
    "ReverseSequence": _reverse_sequence,
    "TensorScatter": _tensor_scatter,
    "Trilu": _triangle,
}
