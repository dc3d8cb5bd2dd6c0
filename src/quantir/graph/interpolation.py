"""Reading a tensor between its elements. Each framework has its own rule for the positions to read."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from quantir.graph.builder import Builder
from quantir.graph.casts import cast
from quantir.graph.movement import along, take
from quantir.graph.op import Value
from quantir.graph.reductions import reduce
from quantir.shape_library.symbolic import Extent, maximum

CUBIC = -0.75
"""The usual coefficient `a` of Keys' cubic convolution kernel."""


def sample(g: Builder, x: Value, positions: Value, axis: int) -> Value:
    """The elements at a vector of whole positions. Beyond an end of the axis, that end is read."""
    return take(g, x, g.clip(cast(g, positions, np.int64), 0, x.shape[axis] - 1), axis)


def _cubic_near(d: Value, a: float) -> Value:
    """Keys' kernel at a distance of up to 1."""
    return ((a + 2) * d - (a + 3)) * d * d + 1


def _cubic_far(d: Value, a: float) -> Value:
    """Keys' kernel at a distance from 1 to 2."""
    return ((a * d - 5 * a) * d + 8 * a) * d - 4 * a


def taps(g: Builder, positions: Value, size: Extent, a: float | None) -> list[tuple[Value, Value]]:
    """The index and weight of each neighbour: two if linear, or four with the cubic coefficient `a`."""
    below = g.map("floor", positions)
    fraction = positions - below
    weights = [1 - fraction, fraction]
    if a is not None:
        near = [_cubic_near(d, a) for d in weights[::-1]]
        far = [_cubic_far(d, a) for d in (fraction + 1, weights[0] + 1)]
        weights = [far[0], *near, far[1]]
    index, first = cast(g, below, np.int64), 1 - len(weights) // 2
    return [(g.clip(index + offset, 0, size - 1), weight) for offset, weight in enumerate(weights, first)]


def interpolate(g: Builder, x: Value, positions: Value, axis: int, a: float | None = None) -> Value:
    """`x` at a vector of real positions on one axis: linear, or cubic with the coefficient `a`."""
    terms = [
        take(g, x, index, axis) * along(g, cast(g, weight, x.dtype), axis, x.rank)
        for index, weight in taps(g, positions, x.shape[axis], a)
    ]
    return functools.reduce(operator.add, terms)


@dataclass(frozen=True)
class Filter:
    """The `weight` of an element at a distance below `radius`. Farther elements have none."""

    radius: int
    weight: Callable[[Builder, Value], Value]

    @staticmethod
    def of(a: float | None) -> Filter:
        """The linear filter, or the cubic one with the coefficient `a`."""
        if a is None:
            return Filter(1, lambda g, d: 1 - d)
        return Filter(2, lambda g, d: g.where(d <= 1, _cubic_near(d, a), _cubic_far(d, a)))


def filter_taps(
    g: Builder, positions: Value, size: Extent, kernel: Filter, stretch: Value, exclude_outside: bool
) -> tuple[Value, Value]:
    """The [positions, taps] indices and weights of a filter that is widened by the factor `stretch`.

    That has rank 0. To shrink an axis without aliasing, it is the factor by which the axis shrinks. Each row
    of weights adds up to 1. A tap beyond an end reads that end, or with `exclude_outside` has no weight.
    """
    reach, centres = stretch * kernel.radius, along(g, positions, 0, 2)
    count = maximum(g.extents(cast(g, g.map("ceil", reach * 2), np.int64))[0], 0)
    at = cast(g, g.map("floor", centres - reach), np.int64) + (g.iota(count) + 1)
    distances, indices = abs(cast(g, at, positions.dtype) - centres) / stretch, g.clip(at, 0, size - 1)
    near = distances < kernel.radius
    weights = g.where(near & indices.equals(at) if exclude_outside else near, kernel.weight(g, distances), 0)
    total = reduce(g, "add", weights, [1])
    return indices, weights / g.where(total.equals(0), 1, total)


def resample(g: Builder, x: Value, indices: Value, weights: Value, axis: int) -> Value:
    """`x`, with one axis replaced by the weighted sum of each row of `filter_taps`."""
    weights = g.reshape(cast(g, weights, x.dtype), (*weights.shape, *[1] * (x.rank - 1 - axis)))
    return reduce(g, "add", take(g, x, indices, axis) * weights, [axis + 1], keep=False)
