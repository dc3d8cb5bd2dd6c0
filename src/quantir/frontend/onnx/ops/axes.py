"""Axes that are known only at run time.

An operator with such axes acts on every axis, and on those that were not named with parameters that change
nothing. So the code grows with the rank and not with the number of choices, and all sizes become symbols.
"""

from __future__ import annotations

import numpy as np

from quantir.errors import ShapeError, UnsupportedError
from quantir.frontend.calls import Call, OnnxBuilder
from quantir.graph import Value
from quantir.graph.casts import cast
from quantir.graph.movement import along, take
from quantir.graph.reductions import reduce, require_all
from quantir.shape_library import show
from quantir.shape_library.symbolic import Extent, Extents


def at_run_time(call: Call, index: int) -> Value | None:
    """The input, if it is given and is neither constant nor empty."""
    value = call.optional(index)
    return value if value is not None and value.read is None and value.count != 0 else None


def listed(g: OnnxBuilder, call: Call, name: str, index: int) -> list[int] | None:
    """Constant integers that older opsets give as an attribute, and newer ones as an input."""
    if name in call.attributes:
        return list(call.get(name))
    return None if (value := call.optional(index)) is None else g.integers(value, name)


def as_list(g: OnnxBuilder, value: Value) -> Value:
    """A list of integers as an int64 vector."""
    if value.dtype.kind not in "iu" or value.rank > 1:
        raise ShapeError(f"expected a list of integers, but found {value.dtype.name}{show(value.shape)}")
    return cast(g, g.reshape(value, [value.count]), np.int64)


def count_of(axes: Value) -> int:
    """The number of axes that an operator adds or drops."""
    if not isinstance(count := axes.count, int):
        raise UnsupportedError("the number of its axes must be fixed, since it decides the result's rank")
    return count


class Axes:
    """Some of the axes of a tensor of the given rank. `chosen` has a boolean for each of the tensor's."""

    def __init__(self, g: OnnxBuilder, axes: Value, rank: int) -> None:
        self.g, self.rank, self.axes = g, rank, as_list(g, axes)
        g.require_at_most(self.axes.count, rank, f"it has more axes than the rank, {rank}")
        self._matches = along(g, g.iota(rank), 0, 2).equals(
            g.where(self.axes < 0, self.axes + rank, self.axes)
        )
        self.chosen = self._sum(self._matches, g.constant(1)) > 0
        distinct = g.extents(reduce(g, "add", cast(g, self.chosen, np.int64), [0]))[0]
        g.require_zero(
            distinct - self.axes.count, f"an axis is out of range for rank {rank}, or is named twice"
        )

    def spread(self, values: Value, default: int) -> Value:
        """From a list with an entry for each named axis, one with an entry for every axis."""
        values = as_list(self.g, values)
        self.g.same(values.count, self.axes.count, "a list and the axes differ in length")
        return self.g.where(self.chosen, self._sum(self._matches, values), default)

    def dropped_from(self, shape: Extents) -> list[Extent]:
        """The sizes of the other axes."""
        g = self.g
        slots = along(g, g.iota(self.rank - count_of(self.axes)), 0, 2)
        return g.extents(self._sum(slots.equals(self._others_before()) & ~self.chosen, g.holding(shape)))

    def inserted_in(self, shape: Extents) -> list[Extent]:
        """A size of 1 on these axes, and `shape` on the others."""
        g = self.g
        return g.extents(
            take(g, g.holding([*shape, 1]), g.where(self.chosen, len(shape), self._others_before()), 0)
        )

    def require_unit(self, shape: Extents) -> None:
        require_all(self.g, ~self.chosen | self.g.holding(shape).equals(1), "its axes must have size 1")

    def _others_before(self) -> Value:
        """For each axis, how many earlier ones are not chosen."""
        earlier = self.g.constant(np.tri(self.rank, k=-1), bool)
        return self._sum(earlier & ~self.chosen, self.g.constant(1))

    def _sum(self, mask: Value, values: Value) -> Value:
        """For each row of `mask`, the sum of the values that it marks."""
        return reduce(self.g, "add", self.g.where(mask, values, 0), [1], keep=False)
