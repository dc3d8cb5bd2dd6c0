"""Products, quotients, softmax and norms in 32-bit integers.

The bound that can be proved for a tensor is often a thousand times its usual size. So each of these first
shifts a row left until its largest element fills the word, and takes that shift out again at the end.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from quantir.arithmetic import Array
from quantir.graph import Builder, Value
from quantir.graph.casts import cast
from quantir.graph.fixed_point import TABLE_POINTS, look_up, requantize, top_bit
from quantir.graph.reductions import reduce
from quantir.passes.analysis import bounds
from quantir.passes.analysis.bounds import peak
from quantir.passes.fixed_point.reals import (
    EXTREME,
    INT32,
    LIMIT,
    NoFixedPoint,
    Real,
    Term,
    add,
    rounded,
    scale,
    settle,
    unclamped,
)

_ONE = 32767
"""What 1 is in a table."""

_ONE_READ = _ONE * 128
"""What reading that entry gives."""

_FRACTIONS = np.linspace(0, 1, TABLE_POINTS)

_NEGLIGIBLE = 32.0
"""A score that is this far below its row's largest gets a weight of 0."""


def _bits(count: float) -> int:
    """The least n for which `count <= 2**n`."""
    return math.ceil(math.log2(max(count, 1)))


def _high_product(g: Builder, a: Value, b: Value, shift: int) -> Value:
    """`a * b / 2**shift`, rounded. The product has 64 bits, and the result must fit in 32."""
    a = g.broadcast(a, g.common_shape(a.shape, b.shape))
    return requantize(g, a, (b, g.constant(31 - shift, INT32)), rounding="single")


def _widened(term: Term) -> Term:
    """The same numbers, in integers that fill 29 bits."""
    factor = 2 ** max(29 - _bits(peak(term.bounds)), 0)
    low, high = term.bounds
    return (
        term if factor == 1 else Term(term.value * factor, term.scale / factor, (low * factor, high * factor))
    )


def _sampled(g: Builder, fraction: Value, values: Array) -> Value:
    """A function with values up to 1, at a fraction of 16 bits."""
    return look_up(g, cast(g, fraction - 2**15, np.int16), np.rint(values * _ONE).astype(np.int16))


def normalized(g: Builder, x: Value, axes: Sequence[int], least: int = 1) -> tuple[Value, Value]:
    """`x << count` and the count, with which the largest magnitude along `axes`, or `least`, has 30 bits."""
    count = g.map("maximum", 29 - top_bit(g, g.map("maximum", reduce(g, "maximum", abs(x), axes), least)), 0)
    return g.map("shift_left", x, count), count


def shifted(g: Builder, x: Value, count: Value, unit: float, reach: float) -> Real:
    """`x * unit / 2**count`, which saturates beyond `reach`."""
    places = math.ceil(math.log2(reach / unit / 2**29)) if reach and unit else 0
    left, right = g.clip(-places - count, 0, 29), g.clip(count + places, 0, 31)
    most = g.map("shift_right", 2**29, left)
    value = g.map("shift_left", g.clip(g.map("shift_right", x, right), -most, most), left)
    step = unit * 2.0**places
    return Real.of(value, step, (-(2**29), 2**29), step)


def multiply(g: Builder, a: Real, b: Real) -> Real:
    if not (a.terms and b.terms):
        x, factor = (a, b) if a.terms else (b, a)
        return scale(g, x, np.broadcast_to(factor.offset.clip(*factor.clamp), factor.shape))
    first = settle(g, a)
    second = first if b is a else settle(g, b)
    low, high = bounds.product(first.bounds, second.bounds)
    shift = _bits(peak((low, high)) / LIMIT)
    value = _high_product(g, first.value, second.value, shift) if shift else first.value * second.value
    step = first.step * second.step * 2**shift
    ends = 0 if b is a else math.floor(low / 2**shift), math.ceil(high / 2**shift)
    return Real.of(value, step, ends, step if shift else 0.0)


def divide(g: Builder, a: Real, b: Real, limit: float) -> Real:
    """The divisor is shifted to between 1 and 2, where a table has its reciprocal. 0 counts as a step."""
    if not b.terms:
        with np.errstate(divide="ignore"):
            return scale(g, a, np.broadcast_to(1 / b.offset.clip(*b.clamp), b.shape))
    above, below = _widened(settle(g, a)), settle(g, b)
    least = max(below.bounds[0], -below.bounds[1], 1) * below.step
    divisor, count = normalized(g, below.value, [])
    fraction = g.map("shift_right", g.map("maximum", abs(divisor), 2**29), 13) - 2**16
    inverse = _sampled(g, fraction, 1 / (1 + _FRACTIONS))
    inverse = g.where(divisor < 0, -inverse, inverse) if below.bounds[0] < 0 else inverse
    unit = above.step / below.step * 2**22 / _ONE_READ
    quotient = _high_product(g, above.value, inverse, 22)
    return shifted(g, quotient, 29 - count, unit, min(above.reach / least, limit))


def total(g: Builder, x: Real, axes: Sequence[int]) -> Real:
    """The sum along `axes`. If it might overflow, the high and the low bits are summed apart."""
    count, x = math.prod(x.shape[axis] for axis in axes), rounded(g, x)
    (term,) = x.terms

    def summed(value: Value, step: float, each: bounds.Interval) -> Real:
        ends = bounds.product(each, (count, count))
        return Real.of(reduce(g, "add", value, axes), step, ends, x.resolution)

    if not (bits := _bits(peak(term.bounds) * count / 2**30)):
        return summed(term.value, term.step, term.bounds)
    ends = math.floor(term.bounds[0] / 2**bits), math.floor(term.bounds[1] / 2**bits)
    high = summed(g.map("shift_right", term.value, bits), term.step * 2**bits, ends)
    fits = count * 2**bits <= 2**30
    return add(g, high, summed(term.value & (2**bits - 1), term.step, (0, 2**bits - 1))) if fits else high


