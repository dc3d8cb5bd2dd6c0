"""Building views, gathers and scatters."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from quantir.errors import ShapeError
from quantir.graph.builder import Builder
from quantir.graph.elementwise import function_on
from quantir.graph.indexing import INDEXED, Gather, Scatter
from quantir.graph.op import Value
from quantir.graph.views import Concat, Insert, Pad, Reverse, Slice, Transpose
from quantir.shape_library import show
from quantir.shape_library.movement import axes_in, axis_in
from quantir.shape_library.symbolic import Extent, at_most, maximum


def along(g: Builder, x: Value, axis: int, rank: int) -> Value:
    """A vector, made to broadcast along one axis of a tensor of the given rank."""
    return g.reshape(x, [x.count if i == axis % rank else 1 for i in range(rank)])


def broadcast_onto(g: Builder, x: Value, shape: Sequence[Extent]) -> Value:
    """`x`, required to broadcast to `shape` without making it larger. Its axes of size 1 stay so."""
    sizes = [1 if own == 1 else size for own, size in zip(reversed(x.shape), reversed(shape), strict=False)]
    return g.broadcast(x, sizes[::-1])


def unsqueeze(g: Builder, x: Value, axes: Sequence[int]) -> Value:
    rank, sizes = x.rank + len(axes), iter(x.shape)
    new = axes_in(axes, rank)
    return g.reshape(x, [1 if axis in new else next(sizes) for axis in range(rank)])


def squeeze(g: Builder, x: Value, axes: Sequence[int]) -> Value:
    dropped = axes_in(axes, x.rank)
    for axis in dropped:
        g.same(x.shape[axis], 1, f"axis {axis} must have size 1")
    return g.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def transpose(g: Builder, x: Value, order: Sequence[int]) -> Value:
    if sorted(order) != list(range(x.rank)):
        raise ShapeError(f"{show(order)} is not a permutation of {x.rank} axes")
    if list(order) == sorted(order):
        return x
    return g.apply(Transpose(tuple(x.shape[i] for i in order), tuple(order)), x)


def move_axis(g: Builder, x: Value, source: int, target: int) -> Value:
    order = list(range(x.rank))
    order.insert(axis_in(target, x.rank), order.pop(axis_in(source, x.rank)))
    return transpose(g, x, order)


def reverse(g: Builder, x: Value, axes: Sequence[int]) -> Value:
    moved = tuple(axis for axis in sorted(axes_in(axes, x.rank)) if x.shape[axis] != 1)
    return g.apply(Reverse(moved), x) if moved else x


def narrow(g: Builder, x: Value, axis: int, start: Extent, length: Extent, step: int = 1) -> Value:
    """`length` elements of one axis, which the caller knows to be there."""
    axis, step = axis_in(axis, x.rank), step if length not in (0, 1) else 1
    if step < 0:
        return narrow(g, reverse(g, x, [axis]), axis, x.shape[axis] - 1 - start, length, -step)
    if (start, length, step) == (0, x.shape[axis], 1):
        return x
    cut = length, start if length != 0 else 0, step
    box = [cut if i == axis else (size, 0, 1) for i, size in enumerate(x.shape)]
    return g.apply(Slice(*zip(*box, strict=True)), x)


def select(g: Builder, x: Value, axis: int, index: int) -> Value:
    """The elements at one index of an axis, without that axis."""
    g.require_at_most(index + 1, x.shape[axis], f"the index {index} is outside a size of {x.shape[axis]}")
    return squeeze(g, narrow(g, x, axis, index, 1), [axis])


def overwrite(g: Builder, x: Value, part: Value, axis: int, start: Extent, step: int = 1) -> Value:
    """`x`, with `part` where `narrow` would read."""
    starts, strides = zip(*((start, step) if i == axis else (0, 1) for i in range(x.rank)), strict=True)
    return g.apply(Insert(x.shape, starts, strides), x, part)


def split(g: Builder, x: Value, axis: int, lengths: Sequence[Extent]) -> list[Value]:
    for length in lengths:
        g.require_at_most(0, length, "a part has a negative length")
    *starts, total = itertools.accumulate(lengths, initial=0)
    g.same(total, x.shape[axis], "the parts do not add up to the axis")
    return [narrow(g, x, axis, start, length) for start, length in zip(starts, lengths, strict=True)]


def concatenate(g: Builder, values: Sequence[Value], axis: int) -> Value:
    if len({(value.rank, value.dtype) for value in values}) != 1:
        raise ShapeError(
            f"cannot join {', '.join(v.dtype.name + show(v.shape) for v in values[:8]) or 'nothing'}"
        )
    axis = axis_in(axis, values[0].rank)
    values = [value for value in values if value.shape[axis] != 0] or values[:1]
    shape = [
        sum(sizes) if i == axis else functools.reduce(lambda a, b: g.same(a, b, f"axis {i} differs"), sizes)
        for i, sizes in enumerate(zip(*(value.shape for value in values), strict=True))
    ]
    return values[0] if len(values) == 1 else g.apply(Concat(tuple(shape), axis), *values)


def stack(g: Builder, values: Sequence[Value], axis: int) -> Value:
    return concatenate(g, [unsqueeze(g, value, [axis]) for value in values], axis)


def tile(g: Builder, x: Value, repeats: Sequence[Extent]) -> Value:
    """As NumPy's: the shorter of the shape and `repeats` gets ones in front."""
    for repeat in repeats:
        g.require_at_most(0, repeat, "a repeat is negative")
    pairs = list(itertools.zip_longest(reversed(repeats), reversed(x.shape), fillvalue=1))[::-1]
    spaced = g.reshape(x, [n for _, size in pairs for n in (1, size)])
    tiled = g.broadcast(spaced, [n for pair in pairs for n in pair])
    return g.reshape(tiled, [a * b for a, b in zip(tiled.shape[::2], tiled.shape[1::2], strict=True)])


