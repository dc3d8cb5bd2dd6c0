"""Ops that need only a part of an order, such as the largest elements, or that look values up in one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from quantir.arithmetic import Array
from quantir.arithmetic.functions import with_sign
from quantir.errors import ShapeError
from quantir.graph.builder import Builder
from quantir.graph.casts import cast, widened
from quantir.graph.composites import Composite
from quantir.graph.elementwise import common_dtype, operand_of
from quantir.graph.movement import along, extend, narrow, take, take_along
from quantir.graph.numerics import is_nan
from quantir.graph.op import Op, Type, Value
from quantir.graph.reductions import Argsort, argsort, scan
from quantir.graph.views import check_axes
from quantir.shape_library import compatible, show
from quantir.shape_library.symbolic import Extent, maximum

_FEW_MEMBERS = 32
"""Up to this many, comparing with each member is quicker than sorting them."""


def check_count(count: Value) -> None:
    if count.rank or count.dtype != np.int64:
        raise ShapeError("its count must be one int64")


def counted(g: Builder, size: Extent | None, count: Value) -> Extent:
    """A size of an op's result, which its type gives if it can, and else the operand `count`."""
    return size if isinstance(size, int) else g.abbreviated(maximum(g.extents(count)[0], 0))


@dataclass(frozen=True)
class PartialArgsort(Composite):
    """`count` consecutive entries of the `argsort` along `axis`, as top-k and the median need.

    They start at 0, or at `first`. That is one int64, or one for each row, with a size of 1 along `axis`.
    """

    shape: tuple[Any, ...]
    axis: int
    descending: bool = False
    unsigned: bool = False

    name = "partial_argsort"
    outlined = True

    def infer(self, input: Value, count: Value, first: Value | None = None) -> Type:
        check_axes([self.axis], input)
        check_count(count)
        before, after = input.shape[: self.axis], input.shape[self.axis + 1 :]
        if first is not None:
            fits = not first.rank or compatible(first.shape, (*before, 1, *after))
            if first.dtype != np.int64 or not fits:
                raise ShapeError("its first rank must be one int64, or one for each row")
        return (*before, self.shape[self.axis], *after), count.dtype

    def expand(self, g: Builder, *operands: Value) -> Value:
        x, count, *first = operands
        order = g.apply(Argsort(self.axis, self.descending, self.unsigned), x)
        size = counted(g, self.shape[self.axis], count)
        ranks = sum(first, along(g, g.iota(size), self.axis, x.rank))
        shape = [size if axis == self.axis else each for axis, each in enumerate(x.shape)]
        return take_along(g, order, g.broadcast(ranks, shape), self.axis)

    def fails(self, *operands: Value) -> bool:
        x, _, *given = operands
        first = given[0].contents() if given else 0
        return bool(np.any((first < 0) | (first + self.shape[self.axis] > x.shape[self.axis])))


@dataclass(frozen=True)
class ArgScan(Composite):
    """The int64 position of the running `maximum` or `minimum` along `axis`: its last, or the last NaN's."""

    function: str
    axis: int
    unsigned: bool = False

    name = "arg_scan"
    outlined = True
    axis_fields = ("axis",)

    def infer(self, input: Value) -> Type:
        if self.function not in ("maximum", "minimum"):
            raise ShapeError(f"its function is {self.function!r}, but must be maximum or minimum")
        check_axes([self.axis], input)
        return input.shape, np.dtype(np.int64)

    def expand(self, g: Builder, *operands: Value) -> Value:
        x = widened(g, operands[0])
        x = cast(g, x, with_sign(x.dtype, self.unsigned))
        is_best = x.equals(scan(g, self.function, x, self.axis))
        return latest_marked(g, is_best | is_nan(g, x) if x.is_float else is_best, self.axis)


