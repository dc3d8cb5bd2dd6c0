"""Reading a tensor between its elements. Each framework has its own rule for the positions to read."""

from __future__ import annotations

import functools
import operator

import numpy as np

from quantir.graph.builder import Builder
from quantir.graph.casts import cast
from quantir.graph.movement import along, take
from quantir.graph.op import Value
from quantir.shape_library.symbolic import Extent

CUBIC = -0.75
"""The usual coefficient `a` of Keys' cubic convolution kernel."""


def sample(g: Builder, x: Value, positions: Value, axis: int) -> Value:
    """The elements at a vector of whole positions. Beyond an end of the axis, that end is read."""
    return take(g, x, g.clip(cast(g, positions, np.int64), 0, x.shape[axis] - 1), axis)


def taps(g: Builder, positions: Value, size: Extent, a: float | None) -> list[tuple[Value, Value]]:
    """The index and weight of each neighbour: two if linear, or four with the cubic coefficient `a`."""
    below = g.map("floor", positions)
    fraction = positions - below
    weights = [1 - fraction, fraction]
    if a is not None:
        near = [((a + 2) * d - (a + 3)) * d * d + 1 for d in weights[::-1]]
        far = [((a * d - 5 * a) * d + 8 * a) * d - 4 * a for d in (fraction + 1, weights[0] + 1)]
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