def extend(g: Builder, x: Value, low: Sequence[Extent], high: Sequence[Extent], filler: Value) -> Value:
    """Surround `x` with the one element of `filler`, by amounts that are not negative."""
    if all(amount == 0 for amount in (*low, *high)):
        return x
    if filler.dtype != x.dtype:
        raise ShapeError(f"its padding is {filler.dtype.name}, but its data is {x.dtype.name}")
    shape = [size + before + after for size, before, after in zip(x.shape, low, high, strict=True)]
    return g.apply(Pad(tuple(shape), tuple(low)), x, g.reshape(filler, []))


def extend_by_copies(g: Builder, x: Value, axis: int, mode: str, before: Extent, after: Extent) -> Value:
    """Pad one axis in NumPy's mode "edge", "reflect" or "wrap". A negative amount crops."""
    size = x.shape[axis]
    g.require_at_most(1, size, f"axis {axis} is empty, so it has no elements to pad with")

    def copies(start: Extent, length: Extent) -> Value:
        at, last = g.iota(length) + start, g.holding(size - 1)
        if mode == "edge":
            at = g.clip(at, 0, last)
        elif mode == "reflect":
            at = last - abs(at % maximum(2 * size - 2, 1) - last)
        else:  # The circle closes over what negative amounts leave.
            first, cut = maximum(-before, 0), maximum(-after, 0)
            at = (at - first) % (size - first - cut) + first
        return take(g, x, at, axis)

    if axis == x.rank - 1 and at_most(0, before) and at_most(0, after):  # Spare the interior its look-ups.
        return concatenate(g, [copies(-before, before), x, copies(size, after)], axis)
    return copies(-before, size + before + after)


def take(g: Builder, x: Value, indices: Value, axis: int) -> Value:
    """`x`, with one axis replaced by the axes of `indices`."""
    after = range(axis + indices.rank, x.rank + indices.rank - 1)
    return g.apply(Gather((*range(axis), INDEXED, *after), axis), x, indices)


def take_along(g: Builder, x: Value, indices: Value, axis: int) -> Value:
    """At each position of `indices`, the element of `x` there, with the index in place of `axis`."""
    return g.apply(Gather(_along(x, indices, axis), 0), x, indices)


def put_along(g: Builder, x: Value, updates: Value, indices: Value, axis: int, function: str = "") -> Value:
    """`x` with `updates` where `take_along` would read."""
    return scatter(g, x, updates, [indices], _along(x, indices, axis), function)


def scatter(
    g: Builder, x: Value, updates: Value, indices: Sequence[Value], follows: Sequence[int], function: str
) -> Value:
    function = function_on(x.dtype, function)
    return g.apply(Scatter(tuple(follows), 0, function, x.is_unsigned), x, updates, *indices)


def _along(x: Value, indices: Value, axis: int) -> tuple[int, ...]:
    if indices.rank != x.rank:
        raise ShapeError(f"the data {show(x.shape)} and the indices {show(indices.shape)} differ in rank")
    return tuple(INDEXED if i == axis else i for i in range(x.rank))