def _unmasked(g: Builder, x: Real, axes: Sequence[int]) -> Real:
    """Scores with the same softmax, in which a mask lowers a score only as far as hiding it takes."""
    x = unclamped(g, x)
    masks = [term for term in x.terms if term.reach >= EXTREME and not term.scale.ndim]
    offset = x.offset - x.offset.max(tuple(axes), keepdims=True) if x.offset.ndim else np.zeros(())
    scores = replace(x, terms=tuple(term for term in x.terms if term not in masks), offset=np.zeros(()))
    span = 2 * scores.reach + _NEGLIGIBLE
    scores = replace(scores, offset=np.asarray(np.maximum(offset, -span)))
    lowered = []
    for term in masks:
        value, step = (term.value if term.step > 0 else -term.value), abs(term.step)
        top = reduce(g, "maximum", value, axes) if value.rank else value
        if step > span * 2**24:  # Where every key is hidden, float32 loses the scores in the mask.
            kept = rounded(g, scores)
            (own,) = kept.terms
            ends = bounds.hull(own.bounds, (0, 0))
            scores = Real.of(g.where(top.equals(0), own.value, 0), own.scale, ends, kept.resolution)
        steps = math.ceil(min(span / step, LIMIT))
        lowered.append(Term(g.map("maximum", value - top, -steps), np.asarray(min(step, span)), (-steps, 0)))
    return replace(scores, terms=(*scores.terms, *lowered))


def _exponentials(g: Builder, x: Real, axes: Sequence[int]) -> tuple[Real, Real]:
    """`x - max(x)`, and `exp` of that: a table of the powers of 2 from 0 to -1, and a shift."""
    scores = rounded(g, _unmasked(g, x, axes))
    if scores.resolution > 2**-7:
        raise NoFixedPoint(
            f"its input has so wide a range that 32 bits resolve it only to {scores.resolution:.2g}"
        )
    (term,) = scores.terms
    gap, widest = reduce(g, "maximum", term.value, axes) - term.value, term.bounds[1] - term.bounds[0]
    ratio = term.step * math.log2(math.e)
    exponent = requantize(
        g, g.map("minimum", gap, int(min(math.ceil(31 / ratio), widest))), ratio * 2**16, rounding="single"
    )
    fractions = _sampled(g, exponent & (2**16 - 1), 2**-_FRACTIONS) * 64
    powers = g.map("shift_right", fractions, g.clip(g.map("shift_right", exponent, 16), 0, 31))
    one = _ONE_READ * 64
    return Real.of(gap, -term.step, (0, widest), scores.resolution), Real.of(powers, 1 / one, (0, one))


def softmax(g: Builder, x: Real, axes: Sequence[int]) -> Real:
    _, powers = _exponentials(g, x, axes)
    return divide(g, powers, total(g, powers, axes), 1.0)


def log_softmax(g: Builder, x: Real, axes: Sequence[int]) -> Real:
    if x.reach >= EXTREME:
        raise NoFixedPoint("its input is masked, so its result has no useful bound")
    gaps, powers = _exponentials(g, x, axes)
    sums = settle(g, total(g, powers, axes))
    mantissa, count = normalized(g, sums.value, [])
    fraction = _sampled(g, g.map("shift_right", mantissa, 13) - 2**16, np.log2(1 + _FRACTIONS))
    logarithm = add(g, Real.of(fraction, 1 / _ONE_READ, (0, _ONE_READ)), Real.of(count, -1, (0, 29)))
    logarithm = replace(logarithm, offset=np.asarray(29 + math.log2(sums.step)))
    return add(g, gaps, scale(g, logarithm, -math.log(2)))


def normalize(g: Builder, x: Real, axes: Sequence[int], epsilon: float, centre: bool) -> Real:
    """`x / sqrt(mean(x * x) + epsilon)`, whose elements are at most the root of their number."""
    count, x = math.prod(x.shape[axis] for axis in axes), rounded(g, x)
    term = settle(g, add(g, x, scale(g, total(g, x, axes), -1 / count)) if centre else x)
    least = math.ceil(math.sqrt(max(epsilon, 0)) / term.step) or 1
    if least > 2**29:
        raise NoFixedPoint("its epsilon is larger than its input can be")
    rows, shift = normalized(g, term.value, axes, least)
    # Each square is below 2^29 / count, and so is epsilon, since its root was shifted like an element.
    lost, most = 31 + _bits(count), 30 - least.bit_length()
    squares = reduce(g, "add", _high_product(g, rows, rows, lost), axes)
    floor = round(epsilon / term.step**2 * count * 2.0 ** (2 * most - lost))
    radicand = squares + g.map("shift_right", floor, g.clip(2 * (most - shift), 0, 31))
    radicand = g.map("maximum", radicand, 1)
    # An even shift brings it between 1 and 4, as a number with 28 fractional bits.
    pairs = g.map("shift_right", g.map("maximum", 29 - top_bit(g, radicand), 0), 1)
    fraction = g.map("shift_right", g.map("shift_left", radicand, 2 * pairs), 14)
    inverse = _sampled(g, fraction, np.maximum(4 * _FRACTIONS, 1) ** -0.5)
    unit = math.sqrt(count / 2.0 ** (28 + lost)) * 2**23 / _ONE_READ
    return shifted(g, _high_product(g, rows, inverse, 23), -pairs, unit, math.sqrt(count))