@dataclass(frozen=True)
class SearchSorted(Op):
    """For each of `values`, the int64 place at which bisection would insert it in its row of `sequence`.

    Rows run along the last axis, and the other axes of the two agree. A value goes before its equals, or
    after them if `right`. A comparison with NaN moves the search to the right.
    """

    right: bool = False
    unsigned: bool = False

    name = "search_sorted"

    def infer(self, sequence: Value, values: Value) -> Type:
        common_dtype(sequence, values)
        if not sequence.rank or not values.rank or not compatible(sequence.shape[:-1], values.shape[:-1]):
            raise ShapeError(f"{show(sequence.shape)} has no row for each of those of {show(values.shape)}")
        return values.shape, np.dtype(np.int64)

    def evaluate(self, sequence: Array, values: Array) -> Array:
        sequence, values = operand_of(sequence, self.unsigned), operand_of(values, self.unsigned)
        size = sequence.shape[-1]
        low, high = np.zeros(values.shape, np.int64), np.full(values.shape, size)
        for _ in range(size.bit_length()):
            middle = (low + high) // 2
            found = np.take_along_axis(sequence, np.minimum(middle, size - 1), -1)
            goes_left = (found > values if self.right else found >= values) | (low == high)
            low, high = np.where(goes_left, low, middle + 1), np.where(goes_left, middle, high)
        return low


def top_k(g: Builder, x: Value, axis: int, count: Extent, largest: bool) -> Value:
    """The positions of the `count` largest or smallest elements, which the caller knows to be there."""
    return _partial_argsort(g, x, axis, count, largest)


def position_at_rank(g: Builder, x: Value, axis: int, rank: Value | Extent) -> Value:
    """The position of the element that a sort would put at `rank`. The axis keeps a size of 1."""
    return _partial_argsort(g, x, axis, 1, False, rank if isinstance(rank, Value) else g.holding(rank))


def _partial_argsort(
    g: Builder, x: Value, axis: int, count: Extent, descending: bool, *first: Value
) -> Value:
    count = g.abbreviated(count)
    shape = tuple(count if i == axis else size for i, size in enumerate(x.shape))
    op = PartialArgsort(shape, axis, descending, x.is_unsigned)
    return g.apply(op, widened(g, x), g.holding(count), *first)


def arg_scan(g: Builder, function: str, x: Value, axis: int) -> Value:
    return g.apply(ArgScan(function, axis, x.is_unsigned), widened(g, x))


def latest_marked(g: Builder, marks: Value, axis: int) -> Value:
    """At each position along `axis`, the last one so far that is true, or 0."""
    positions = along(g, g.iota(marks.shape[axis]), axis, marks.rank)
    return scan(g, "maximum", g.where(marks, positions, 0), axis)


def search_sorted(g: Builder, sequence: Value, values: Value, right: bool) -> Value:
    """A `sequence` that is a vector serves values of any shape."""
    rows = g.reshape(values, [values.count]) if sequence.rank == 1 else values
    places = g.apply(SearchSorted(right, values.is_unsigned), widened(g, sequence), widened(g, rows))
    return g.reshape(places, values.shape)


def is_in(g: Builder, x: Value, members: Value) -> Value:
    """Whether each element of `x` equals any of `members`."""
    size = members.count
    x, members = widened(g, x), g.reshape(widened(g, members), [size])
    if isinstance(size, int) and size <= _FEW_MEMBERS:
        found = g.broadcast(g.constant(False), x.shape)
        for member in range(size):
            found = found | x.equals(g.reshape(narrow(g, members, 0, member, 1), []))
        return found
    members = take(g, members, argsort(g, members, 0, False), 0)
    ordered = g.where(is_nan(g, members), np.inf, members) if x.is_float else members
    places = search_sorted(g, ordered, x, right=False)
    # One more entry stands behind the last, so that no place is out of bounds.
    padded = extend(g, members, [0], [1], g.constant(0, x.dtype))
    return (places < size) & x.equals(take(g, padded, places, 0))
