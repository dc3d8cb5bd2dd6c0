"""Sequences of tensors whose number only a run can tell. Each is three vectors, so a loop can carry it."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantir.errors import ShapeError, UnsupportedError
from quantir.graph.builder import Builder
from quantir.graph.control_flow import repeat
from quantir.graph.movement import concatenate, move_axis, narrow
from quantir.graph.op import DType, Value
from quantir.graph.reductions import reduce, require_all
from quantir.shape_library.movement import axis_in
from quantir.shape_library.symbolic import Extent, maximum, minimum, product


@dataclass(frozen=True)
class Packed:
    """The `data` of all tensors, their `shapes`, and where in the data each `ends`, one after another.

    `rank` and `sizes` are None until a tensor has shown them. `sizes` then has for each axis the size that
    all tensors are known to have, or None. It does not cover what earlier iterations of `loops` have added.
    """

    data: Value
    shapes: Value
    ends: Value
    sizes: tuple[Extent | None, ...] | None = None
    loops: frozenset[object] = frozenset()
    rank: int | None = None

    @property
    def vectors(self) -> list[Value]:
        return [self.data, self.shapes, self.ends]

    @property
    def length(self) -> Extent:
        return self.ends.shape[0]

    def joined(self, g: Builder, *others: Packed) -> Packed:
        """This, knowing only what also holds for the tensors of `others`."""
        everyone = (self, *others)
        ranks = {each.rank for each in everyone} - {None}
        if len(ranks) > 1:
            raise UnsupportedError("a sequence that changes at run time must hold tensors of one rank")
        known = [each.sizes for each in everyone if each.sizes is not None]
        shared = (_shared(g, sizes) for sizes in zip(*known, strict=True))
        loops = frozenset[object]().union(*(each.loops for each in everyone))
        return replace(
            self, sizes=tuple(shared) if known else None, loops=loops, rank=next(iter(ranks), None)
        )


def _shared(g: Builder, sizes: Iterable[Extent | None]) -> Extent | None:
    size, *others = set(sizes)
    return None if others or size is None or not g.in_scope(size) else size


def pack(g: Builder, tensors: Sequence[Value], dtype: DType) -> Packed:
    nothing = g.constant(np.zeros(0, np.int64))
    empty = Packed(g.constant(np.zeros(0, dtype)), nothing, nothing)
    return functools.reduce(lambda packed, x: insert(g, packed, x, packed.length), tensors, empty)


def _start(g: Builder, packed: Packed, position: Extent) -> Extent:
    """Where the tensor at `position` begins in the data. The position may be the length."""
    if position == packed.length:
        return packed.data.count
    starts = concatenate(g, [g.holding([0]), packed.ends], 0)
    return g.abbreviated(g.extents(narrow(g, starts, 0, position, 1))[0])


def _splice(g: Builder, vector: Value, start: Extent, stop: Extent, *new: Value, shift: Extent = 0) -> Value:
    """`vector` with `new` in place of its elements from `start` to `stop`, and `shift` added to the rest."""
    rest = narrow(g, vector, 0, stop, vector.count - stop)
    return concatenate(g, [narrow(g, vector, 0, 0, start), *new, rest + shift if shift != 0 else rest], 0)


def insert(g: Builder, packed: Packed, x: Value, position: Extent) -> Packed:
    known = packed.joined(g, replace(packed, sizes=x.shape, rank=x.rank))
    start = _start(g, packed, position)
    entry = packed.shapes.count if position == packed.length else position * x.rank
    return replace(
        known,
        data=_splice(g, packed.data, start, start, g.reshape(x, [x.count])),
        shapes=_splice(g, packed.shapes, entry, entry, g.holding(x.shape)),
        ends=_splice(g, packed.ends, position, position, g.holding([start + x.count]), shift=x.count),
    )


def erase(g: Builder, packed: Packed, position: Extent) -> Packed:
    start, stop, rank = _start(g, packed, position), _start(g, packed, position + 1), _rank(packed)
    return replace(
        packed,
        data=_splice(g, packed.data, start, stop),
        shapes=_splice(g, packed.shapes, position * rank, (position + 1) * rank),
        ends=_splice(g, packed.ends, position, position + 1, shift=start - stop),
    )


def _rank(packed: Packed) -> int:
    if packed.rank is None:
        raise ShapeError("the sequence is empty")
    return packed.rank


def _shape_at(g: Builder, packed: Packed, position: Extent) -> list[Extent]:
    rank = _rank(packed)
    found = g.extents(narrow(g, packed.shapes, 0, position * rank, rank))
    known = packed.sizes if packed.sizes is not None and not packed.loops else [None] * rank
    return [g.abbreviated(each) if size is None else size for size, each in zip(known, found, strict=True)]


def tensor_at(g: Builder, packed: Packed, position: Extent) -> Value:
    shape = _shape_at(g, packed, position)
    return g.reshape(narrow(g, packed.data, 0, _start(g, packed, position), product(shape)), shape)


def join(g: Builder, packed: Packed, axis: int, new_axis: bool) -> Value:
    """All tensors, concatenated or stacked along `axis`."""
    g.require_at_most(1, packed.length, "the sequence is empty")
    shape = _shape_at(g, packed, 0)
    axis = axis_in(axis, len(shape) + new_axis)
    table = g.reshape(packed.shapes, [packed.length, len(shape)])
    may_differ = g.constant(np.arange(len(shape)) == (-1 if new_axis else axis))
    require_all(g, table.equals(g.holding(shape)) | may_differ, "the sequence's tensors differ in shape")
    if new_axis:
        return move_axis(g, g.reshape(packed.data, [packed.length, *shape]), 0, axis)
    if all(size == 1 for size in shape[:axis]):
        total = g.extents(reduce(g, "add", narrow(g, table, 1, axis, 1), [0, 1], keep=False))[0]
        return g.reshape(packed.data, [*shape[:axis], total, *shape[axis + 1 :]])
    others = [*shape[:axis], *shape[axis + 1 :]]

    def add(position: Extent, rows: Value) -> list[Value]:
        x = move_axis(g, tensor_at(g, packed, position), axis, 0)
        return [concatenate(g, [rows, g.reshape(x, [x.shape[0], *others])], 0)]

    (rows,) = repeat(g, packed.length, [g.broadcast(g.constant(0, packed.data.dtype), [0, *others])], add)
    return move_axis(g, rows, 0, axis)


def cut(g: Builder, x: Value, axis: int, lengths: Value | Extent, keep_axis: bool = True) -> Packed:
    """The parts of `x` along `axis`: of the `lengths` in a vector, or of one length but for the last."""
    size, empty, made = x.shape[axis], pack(g, [], x.dtype), []
    if isinstance(lengths, Value):
        count = lengths.count
        g.same(g.extents(reduce(g, "add", lengths, [0], keep=False))[0], size, "the parts do not add up")
    else:
        g.require_at_most(1, lengths, "the parts must not be empty")
        count = (size + lengths - 1) // maximum(lengths, 1)

    def add(number: Extent, offset: Value, data: Value, shapes: Value, ends: Value) -> list[Value]:
        start = g.size_in(offset) if offset.scalar() is None else offset.scalar()
        if isinstance(lengths, Value):
            length = g.abbreviated(g.extents(narrow(g, lengths, 0, number, 1))[0])
        else:
            length = 1 if lengths == 1 else g.abbreviated(minimum(lengths, size - start))
        part = narrow(g, x, axis, start, length)
        part = part if keep_axis else g.reshape(part, [*x.shape[:axis], *x.shape[axis + 1 :]])
        before = Packed(data, shapes, ends)
        made.append(insert(g, before, part, before.length))
        return [offset + length, *made[-1].vectors]

    _, data, shapes, ends = repeat(g, count, [g.holding(0), *empty.vectors], add)
    return Packed(data, shapes, ends).joined(g, made[-1])
