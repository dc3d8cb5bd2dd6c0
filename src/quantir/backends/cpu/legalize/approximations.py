"""Branch-free float32 functions, which vectorize where the C library's do not.

The coefficients are minimax fits of relative error, lowest power first. Each result is within a few units in
the last place, and NaN stays NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from quantir.loops.expr import F32, I32, SOFTMAX_EXP, Expr, apply, multiply_add, select

_LN2_HIGH = 0.693359375
"""With few enough bits that its multiples by an exponent are exact."""
_LN2_LOW = math.log(2) - _LN2_HIGH

_LEAST_NORMAL = 2.0**-126


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = multiply_add(result, x, coefficient)
    return result


def clamp(x: Expr, limit: float) -> Expr:
    return apply("arith.minimumf", apply("arith.maximumf", x, x.like(-limit)), x.like(limit))


def exp(x: Expr) -> Expr:
    """`exp(r) * 2**n`, for `x = r + n * ln 2`. A result that would be subnormal is zero."""
    magic = 1.5 * 2**23  # Adding it rounds to an integer, and leaves that integer in the low bits.
    shifted = multiply_add(x, math.log2(math.e), magic)
    n = shifted - magic
    r = multiply_add(n, -_LN2_LOW, multiply_add(n, -_LN2_HIGH, x))
    square = r * r  # In powers of it, fewer steps wait for one another.
    high = multiply_add(square, 0.0013814613, polynomial(r, (0.04166839, 0.00836871)))
    low = multiply_add(square, high, polynomial(r, (0.49999994, 0.16666521)))
    mantissa = multiply_add(square, low, r) + 1
    scaled = (mantissa.cast("bitcast", I32) + (shifted.cast("bitcast", I32) << 23)).cast("bitcast", F32)
    return select(
        x.compare("olt", -87.33654), x.like(0), select(x.compare("ole", 88.72283), scaled, x + math.inf)
    )


def softmax_exp(x: Expr) -> Expr:
    """`exp` for `x <= 0`, in half the steps. Its error is a unit or two of 1."""
    magic = 1.5 * 2**23 + 127  # The low bits are then the exponent of 2**n, or of zero from -88 down.
    x = apply("arith.maximumf", x, x.like(-88))
    shifted = multiply_add(x, math.log2(math.e), magic)
    fraction = multiply_add(x, math.log2(math.e), x.like(magic) - shifted)
    mantissa = polynomial(fraction, (1.0, 0.693147, 0.24022242, 0.055507336, 0.009671513, 0.0013264727))
    return mantissa * (shifted.cast("bitcast", I32) << 23).cast("bitcast", F32)


def log(x: Expr) -> Expr:
    """`2 * atanh((m - 1) / (m + 1)) + n * ln 2`, for `x = m * 2**n` with m**2 between 1/2 and 2."""
    subnormal = x.compare("olt", _LEAST_NORMAL)
    bits = select(subnormal, x * 2.0**23, x).cast("bitcast", I32)
    exponent = bits - 0x3F3504F3 >> 23  # The bits of sqrt(1/2).
    m = (bits - (exponent << 23)).cast("bitcast", F32)
    n = exponent.cast("sitofp", F32) - select(subnormal, x.like(23), x.like(0))
    s = (m - 1) / (m + 1)
    near_one = s * polynomial(s * s, (2.0, 0.66666776, 0.39977527, 0.29872158))
    finite = multiply_add(n, _LN2_HIGH, multiply_add(n, _LN2_LOW, near_one))
    special = select(x.compare("oeq", 0), x.like(-math.inf), select(x.compare("olt", 0), x.like(math.nan), x))
    return select(x.compare("ogt", 0) & x.compare("olt", math.inf), finite, special)


def _odd_sigmoid(
    limit: float, numerator: Sequence[float], denominator: Sequence[float]
) -> Callable[[Expr], Expr]:
    """`x * P(x**2) / Q(x**2)`, for a function that rounds to 1 from `limit` on."""

    def function(x: Expr) -> Expr:
        square = x * x
        inside = clamp(x * polynomial(square, numerator) / polynomial(square, denominator), 1)
        return select(square.compare("oge", limit**2), clamp(x, 1), inside)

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

_ATAN = (
    *(1.0, -0.33333153, 0.19993773, -0.14211053, 0.106659934),
    *(-0.075521894, 0.043211564, -0.016367745, 0.002920646),
)
_ASIN = (1.0, 0.16666752, 0.074952975, 0.045470376, 0.024179526, 0.042166285)


def magnitude(x: Expr) -> Expr:
    return apply("math.absf", x)


def with_sign_of(x: Expr, value: Expr) -> Expr:
    return apply("math.copysign", value, x)


def _odd(x: Expr, square: Expr, coefficients: Sequence[float]) -> Expr:
    """`x * P(square)`, where P starts with 1. That term is added last, and so has no error."""
    return multiply_add(x * square, polynomial(square, coefficients[1:]), x)


def atan2(y: Expr, x: Expr) -> Expr:
    """The angle in the first octant, mirrored into the right one."""
    rise, run = magnitude(y), magnitude(x)
    is_steep = rise.compare("ogt", run)
    slope = select(is_steep, run, rise) / select(is_steep, rise, run)
    slope = select(rise.compare("oeq", run), select(run.compare("oeq", 0), run, x.like(1)), slope)
    angle = _odd(slope, slope * slope, _ATAN)
    angle = select(is_steep, x.like(math.pi / 2) - angle, angle)
    return with_sign_of(y, select(x.cast("bitcast", I32).compare("slt", 0), x.like(math.pi) - angle, angle))


def _half_arc(x: Expr) -> tuple[Expr, Expr]:
    """Whether `|x| <= 1/2`; and then `asin(|x|)`, or else `acos(|x|) / 2 = asin(sqrt((1 - |x|) / 2))`."""
    is_small = magnitude(x).compare("ole", 0.5)
    square = select(is_small, x * x, multiply_add(magnitude(x), -0.5, 0.5))
    return is_small, _odd(select(is_small, magnitude(x), apply("math.sqrt", square)), square, _ASIN)


def asin(x: Expr) -> Expr:
    is_small, arc = _half_arc(x)
    return with_sign_of(x, select(is_small, arc, multiply_add(arc, -2, math.pi / 2)))


def acos(x: Expr) -> Expr:
    is_small, arc = _half_arc(x)
    outer = select(x.compare("olt", 0), multiply_add(arc, -2, math.pi), arc + arc)
    return select(is_small, x.like(math.pi / 2) - with_sign_of(x, arc), outer)


FLOAT32: dict[str, Callable[..., Expr]] = {
    "math.acos": acos,
    "math.asin": asin,
    "math.atan": lambda x: atan2(x, x.like(1)),
    "math.atan2": atan2,
    "math.exp": exp,
    "math.log": log,
    "math.tanh": tanh,
    "math.erf": erf,
    SOFTMAX_EXP: softmax_exp,
}
