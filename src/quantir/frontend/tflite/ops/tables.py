"""What LiteRT's kernels make of each code of a quantized activation, in NumPy.

A function of one code is compiled as a table of its results, so none of this runs in a call.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from quantir.arithmetic import Array
from quantir.arithmetic.fixed_point import high_multiply, quantize_multiplier, rounding_shift, scale
from quantir.arithmetic.functions import round_half_away
from quantir.errors import InvalidModelError
from quantir.frontend.tflite.model import Affine

Real: TypeAlias = Callable[[Array], Array]

INT16 = -(2**15), 2**15 - 1
_SEGMENTS = 512


def sampled(function: Real, codes: Array, source: Affine, target: Affine) -> Any:
    """Dequantize, apply the function, and quantize. For int16, that is done at 513 points only."""
    if source.dtype == np.int16:
        return interpolated(function, codes, source, target)
    reals = function(source.scale * (codes - source.zero_point).astype(np.float32))
    return round_half_away(np.nan_to_num(reals * (1 / target.scale))).clip(-512, 512) + target.zero_point


def square_root(codes: Array, source: Affine, target: Affine) -> Any:
    """It is truncated. What is negative counts as 0."""
    reals = np.sqrt(source.scale * np.maximum(codes - source.zero_point, 0).astype(np.float32))
    return np.trunc(reals / target.scale) + target.zero_point


def interpolated(function: Real, codes: Array, source: Affine, target: Affine) -> Any:
    """Straight lines between points, each of which is moved by half of the error in its segment's middle."""
    (first, last), (low, high) = (
        each.scale * (np.array(INT16, np.float32) - each.zero_point) for each in (source, target)
    )
    step, factor = (last - first) / _SEGMENTS, 2**16 / (high - low)
    starts = first + np.arange(_SEGMENTS + 1, dtype=step.dtype) * step
    exact, middles = function(starts) * factor, round_half_away(function(starts[:-1] + step / 2) * factor)
    points = round_half_away(exact)
    points[:-1] -= round_half_away((round_half_away((exact[1:] + points[:-1]) / 2) - middles) / 2)
    points[-1] = round_half_away(function(np.array([last])) * factor)[0]
    points = np.nan_to_num(points, nan=INT16[1]).clip(*INT16).astype(np.int64)
    segment, within = (codes >> 7) + _SEGMENTS // 2, codes & 127
    return points[segment] + ((np.diff(points).astype(np.int16)[segment] * within + 64) >> 7)


def sigmoid16(is_tanh: bool, codes: Array, source: Affine, target: Affine) -> Any:
    """The logistic function or tanh of int16, from one table of the first at steps of 1/24."""
    if source.zero_point or target.zero_point or abs(np.log2(target.scale) + 15) >= 1e-3:
        raise InvalidModelError("on int16 its zero points must be 0, and its output's scale 1/32768")
    exponent = np.log2(source.scale) + 12
    if abs(exponent - round(exponent)) < 1e-3 and 0 <= round(exponent) <= is_tanh:
        x = codes * (3 << round(exponent))
    else:
        multiplier, shift = float(source.scale) * 4096 * 3, 0
        while multiplier <= 32767 / 2 and shift <= 30:
            multiplier, shift = 2 * multiplier, shift + 1
        x = (codes * int(min(multiplier, 2**31)) + (1 << shift >> 1)) >> shift
    bits = 8 if is_tanh else 9
    at, within = np.minimum(abs(x) >> bits, 254), abs(x) & ((1 << bits) - 1)
    points = _sigmoid_points()
    y = (points[at] << bits) + within * np.diff(points)[at]
    y = np.where(abs(x) >> bits >= 255, 0xFFFF << 8 if is_tanh else 0x7FFF << 10, y)
    if is_tanh:
        return np.where(x >= 0, y - 2**23 + 128, 2**23 - y + 127) >> 8
    return np.where(x >= 0, y + 512, 2**25 - y + 511) >> 10


def _sigmoid_points() -> Array:
    """In 16 bits. Each is raised by half of what a straight line to the next lacks in its middle."""
    start, middle, end = (2**16 / (1 + np.exp(-(np.arange(255) + part) / 24)) for part in (0, 0.5, 1))
    return np.append(np.rint(start + (middle - (start + end) / 2) / 2), 2**16 - 1).astype(np.int64)


def hard_swish(codes: Array, source: Affine, target: Affine) -> Any:
    """`x` times a gate from 0 to 1, both as 16-bit fractions."""
    x, step = (codes - source.zero_point) << 7, source.scale / 128
    (to_output, output_shift), (to_gate, gate_shift) = (
        (min(high_multiply(multiplier, 1, 16), INT16[1]), int(shift))
        for multiplier, shift in map(quantize_multiplier, (step / target.scale, step / np.float32(3 / 2**15)))
    )
    if source.dtype.itemsize != 1 or output_shift > 0:
        raise InvalidModelError("it takes 8-bit codes, whose scale is under 128 times its output's")
    gate = high_multiply(np.clip(x << max(gate_shift - 1, 0), *INT16), to_gate, 15)
    gate = np.clip(2 * gate, *INT16) if gate_shift > 0 else rounding_shift(gate, -gate_shift)
    product = ((gate + 2**15) >> 1) * high_multiply(x, to_output, 15)
    return rounding_shift(np.sign(product) * (abs(product) >> 15), -output_shift) + target.zero_point


def scaled_gaps(real: float) -> tuple[Array, Array]:
    """`-real * gap` with 26 fractional bits for each gap from 0 to 255, and whether that is in range."""
    multiplier, shift = quantize_multiplier(min(real * 2**26, 2**30 - 1))
    if shift < 0 or multiplier <= 0:
        raise InvalidModelError("the product of its beta and its input's scale must be at least 2^-27")
    gaps = np.arange(256)
    counts = gaps <= 31 * 2**26 >> shift
    return scale(-gaps * counts, multiplier, shift), counts


def exp_of_gaps(real: float) -> Array:
    """`exp(-real * gap)` as a 31-bit fraction, for each gap from 0 to 255, as gemmlowp computes it.

    The exponent has 26 fractional bits. Its remainder by 1/4 goes through a Taylor series around -1/8, and
    each higher bit contributes one factor.
    """
    exponent, counts = scaled_gaps(real)
    remainder = (exponent & (2**24 - 1)) - 2**24
    x = (remainder << 5) + 2**28
    square = high_multiply(x, x)
    higher = rounding_shift(high_multiply(square, square), 2) + high_multiply(square, x)
    series = x + rounding_shift(high_multiply(higher, _fraction(1 / 3)) + square, 1)
    result = _fraction(np.exp(-1 / 8)) + high_multiply(_fraction(np.exp(-1 / 8)), series)
    for bit in range(-2, 5):
        factor = _fraction(np.exp(-(2.0**bit)))
        result = np.where((remainder - exponent) >> (26 + bit) & 1, high_multiply(result, factor), result)
    return np.asarray(np.where(exponent == 0, 2**31 - 1, result) * counts, np.int32)


def _fraction(real: float) -> int:
    return round(real * 2**31)
