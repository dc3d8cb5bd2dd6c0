"""Branch-free float32 `exp`, `log`, `tanh` and `erf`, which vectorize where the C library's do not.

The coefficients are minimax fits of relative error, lowest power first. Each result is within a few units in
the last place, and NaN stays NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from quantir.loops.expr import F32, I32, Expr, apply, select

_LN2_HIGH = 0.693359375
"""With few enough bits that its multiples by an exponent are exact."""
_LN2_LOW = math.log(2) - _LN2_HIGH

_LEAST_NORMAL = 2.0**-126


def _multiply_add(a: Expr, b: Expr | float, c: Expr | float) -> Expr:
    return apply("llvm.intr.fmuladd", a, a.like(b), a.like(c))


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = _multiply_add(result, x, coefficient)
    return result


def _clamp(x: Expr, limit: float) -> Expr:
    return apply("arith.minimumf", apply("arith.maximumf", x, x.like(-limit)), x.like(limit))


def exp(x: Expr) -> Expr:
    """`exp(r) * 2**n`, for `x = r + n * ln 2`. A result that would be subnormal is zero."""
    magic = 1.5 * 2**23  # Adding it rounds to an integer, and leaves that integer in the low bits.
    shifted = _multiply_add(x, math.log2(math.e), magic)
    n = shifted - magic
    r = _multiply_add(n, -_LN2_LOW, _multiply_add(n, -_LN2_HIGH, x))
    mantissa = _polynomial(r, (1.0, 1.0, 0.49999994, 0.16666521, 0.04166839, 0.00836871, 0.0013814613))
    scaled = (mantissa.cast("bitcast", I32) + (shifted.cast("bitcast", I32) << 23)).cast("bitcast", F32)
    return select(
        x.compare("olt", -87.33654), x.like(0), select(x.compare("ole", 88.72283), scaled, x + math.inf)
    )


def log(x: Expr) -> Expr:
    """`2 * atanh((m - 1) / (m + 1)) + n * ln 2`, for `x = m * 2**n` with m**2 between 1/2 and 2."""
    subnormal = x.compare("olt", _LEAST_NORMAL)
    bits = select(subnormal, x * 2.0**23, x).cast("bitcast", I32)
    exponent = bits - 0x3F3504F3 >> 23  # The bits of sqrt(1/2).
    m = (bits - (exponent << 23)).cast("bitcast", F32)
    n = exponent.cast("sitofp", F32) - select(subnormal, x.like(23), x.like(0))
    s = (m - 1) / (m + 1)
    near_one = s * _polynomial(s * s, (2.0, 0.66666776, 0.39977527, 0.29872158))
    finite = _multiply_add(n, _LN2_HIGH, _multiply_add(n, _LN2_LOW, near_one))
    special = select(x.compare("oeq", 0), x.like(-math.inf), select(x.compare("olt", 0), x.like(math.nan), x))
    return select(x.compare("ogt", 0) & x.compare("olt", math.inf), finite, special)


def _odd_sigmoid(
    limit: float, numerator: Sequence[float], denominator: Sequence[float]
) -> Callable[[Expr], Expr]:
    """`x * P(x**2) / Q(x**2)`, for a function that rounds to 1 from `limit` on."""

    def function(x: Expr) -> Expr:
        square = x * x
        inside = _clamp(x * _polynomial(square, numerator) / _polynomial(square, denominator), 1)
        return select(square.compare("oge", limit**2), _clamp(x, 1), inside)

    return function


tanh = _odd_sigmoid(
    9.02,
    (1.0, 0.1337972, 0.0034940366, 2.0583513e-05, 1.3319111e-08),
    (1.0, 0.46713036, 0.025871081, 0.0003283096, 7.7620365e-07),
)
erf = _odd_sigmoid(
    3.92,
    (1.1283791, 0.19040693, 0.052748792, 0.0037656385, 0.00028488343, 2.0500868e-06),
    (1.0, 0.5020765, 0.11410931, 0.0149692595, 0.0011625411, 3.8091744e-05),
)

FLOAT32: dict[str, Callable[..., Expr]] = {
    "math.exp": exp,
    "math.log": log,
    "math.tanh": tanh,
    "math.erf": erf,
}
