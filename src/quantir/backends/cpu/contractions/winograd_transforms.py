"""The matrices of Winograd's F(2,3) and F(4,3), and how they are applied. `winograd.py` uses them."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from quantir.loops.expr import F32, I32

Matrix = tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class Transform:
    outputs: int
    scale: int
    b: Matrix
    g: Matrix
    a: Matrix

    @property
    def inputs(self) -> int:
        return self.outputs + 2

    @property
    def shift(self) -> int:
        return 2 * ((self.scale & -self.scale).bit_length() - 1)


# fmt: off
_TWO = Transform(
    outputs=2, scale=2,
    b=((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1)),
    g=((2, 0, 0), (1, 1, 1), (1, -1, 1), (0, 0, 2)),
    a=((1, 1, 1, 0), (0, 1, -1, -1)),
)
_FOUR = Transform(  # G's last row would be 24, too much for 16 bits, so a factor of 2 is in A's last column.
    outputs=4, scale=24,
    b=((4, 0, -5, 0, 1, 0), (0, -4, -4, 1, 1, 0), (0, 4, -4, -1, 1, 0),
       (0, -2, -1, 2, 1, 0), (0, 2, -1, -2, 1, 0), (0, 4, 0, -5, 0, 1)),
    g=((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 12)),
    a=((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 2)),
)
# fmt: on


def _four_at(p: float, q: float) -> Transform:
    """F(4,3) from the interpolation points 0, p, -p, q, -q and infinity."""
    points = [(p, q), (-p, q), (q, p), (-q, p)]
    even = (p * p * q * q, 0, -p * p - q * q, 0, 1)
    inner = [(0, -x * y * y, -y * y, x, 1, 0) for x, y in points]
    taps = [tuple(x**k / (2 * x * x * (x * x - y * y)) for k in range(3)) for x, y in points]
    powers = tuple((k == 0, *(x**k for x, _ in points), k == 3) for k in range(4))
    return Transform(4, 1, ((*even, 0), *inner, (0, *even)), ((1 / even[0], 0, 0), *taps, (0, 0, 1)), powers)


TRANSFORMS = {I32: (_TWO, _FOUR), F32: (_TWO, _four_at(5 / 8, 3 / 2))}
"""For each type of sum. Points on both sides of 1 leave floats a smaller error than the integers 1 and 2."""


def sandwich(matrix: Matrix, block: Iterable[Sequence[Any]]) -> list[list[Any]]:
    """`matrix @ block @ matrix.T`, for a block of expressions or of arrays."""
    half = [[_combine(row, line) for row in matrix] for line in block]
    return [[_combine(row, line) for line in zip(*half, strict=True)] for row in matrix]


def _combine(coefficients: Sequence[float], values: Sequence[Any]) -> Any:
    """A linear combination, grouped by coefficient so that rows share their sums and differences."""
    terms = sorted(
        ((c, x) for c, x in zip(coefficients, values, strict=True) if c), key=lambda term: abs(term[0])
    )
    groups = []
    for _, members in itertools.groupby(terms, key=lambda term: abs(term[0])):
        (lead, total), *others = members
        for coefficient, value in others:
            total = total + value if coefficient == lead else total - value
        groups.append(total * lead)
    return functools.reduce(operator.add, groups)
