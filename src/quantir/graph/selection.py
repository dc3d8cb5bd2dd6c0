"""Selecting elements by their values, so that the size of the result is known only at run time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from quantir.arithmetic import Array
from quantir.errors import ShapeError
from quantir.graph.builder import Builder
from quantir.graph.casts import cast, widened
from quantir.graph.composites import Composite
from quantir.graph.control_flow import repeat
from quantir.graph.movement import concatenate, extend, move_axis, narrow, put_along, take
from quantir.graph.numerics import is_nan
from quantir.graph.op import SMALL, Type, Value
from quantir.graph.ordering import check_count, counted
from quantir.graph.reductions import argsort, reduce, scan
from quantir.shape_library.movement import axis_in
from quantir.shape_library.symbolic import Extent, maximum, minimum, product


class Unique(NamedTuple):
    """`first` and `counts` say where each of `values` first occurs, and how often.

    `inverse` has the position in `values` of each entry of the input. All three are int64 vectors.
    """

    values: Value
    first: Value
    inverse: Value
    counts: Value


@dataclass(frozen=True)
class NonZero(Composite):
    """The int64 positions at which a boolean vector is true. The int64 `count` says how many they are."""

    shape: tuple[Any, ...]

    name = "nonzero"
    outlined = True
    fold_limit = SMALL

    def infer(self, mask: Value, count: Value) -> Type:
        check_count(count)
        if (mask.rank, mask.dtype.kind, len(self.shape)) != (1, "b", 1):
            raise ShapeError("it takes a vector of booleans, and gives a vector")
        return self.shape, count.dtype

    def evaluate(self, *arrays: Array) -> Array:
        return np.flatnonzero(arrays[0])

    def fails(self, *operands: Value) -> bool:
        return bool(np.count_nonzero(operands[0].contents()) != self.shape[0])

    def expand(self, g: Builder, *operands: Value) -> Value:
        """Each position goes to the slot that counts the true elements up to it. The others share slot 0."""
        mask, count = operands
        chosen = cast(g, mask, np.int64)
        slots = scan(g, "add", chosen, 0) * chosen
        found = put_along(g, g.broadcast(g.constant(0), [mask.count + 1]), g.iota(mask.count), slots, 0)
        return narrow(g, found, 0, 1, counted(g, self.shape[0], count))


def flat_nonzero(g: Builder, x: Value) -> Value:
    """The int64 positions, in row-major order, of the elements that are not zero."""
    mask = cast(g, g.reshape(x, [x.count]), bool)
    count = counted(g, None, reduce(g, "add", cast(g, mask, np.int64), [0], keep=False))
    return g.apply(NonZero((count,)), mask, g.holding(count))


def nonzero(g: Builder, x: Value) -> Value:
    """The indices of the elements that are not zero, as int64 of the shape [rank, count]."""
    flat = flat_nonzero(g, x)
    row = g.reshape(flat, [1, flat.count])
    if x.rank < 2:
        return narrow(g, row, 0, 0, x.rank)
    sizes = [maximum(size, 1) for size in x.shape]
    return concatenate(g, [row / product(sizes[i + 1 :]) % size for i, size in enumerate(sizes)], 0)


def compress(g: Builder, x: Value, mask: Value, axis: int | None = None) -> Value:
    """The entries along `axis`, or else the elements, at which the flattened `mask` is true."""
    if axis is None:
        x, axis = g.reshape(x, [x.count]), 0
    return take(g, x, flat_nonzero(g, mask), axis_in(axis, x.rank))


def unique(
    g: Builder,
    x: Value,
    axis: int | None = None,
    *,
    sort: bool = True,
    consecutive: bool = False,
    equal_nan: bool = False,
) -> Unique:
    """The distinct entries along `axis`, or else the distinct elements.

    They ascend if `sort`, and are otherwise in the order in which they first occur. With `consecutive`, only
    neighbours are merged, and nothing is sorted.
    """
    if axis is None:
        x, axis = g.reshape(x, [x.count]), 0
    axis = axis_in(axis, x.rank)
    size = x.shape[axis]
    width = product([each for i, each in enumerate(x.shape) if i != axis])
    rows = g.reshape(move_axis(g, widened(g, x), axis, 0), [size, width])
    order = g.iota(size) if consecutive else _order_of_rows(g, rows)
    opens = _opens_run(g, rows if consecutive else take(g, rows, order, 0), equal_nan)
    starts = flat_nonzero(g, opens)
    ends = narrow(g, concatenate(g, [starts, g.holding([size])], 0), 0, 1, starts.count)
    first, counts = take(g, order, starts, 0), ends - starts
    runs = scan(g, "add", cast(g, opens, np.int64), 0) - 1
    if not (sort or consecutive):
        by_occurrence = argsort(g, first, 0, False)
        first, counts = take(g, first, by_occurrence, 0), take(g, counts, by_occurrence, 0)
        runs = take(g, _placed(g, g.iota(starts.count), by_occurrence), runs, 0)
    return Unique(take(g, x, first, axis), first, runs if consecutive else _placed(g, runs, order), counts)


def _placed(g: Builder, values: Value, permutation: Value) -> Value:
    return put_along(g, values, values, permutation, 0)


def _order_of_rows(g: Builder, rows: Value) -> Value:
    """The stable, lexicographic order: by each column in turn, from the last."""
    size, width = rows.shape

    def refine(step: Extent, order: Value) -> list[Value]:
        column = g.reshape(narrow(g, rows, 1, width - 1 - step, 1), [size])
        return [take(g, order, argsort(g, take(g, column, order, 0), 0, False), 0)]

    if width == 1:
        return argsort(g, g.reshape(rows, [size]), 0, False)
    return repeat(g, width, [g.iota(size)], refine)[0]


def _opens_run(g: Builder, rows: Value, equal_nan: bool) -> Value:
    """Whether each row differs from the one before it. The first does."""
    size: Extent = rows.shape[0]
    first = minimum(size, 1)
    before, after = (narrow(g, rows, 0, start, size - first) for start in (0, first))
    differs = g.map("not_equal", before, after)
    if equal_nan and rows.is_float:
        differs = differs & ~(is_nan(g, before) & is_nan(g, after))
    opens = reduce(g, "maximum", differs, [1], keep=False)
    return extend(g, opens, [first], [0], g.constant(True))
