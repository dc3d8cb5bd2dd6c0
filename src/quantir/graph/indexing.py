"""Ops that read or write at positions that tensors hold. A position out of bounds is an error at run time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from quantir.arithmetic import Array
from quantir.errors import ShapeError
from quantir.graph.elementwise import Elementwise
from quantir.graph.op import SMALL, Op, Type, Value, integers_in
from quantir.shape_library import Shape, compatible, show

INDEXED = -1
"""In `follows`, an axis of the source whose position an index tensor gives."""

OUT_OF_BOUNDS = -(2**62)
"""An importer selects this in place of an index that must fail. It stays negative if a size is added."""


@dataclass(frozen=True)
class Iota(Op):
    """The int64 vector 0, 1, ... whose length is the integer `count`, of rank 0."""

    shape: tuple[Any, ...]

    name = "iota"
    fold_limit = SMALL

    def infer(self, count: Value) -> Type:
        if count.rank or count.dtype != np.int64 or len(self.shape) != 1:
            raise ShapeError("it takes one int64, and gives a vector")
        return self.shape, count.dtype

    def evaluate(self, count: Array) -> Array:
        return np.arange(*self.shape)

    def fails(self, *operands: Value) -> bool:
        return bool(operands[0].scalar() != self.shape[0])


@dataclass(frozen=True)
class Gather(Op):
    """Look elements up by position. An index out of bounds, or a negative one, fails.

    `follows` has an entry for each axis of the source: the axis of the result that it runs along, or -1 if
    the next of `indices` gives its position. The indices are signed, and have one type. They run along the
    result's axes from `first` on, and the result's other axes are as long as the source's.
    """

    follows: tuple[int, ...]
    first: int

    name = "gather"
    fold_limit = SMALL
    moves_elements = True

    def infer(self, source: Value, *indices: Value) -> Type:
        return gathered_shape(self.follows, self.first, source, indices), source.dtype

    def evaluate(self, source: Array, *indices: Array) -> Array:
        indices = tuple(map(integers_in, indices))
        shape = self.infer(*map(Value.of, (source, *indices)))[0]
        after = (1,) * (len(shape) - self.first - indices[0].ndim)
        given = (index.reshape((*index.shape, *after)) for index in indices)
        along = np.indices(shape, sparse=True)
        picked = source[tuple(next(given) if axis == INDEXED else along[axis] for axis in self.follows)]
        return np.broadcast_to(np.asarray(picked, source.dtype), shape)

    def fails(self, *operands: Value) -> bool:
        source, *indices = operands
        sizes = [size for size, axis in zip(source.shape, self.follows, strict=True) if axis == INDEXED]
        pairs = zip((integers_in(index.contents()) for index in indices), sizes, strict=True)
        return any(((index < 0) | (index >= size)).any() for index, size in pairs)

    def relaid(self, order: Sequence[int]) -> Self | None:
        """For indices that are a vector, and a result of the source's rank."""
        if any(axis not in (INDEXED, own) for own, axis in enumerate(self.follows)):
            return None
        indexed = [order[own] for own, axis in enumerate(self.follows) if axis == INDEXED]
        follows = tuple(INDEXED if axis in indexed else axis for axis in range(len(order)))
        return replace(self, follows=follows, first=order[self.first])


@dataclass(frozen=True)
class Scatter(Op):
    """The target, with `updates` written where a `gather` of the same attributes would read them.

    Updates are applied in row-major order. `function` combines each with the element that is there, and
    without one the last update wins.
    """

    follows: tuple[int, ...]
    first: int
    function: str = ""
    unsigned: bool = False

    name = "scatter"

    def infer(self, target: Value, updates: Value, *indices: Value) -> Type:
        shape = gathered_shape(self.follows, self.first, target, indices)
        if not compatible(shape, updates.shape):
            raise ShapeError(f"the updates have the shape {show(updates.shape)}, but must have {show(shape)}")
        if updates.dtype != target.dtype:
            raise ShapeError(f"the updates are {updates.dtype.name}, but the data is {target.dtype.name}")
        if self.function:
            Elementwise(self.function).infer(target, target)
        return target.shape, target.dtype


def gathered_shape(follows: Sequence[int], first: int, source: Value, indices: Sequence[Value]) -> Shape:
    if len(follows) != source.rank or not indices or follows.count(INDEXED) != len(indices):
        raise ShapeError(f"{len(indices)} indices do not address the data {show(source.shape)}")
    if any(index.dtype.kind != "i" or not compatible(index.shape, indices[0].shape) for index in indices):
        raise ShapeError("its indices must be signed integers, of one shape")
    sizes = {axis: size for axis, size in zip(follows, source.shape, strict=True) if axis != INDEXED}
    sizes.update(enumerate(indices[0].shape, first))
    if sorted(sizes) != list(range(len(sizes))):
        raise ShapeError("an axis of its result follows neither the data nor the indices")
    return tuple(sizes[axis] for axis in range(len(sizes)))
