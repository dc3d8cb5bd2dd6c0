"""Vectorized float32 functions that are computed in float64, to some 27 bits, and rounded once.

The wide type absorbs the cancellation and the overflow for which a float32 formula needs several cases. Each
result is within one unit in the last place, and is exact where the true one is a float32.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from quantir.backends.cpu.legalize.approximations import (
    clamp,
    magnitude,
    polynomial,
    with_sign_of,
)
from quantir.loops.expr import F32, F64, I32, I64, Expr, apply, guard, multiply_add, select

Function = Callable[[Expr], Expr]

_MAGIC = 1.5 * 2**52
"""Adding it rounds to an integer, and leaves that integer in the low bits."""

_PI_HIGH = math.floor(math.pi * 2**26) / 2**26
"""With few enough bits that its multiples up to `_LARGEST_ANGLE` are exact."""
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)  # The last term is what the double lacks.
_LARGEST_ANGLE = 2.0**24

_EXPM1 = [1 / math.factorial(power) for power in range(1, 9)]
_TWICE_ATANH = [2 / power for power in range(1, 13, 2)]

# Minimax fits of relative error.
_SIN = (1.0, -0.166666595474, 0.00833306616137, -0.000198095963142, 2.60576530327e-06)
_TAN = (
    *(1.0, 0.333333497701, 0.133326628083, 0.0540599775585),
    *(0.021281866012, 0.0108366614863, 8.84413930841e-05, 0.00437682418074),
)
_ERFC = (
    *(0.282088520982, 0.28225239679, 0.245179162622, 0.185594944486, 0.0548779437998, 0.0354058202152),
    *(-0.0219599908464, -0.28959241003, 0.381420053544, -0.191033583527, 0.0357671454589),
)


def _bits(x: Expr) -> Expr:
    return x.cast("bitcast", I64)


def _reduced(x: Expr, period: float, offset: float = 0) -> tuple[Expr, Expr]:
    """For `x = r + (n - offset) * period * pi` with the least `|r|`: that `r`, and the bits of `n`."""
    scale = 1 / (period * math.pi)
    shifted = multiply_add(x, scale, offset) + _MAGIC if offset else multiply_add(x, scale, _MAGIC)
    n = shifted - _MAGIC - offset
    return multiply_add(n, -period * _PI_LOW, multiply_add(n, -period * _PI_HIGH, x)), _bits(shifted)


def _sine(x: Expr, half_turns: float = 0) -> Expr:
    """`sin(x + half_turns * pi)`."""
    r, n = _reduced(x, 1, half_turns)
    return apply("arith.xori", _bits(r * polynomial(r * r, _SIN)), n << 63).cast("bitcast", F64)


def _tan(x: Expr) -> Expr:
    r, n = _reduced(x, 0.5)
    tangent = r * polynomial(r * r, _TAN)
    return select((n << 63).compare("slt", 0), x.like(-1) / tangent, tangent)


def _exp_parts(x: Expr) -> tuple[Expr, Expr]:
    """`2**n` and `expm1(r)`, for `x = r + n * ln 2`. Float32 overflows or vanishes well before the clamp."""
    x = clamp(x, 200)
    shifted = multiply_add(x, math.log2(math.e), _MAGIC + 1023)
    r = multiply_add(shifted - (_MAGIC + 1023), -math.log(2), x)
    return (_bits(shifted) << 52).cast("bitcast", F64), r * polynomial(r, _EXPM1)


def _exp(x: Expr) -> Expr:
    scale, rest = _exp_parts(x)
    return multiply_add(scale, rest, scale)


def _expm1(x: Expr) -> Expr:
    scale, rest = _exp_parts(x)
    return multiply_add(scale, rest, scale - 1)


def _log(x: Expr) -> Expr:
    """`2 * atanh((x - 2**n) / (x + 2**n)) + n * ln 2`, for the nearest `2**n`. `x` is not subnormal."""
    exponent = _bits(x * math.sqrt(2)) & 0x7FF << 52
    scale = exponent.cast("bitcast", F64)
    n = (apply("arith.shrui", exponent, exponent.like(52)) | _bits(x.like(_MAGIC))).cast("bitcast", F64)
    s = (x - scale) / (x + scale)
    finite = multiply_add(n - (_MAGIC + 1023), math.log(2), s * polynomial(s * s, _TWICE_ATANH))
    special = select(x.compare("oeq", 0), x.like(-math.inf), select(x.compare("olt", 0), x.like(math.nan), x))
    return select(x.compare("ogt", 0) & x.compare("olt", math.inf), finite, special)


def _sinh(x: Expr) -> Expr:
    grown = _expm1(x)
    return (grown + grown / (grown + 1)) * 0.5


def _cosh(x: Expr) -> Expr:
    return multiply_add(_exp(x), 0.5, x.like(0.5) / _exp(x))


def _asinh(x: Expr) -> Expr:
    return _log(x + apply("math.sqrt", multiply_add(x, x, 1)))


def _acosh(x: Expr) -> Expr:
    return _log(x + apply("math.sqrt", x - 1) * apply("math.sqrt", x + 1))


def _erfc(x: Expr) -> Expr:
    """For `x >= 0` it is `exp(-x**2) * t * P(t)`, where `t = 2 / (2 + x)`."""
    t = x.like(2) / (magnitude(x) + 2)
    tail = _exp(x * x * -1) * t * polynomial(t, _ERFC)
    return select(x.compare("olt", 0), x.like(2) - tail, tail)


def _rounded(function: Function) -> Function:
    return lambda x: function(x.to(F64)).to(F32)


def _odd(function: Function) -> Function:
    """From the function on positive numbers."""
    return lambda x: with_sign_of(x, function(magnitude(x)))


def _tangent_to_x(function: Function) -> Function:
    """For a function that rounds to `x` near zero, where its formula would lose digits or the sign."""
    return lambda x: select(magnitude(x).compare("olt", 2.0**-25), x, _rounded(function)(x))


def _periodic(name: str, function: Function) -> Function:
    """A vector that holds a huge angle calls the C library, which has all the digits of pi that it needs."""
    return lambda x: guard(magnitude(x).compare("ogt", _LARGEST_ANGLE), apply(name, x), _rounded(function)(x))


def power(base: Expr, exponent: Expr) -> Expr:
    """With all the special cases of C's `powf`."""

    def is_whole(x: Expr) -> Expr:
        return apply("math.trunc", x).compare("oeq", x)

    size, one = magnitude(base), base.like(1)
    result = _exp(exponent.to(F64) * _log(size.to(F64))).to(F32)
    is_one = exponent.compare("oeq", 0) | base.compare("oeq", 1)
    result = select(is_one | size.compare("oeq", 1) & is_whole(exponent), one, result)
    signed = select(is_whole(exponent * 0.5), result, result * -1)
    fractional = select(size.compare("ogt", 0) & size.compare("olt", math.inf), base.like(math.nan), result)
    negative = select(is_whole(exponent), signed, fractional)
    return select(base.cast("bitcast", I32).compare("slt", 0), negative, result)


FLOAT32: dict[str, Callable[..., Expr]] = {
    "math.acosh": _rounded(_acosh),
    "math.asinh": _odd(_tangent_to_x(_asinh)),
    "math.atanh": _tangent_to_x(lambda x: _log((x + 1) / (x.like(1) - x)) * 0.5),
    "math.cos": _periodic("math.cos", lambda x: _sine(x, 0.5)),
    "math.cosh": _rounded(_cosh),
    "math.erfc": _rounded(_erfc),
    "math.exp2": _rounded(lambda x: _exp(x * math.log(2))),
    "math.expm1": _tangent_to_x(_expm1),
    "math.log10": _rounded(lambda x: _log(x) * math.log10(math.e)),
    "math.log1p": _tangent_to_x(lambda x: _log(x + 1)),
    "math.log2": _rounded(lambda x: _log(x) * math.log2(math.e)),
    "math.sin": _periodic("math.sin", _sine),
    "math.sinh": _odd(_rounded(_sinh)),
    "math.tan": _periodic("math.tan", _tan),
}
