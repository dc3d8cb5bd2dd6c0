"""A float tensor as a sum of integer tensors, each times a constant.

Scaling by a constant, adding and clamping only change that description, and build nothing. `settle` and
`to_codes` build the integer arithmetic, once they know what the sum is for.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from quantir.arithmetic import Array
from quantir.graph import Builder, DType, Value
from quantir.graph.casts import cast
from quantir.graph.fixed_point import requantize
from quantir.passes.analysis.bounds import Interval, peak

INT32 = np.dtype(np.int32)

LIMIT = 2**29 - 2**12
"""The largest integer that a sum is scaled to. TOSA defines a rescale only for results below 2^29."""

EXTREME = 2.0**20
"""Beside a term that can be this large, such as an attention mask, little would be left of the others."""

_LARGEST = float(np.finfo(np.float32).max)
_BIAS_ERROR = 2.0**-7
"""The share of a step that a bias may lose by joining the integer sum."""


class NoFixedPoint(Exception):
    """Why an op cannot be computed in integers."""


class Unbounded(NoFixedPoint):
    """It depends on an integer input, and nothing bounds that."""


@dataclass(frozen=True, eq=False)
class Term:
    """`value * scale`. The int32 `value` lies within `bounds`, and the float64 `scale` broadcasts with it."""

    value: Value
    scale: Array
    bounds: Interval

    @property
    def reach(self) -> float:
        largest = _largest(self.scale)
        return largest and largest * peak(self.bounds)

    @property
    def step(self) -> float:
        """The scale of a settled term."""
        return float(self.scale)


@dataclass(frozen=True, eq=False)
class Real:
    """`clamp(sum(terms) + offset)`. `resolution` is the coarsest rounding that has gone into it."""

    shape: tuple[int, ...]
    terms: tuple[Term, ...] = ()
    offset: Array = field(default_factory=lambda: np.zeros(()))
    clamp: Interval = (-math.inf, math.inf)
    resolution: float = 0.0

    @staticmethod
    def of(value: Value, scale: ArrayLike, bounds: Interval, resolution: float = 0.0) -> Real:
        term = Term(value, compact(scale), bounds)
        return Real(tuple(map(int, value.shape)), (term,), resolution=resolution)  # type: ignore[arg-type]

    @staticmethod
    def constant(array: Array) -> Real:
        """An infinity becomes the largest float32, which hides a key from softmax just as well."""
        if np.isnan(numbers := compact(array)).any():
            raise NoFixedPoint("a constant is NaN")
        return Real(array.shape, offset=np.asarray(numbers.clip(-_LARGEST, _LARGEST)))

    @property
    def is_clamped(self) -> bool:
        return self.clamp != (-math.inf, math.inf)

    @property
    def reach(self) -> float:
        """A bound on the magnitude of every partial sum."""
        return sum(term.reach for term in self.terms) + _largest(self.offset)

    @property
    def bounds(self) -> Interval:
        if math.isinf(self.reach):
            return self.clamp
        ends = [[term.scale * end for end in term.bounds] for term in self.terms]
        low = sum((np.minimum(*each) for each in ends), self.offset).min()
        high = sum((np.maximum(*each) for each in ends), self.offset).max()
        return float(np.clip(low, *self.clamp)), float(np.clip(high, *self.clamp))


def _largest(array: Array) -> float:
    return float(np.abs(array).max(initial=0))


def compact(numbers: ArrayLike) -> Array:
    """As float64, with a size of 1 on each axis that it does not vary along, or rank 0 if that is all."""
    array = np.asarray(numbers)
    for axis in range(array.ndim):
        first = array.take([0], axis)
        if (array.take([-1], axis) == first).all() and (array == first).all():
            array = first
    return array.astype(np.float64).reshape(() if array.size == 1 else array.shape)


def rounded(g: Builder, x: Real, limit: float = LIMIT) -> Real:
    """`x` as one term, whose scale is one positive number and whose integers are at most `limit`."""
    if math.isinf(x.reach):
        raise Unbounded("it depends on an integer input, whose range is not known")
    is_exact = (step := _exact_step(x, limit)) is not None or not x.reach
    step = step or x.reach / limit or 1.0
    parts = [_in_steps(g, term, step) for term in x.terms]
    if x.offset.any() or not parts:
        parts.append(g.constant(np.rint(x.offset / step), INT32))
    value = functools.reduce(operator.add, parts)
    least, most = replace(x, clamp=(-math.inf, math.inf)).bounds
    low, high = (round(end / step) for end in x.bounds)
    value = g.map("maximum", value, low) if x.clamp[0] > least else value
    value = g.map("minimum", value, high) if x.clamp[1] < most else value
    slack = 0 if is_exact else len(parts)
    bounds = low - slack * (x.clamp[0] <= least and low != 0), high + slack * (x.clamp[1] >= most)
    return Real.of(g.broadcast(value, x.shape), step, bounds, max(x.resolution, 0 if is_exact else step))


def settle(g: Builder, x: Real, limit: float = LIMIT) -> Term:
    return rounded(g, x, limit).terms[0]


def _exact_step(x: Real, limit: float) -> float | None:
    """The scale of a lone term, if the offset and the clamp are multiples of it."""
    if len(x.terms) != 1 or x.terms[0].scale.ndim or not (step := abs(x.terms[0].step)):
        return None
    numbers = np.append(x.offset, [end for end in x.clamp if math.isfinite(end)]) / step
    return step if x.reach <= step * limit and (numbers == np.rint(numbers)).all() else None


def _in_steps(g: Builder, term: Term, step: float) -> Value:
    value, ratio = _positive(g, term.value, np.asarray(term.scale / step))
    return value if (ratio == 1).all() else requantize(g, value, ratio, rounding="single")


def _positive(g: Builder, value: Value, ratio: Array) -> tuple[Value, Array]:
    """TOSA's multipliers have no sign."""
    value = g.broadcast(value, g.common_shape(value.shape, ratio.shape))
    if (ratio < 0).any():
        value = -value if (ratio < 0).all() else value * g.constant(np.sign(ratio), INT32)
    return value, np.asarray(np.abs(ratio))


