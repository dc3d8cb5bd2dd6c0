"""Any function of one tensor as a lookup table, however many ops spell it.

The ops are evaluated on samples of that tensor, their root. If the root is dequantized from 8 bits, the
samples are all of its values, and the table is exact. Otherwise the function is taken apart into a straight
line on each side of zero, and a rest that is level far from zero, as it is for GELU, SiLU, tanh and their
kin. The rest is interpolated from 513 points.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from torch_mlir import ir

from quantir.arithmetic import Array
from quantir.graph import Builder, DType, Op, Value
from quantir.graph.casts import cast
from quantir.graph.fixed_point import TABLE_POINTS, look_up
from quantir.graph.op import fold
from quantir.passes.analysis.bounds import peak
from quantir.passes.fixed_point.reals import NoFixedPoint, Real, add, clamp, rounded, scale, to_codes

BYTES = np.arange(-128, 128).astype(np.int8)
"""The bits of a code, in the order of a table's entries."""

_SPANS = 16
"""How many ranges are tried for the interpolated part. Each is half of the one before."""

_TOLERANCE = 2.0**-11
"""Of interpolation, as a share of the table's largest entry. Before a quantize, up to half a step."""


@dataclass(frozen=True, eq=False)
class Curve:
    """A function of `root`, by its `samples` at `points`. With `codes`, those are the values of `BYTES`."""

    root: ir.Value
    real: Real
    points: Array
    samples: Array
    codes: Value | None = None

    @staticmethod
    def of_real(root: ir.Value, real: Real) -> Curve:
        """Each row of points has the knots of one range, and the middles between them."""
        top = math.ceil(math.log2(peak(real.bounds) or 1))
        points = np.outer(2.0 ** (top - np.arange(_SPANS)), np.linspace(-1, 1, 2 * TABLE_POINTS - 1))
        return Curve(root, real, points, points.clip(*_domain(real)))


def _domain(real: Real) -> tuple[float, float]:
    """Samples go beyond the bounds, so that no kink falls between two knots, but not to another sign."""
    low, high = real.bounds
    return low if low >= 0 else -math.inf, high if high <= 0 else math.inf


def through(op: Op, operands: Sequence[Curve | Array], dtype: DType) -> Curve | None:
    """The curve of an elementwise op, whose other operands are single numbers, if they have one root."""
    curves = [x for x in operands if isinstance(x, Curve)]
    if len({curve.root for curve in curves}) != 1:
        return None

    def precise(dtype: DType) -> DType:
        """Rounding would hide where the function becomes straight."""
        return dtype if curves[0].codes or dtype.kind == "b" else np.dtype(np.float64)

    arrays = [x.samples if isinstance(x, Curve) else x.astype(precise(x.dtype)) for x in operands]
    return replace(curves[0], samples=fold(op, arrays, precise(dtype)))


def tabulate(g: Builder, curve: Curve, limit: float, *, level: bool = False) -> Real:
    """The function, where it is within `limit`. With `level`, only if its rest levels off."""
    with suppress(NoFixedPoint):
        if not curve.codes:  # Cutting a function off may make it level, as for `exp`, or may bend its line.
            return _tabulated(g, curve, curve.samples, limit, level)
    return _tabulated(g, curve, curve.samples.astype(np.float64).clip(-2 * limit, 2 * limit), limit, level)


def _tabulated(g: Builder, curve: Curve, samples: Array, limit: float, level: bool) -> Real:
    if not np.isfinite(samples).all():
        raise NoFixedPoint("it is not finite over the range that its input may have")
    if curve.codes:
        return _looked_up(g, cast(g, curve.codes, np.int16) * 128, np.pad(samples, (128, 129), "edge"), 0.0)

    x = curve.points.clip(*_domain(curve.real))
    slopes = [_slope(x[0], samples[0], x[0, end]) for end in (0, -1)]
    rest = samples - slopes[0] * np.minimum(x, 0) - slopes[1] * np.maximum(x, 0)
    matters, size = np.abs(samples) <= limit, float(np.abs(rest).max())
    errors = [
        np.abs(np.interp(x, knots[::2], values[::2]) - rest).max(where=matters, initial=0)
        + np.abs(np.diff(values)).max() / 128
        for knots, values in zip(curve.points, rest, strict=True)
    ]
    best = int(np.argmin(errors))
    is_straight = size <= 2**-30 * np.abs(samples).max()
    errors[best] += size / 2**16
    if not is_straight and (
        errors[best] > _TOLERANCE * (size if math.isinf(limit) else 4 * limit) or (level and not best)
    ):
        raise NoFixedPoint(
            f"its input may be anywhere from {x.min():.3g} to {x.max():.3g}, which is too wide for a table"
        )
    root = rounded(g, curve.real) if any(slopes) else curve.real
    result = Real(root.shape)
    if not is_straight:
        steps = replace(scale(g, root, 2**15 / curve.points[best, -1]), resolution=0.0)
        places = to_codes(g, steps, np.dtype(np.int16), 0, (-(2**15), 2**15 - 1))
        result = _looked_up(g, places, rest[best, ::2], max(float(errors[best]), root.resolution))
    for slope, side in zip(slopes, ((-math.inf, 0), (0, math.inf)), strict=True):
        result = add(g, result, scale(g, clamp(root, *side), slope)) if slope else result
    return result


def _slope(x: Array, y: Array, end: float) -> float:
    """Over the outer half of one side of zero, unless it makes no difference."""
    rise = float(np.interp(end, x, y) - np.interp(end / 2, x, y))
    return 2 * rise / end if end and abs(rise) > 2**-30 * np.abs(y).max() else 0.0


def _looked_up(g: Builder, places: Value, values: Array, error: float) -> Real:
    """TOSA needs the difference of two neighbouring entries to fit 16 bits too."""
    step = max(np.abs(values).max(), np.abs(np.diff(values)).max() * 1.001) / 32767 or 1.0
    entries = np.rint(values / step).astype(np.int16)
    bounds = 128 * int(entries.min()), 128 * int(entries.max())
    return Real.of(look_up(g, places, entries), step / 128, bounds, max(step, error))
