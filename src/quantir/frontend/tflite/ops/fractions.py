"""Reciprocals, inverse square roots and logarithms in fixed point, rounded at each step as LiteRT's are.

A number in the format Qn is an int32 with n bits before the point.
"""

from __future__ import annotations

import math

import numpy as np

from quantir.graph import Builder, Value
from quantir.graph.casts import cast
from quantir.graph.fixed_point import requantize, top_bit

_INT32_MAX = 2**31 - 1


def times(g: Builder, a: Value, b: Value | int, shift: int = 0) -> Value:
    """Qm times Qn, as Q(m + n - shift). It saturates."""
    product = requantize(
        g, a, (b if isinstance(b, Value) else g.constant(b, np.int32), g.constant(0, np.int32))
    )
    return _raised(g, product, shift)


def _raised(g: Builder, x: Value, shift: int) -> Value:
    most = _INT32_MAX >> shift
    return g.where(x > most, _INT32_MAX, g.clip(x, -most - 1, most) * 2**shift) if shift else x


def shift_rounding(g: Builder, x: Value, count: Value | int) -> Value:
    """`x / 2**count` with ties up, for a count of at least 1."""
    return g.map("shift_right", g.map("shift_right", x, count - 1) + 1, 1)


def shift_away(g: Builder, x: Value, count: int) -> Value:
    """`x / 2**count` with ties away from zero, for a count of at least 1."""
    return shift_rounding(g, x - cast(g, x < 0, x.dtype), count)


def reciprocal(g: Builder, half: Value) -> Value:
    """Q0 of the reciprocal of a Q1 from 1 up to 2."""
    estimate = round(48 / 17 * 2**29) + times(g, half, round(-32 / 17 * 2**29))
    for _ in range(3):
        estimate = estimate + times(g, estimate, 2**29 - times(g, half, estimate), 2)
    return _raised(g, estimate, 1)


def inverse_root(g: Builder, x: Value) -> tuple[Value, Value]:
    """The multiplier and the shift that stand for `1 / sqrt(x)`. An int32 below 2 counts as 1."""
    pairs = 14 - (top_bit(g, x) + 1) / 2  # So many pairs of bits bring it between 2^27 and 2^29.
    left, right = g.map("maximum", 2 * pairs, 0), g.map("maximum", -2 * pairs, 0)
    half = shift_rounding(g, g.map("shift_right", g.map("shift_left", x, left), right + 1), 1)
    root = g.broadcast(g.constant(2**28, np.int32), x.shape)
    for _ in range(5):
        cube = times(g, times(g, root, root), root, 6)
        root = _raised(g, times(g, root, 3 * 2**27) - times(g, half, cube), 3)
    root = g.map("shift_left", times(g, root, round(2**30.5)), g.map("maximum", pairs - 11, 0))
    return g.where(x > 1, root, _INT32_MAX), g.map("minimum", pairs - 11, 0)


def logarithm(g: Builder, x: Value) -> Value:
    """Q5 of the natural logarithm of a Q12 of at least 1.

    `x` is split into a fraction near 2^-1/4 and a power of two whose exponent ends in 1/4 or 3/4. The
    fraction's logarithm is a ratio of two polynomials.
    """

    def q0(real: float) -> int:
        return round(real * 2**31)

    root = 2**0.25
    room, more_room = (30 - top_bit(g, each) for each in (x, times(g, x, q0(0.5**0.5))))
    first = times(g, g.map("shift_left", x, room), q0(0.5**0.5), 1)
    fraction = g.where(more_room > room, first, g.map("minimum", first, g.map("shift_left", x, room)))
    exponent = g.map("maximum", (11 - room) * 2**25 + 2**23, (12 - more_room) * 2**25 - 2**23)  # Q6
    middle = q0(1 / root) + shift_rounding(g, fraction - q0(1 / root), 1)
    gap = 2 * (fraction - q0(1 / root))
    square = times(g, gap, gap)
    above = times(g, gap, fraction) + times(g, times(g, gap, square), q0(11 / 240 * root))
    below = times(g, middle, q0(2 / root - root) + gap + times(g, square, q0(root / 20)))
    inverse = reciprocal(g, g.map("shift_right", below + times(g, gap, q0(root / 4)), 1) + 2**30)
    return _raised(g, times(g, exponent, q0(math.log(2))) + times(g, shift_away(g, above, 6), inverse), 1)