def unclamped(g: Builder, x: Real) -> Real:
    return rounded(g, x) if x.is_clamped else x


def add(g: Builder, a: Real, b: Real) -> Real:
    a, b = unclamped(g, a), unclamped(g, b)
    shape, offset = np.broadcast_shapes(a.shape, b.shape), np.asarray(a.offset + b.offset)
    return _centred(g, Real(shape, a.terms + b.terms, offset, resolution=max(a.resolution, b.resolution)))


def scale(g: Builder, x: Real, factor: ArrayLike) -> Real:
    shape, factor = np.broadcast_shapes(x.shape, np.shape(factor)), compact(factor)
    if not np.isfinite(factor).all():
        raise NoFixedPoint("it scales by a number that is not finite")
    if factor.ndim or not factor:
        x = unclamped(g, x)
    low, high = sorted(end * float(factor) for end in x.clamp) if x.is_clamped else x.clamp
    terms = tuple(replace(term, scale=np.asarray(term.scale * factor)) for term in x.terms)
    offset, resolution = np.asarray(x.offset * factor), x.resolution * _largest(factor)
    return _centred(g, Real(shape, terms, offset, (low, high), resolution))


def _centred(g: Builder, x: Real) -> Real:
    """A huge offset, as of `(1 - mask) * -1e30`, would swallow any other. So it joins the integers."""
    if x.offset.ndim or abs(x.offset) < EXTREME:
        return x
    for term in x.terms:
        if (
            not term.scale.ndim
            and term.step
            and (count := float(x.offset) / term.step).is_integer()
            and abs(count) < 2**16
        ):
            moved = Term(
                term.value + int(count), term.scale, (term.bounds[0] + count, term.bounds[1] + count)
            )
            return replace(
                x, terms=tuple(moved if each is term else each for each in x.terms), offset=np.zeros(())
            )
    return replace(x, resolution=max(x.resolution, abs(float(x.offset)) * 2**-52))


def clamp(x: Real, low: float, high: float) -> Real:
    """A bound as large as a float can be only keeps a mask finite."""
    low, high = (end if abs(end) < _LARGEST / 2 else math.copysign(math.inf, end) for end in (low, high))
    first, last = (min(max(end, low), high) for end in x.clamp)
    return replace(x, clamp=(first, last))


def aligned(g: Builder, reals: Sequence[Real]) -> tuple[list[Value], Real]:
    """The integers of each in one step, and a description that fits any of their elements."""
    settled = [rounded(g, x) for x in reals]
    terms = [x.terms[0] for x in settled]
    steps = {term.step for term in terms if term.reach}
    step = steps.pop() if len(steps) == 1 else max(term.reach for term in terms) / LIMIT or 1.0
    values = [_in_steps(g, term, step) if term.reach else term.value for term in terms]
    ends = [end * term.step / step for term in terms for end in term.bounds]
    resolution = max(step * bool(steps), *(x.resolution for x in settled))
    return values, Real.of(values[0], step, (math.floor(min(ends)), math.ceil(max(ends))), resolution)


def holding(like: Real, value: Value) -> Real:
    """Other integers, with the step and the bounds of a settled real."""
    return Real.of(value, like.terms[0].scale, like.terms[0].bounds, like.resolution)


def to_codes(g: Builder, steps: Real, dtype: DType, zero_point: int, bounds: tuple[int, int]) -> Value:
    """`clamp(round(steps) + zero_point)`. One term, such as a layer's sum and its bias, takes one rescale."""
    low, high = (int(np.clip(np.rint(end) + zero_point, *bounds)) for end in steps.clamp)
    steps = replace(steps, clamp=(-math.inf, math.inf))
    if (bias := _integer_bias(steps)) is None:
        steps, bias = rounded(g, steps), np.zeros(())
    if steps.resolution > 0.5:
        raise NoFixedPoint(
            f"its input has so wide a range that 32 bits resolve it only to {steps.resolution:.2g} steps"
        )
    (term,) = steps.terms
    value, ratio = _positive(
        g, term.value + g.constant(bias, INT32) if bias.any() else term.value, term.scale
    )
    return g.broadcast(requantize(g, value, ratio, dtype, zero_point, (low, high), "single"), steps.shape)


def _integer_bias(steps: Real) -> Array | None:
    if len(steps.terms) != 1 or not steps.reach < LIMIT or not (term := steps.terms[0]).scale.all():
        return None
    bias = np.asarray(np.rint(steps.offset / term.scale))
    is_close = _largest(bias * term.scale - steps.offset) <= _BIAS_ERROR
    return bias if is_close and _largest(bias) + peak(term.bounds) < 2**31 else None


def to_floats(g: Builder, x: Real, dtype: DType) -> Value:
    """One multiplication, which no compiler can fuse with another op and so round differently."""
    term = x.terms[0] if len(x.terms) == 1 and not (x.offset.any() or x.is_clamped) else settle(g, x)
    floats = cast(g, term.value, np.float32) * g.constant(term.scale, np.float32)
    return g.broadcast(cast(g, floats, dtype), x.shape)
