"""Scaling integers by a real number as TFLite and TOSA do, in NumPy.

A real number is held as a `multiplier` and a `shift`, and stands for `multiplier * 2**(shift - 31)`.
"""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from quantir.arithmetic.functions import round_half_away
from quantir.arithmetic.storage import Array

Rounding = Literal["twice", "single", "once", "float64"]

MIN_SHIFT, MAX_SHIFT = -31, 30


def quantize_multiplier(real: ArrayLike) -> tuple[Array, Array]:
    """The int32 multiplier, whose magnitude has 31 bits, and the int32 shift. A tiny number becomes 0."""
    fraction, shift = np.frexp(np.asarray(real, np.float64))
    multiplier = round_half_away(np.asarray(fraction * 2.0**31))
    carries = multiplier == 2.0**31
    multiplier, shift = np.where(carries, 2.0**30, multiplier), shift + carries
    multiplier = np.where(shift > MAX_SHIFT, np.sign(multiplier) * (2.0**31 - 1), multiplier)
    pair = np.where(shift < MIN_SHIFT, 0, [multiplier, np.minimum(shift, MAX_SHIFT)]).astype(np.int32)
    return pair[0, ...], pair[1, ...]


def high_multiply(a: ArrayLike, b: ArrayLike, bits: int = 31) -> Any:
    """The int64 product of two fractions of so many `bits`, with ties rounded up."""
    return (np.asarray(a, np.int64) * np.asarray(b) + (1 << (bits - 1))) >> bits


def rounding_shift(x: Array, count: ArrayLike) -> Any:
    """`x / 2**count` as int64, with ties rounded away from zero."""
    count = np.asarray(count, np.int64)
    return np.sign(x) * ((np.abs(x.astype(np.int64)) + ((1 << count) >> 1)) >> count)


def scale(x: Array, multiplier: Array, shift: Array | None, rounding: str = "twice") -> Any:
    """`x` times the real number, rounded as `graph.fixed_point.Requantize` says."""
    if shift is None:
        return round_half_away(np.asarray(x.astype(np.float64) * multiplier))
    if rounding == "single":
        count = 31 - shift.astype(np.int64)
        return (x.astype(np.int64) * multiplier + (1 << (count - 1))) >> count
    if rounding == "once":
        count = 31 - 16 - shift.astype(np.int64)
        reduced = np.minimum(high_multiply(multiplier, 1, 16), 2**15 - 1)
        return (x.astype(np.int64) * reduced + ((1 << count) >> 1)) >> count
    raised = x.astype(np.int32) << np.maximum(shift, 0)
    return rounding_shift(high_multiply(raised, multiplier).astype(np.int32), np.maximum(-shift, 0))
