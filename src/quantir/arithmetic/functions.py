"""The elementwise functions, as NumPy computes them. `passes/lowering/elementwise.py` has their code."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from quantir.arithmetic.storage import Array


@dataclass(frozen=True)
class Function:
    """`kinds` has a letter for each kind of operand that the function takes: float, integer or boolean."""

    evaluate: Callable[..., Any]
    kinds: str
    arity: int = 1
    compares: bool = False


def in_double(function: Callable[..., Any]) -> Callable[..., Any]:
    """Evaluate in float64, so that a folded constant does not depend on the SIMD routines of the host."""
    return lambda *operands: function(*(x.astype(np.float64) for x in operands))


def _real(function: Callable[..., Any], arity: int = 1) -> Function:
    return Function(in_double(function), "f", arity)


def _divide(a: Array, b: Array) -> Any:
    """Integers are divided toward zero."""
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


def round_half_away(x: Array) -> Array:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


_erf, _erfc = (np.vectorize(function, otypes=[np.float64]) for function in (math.erf, math.erfc))
REAL_FUNCTIONS = "acos acosh asin asinh atan atanh cos cosh exp expm1 log log10 log1p log2 sin sinh tan tanh"
_COMPARISONS = "equal not_equal less less_equal greater greater_equal"

FUNCTIONS: dict[str, Function] = {
    **{name: _real(getattr(np, name)) for name in REAL_FUNCTIONS.split()},
    **{name: Function(getattr(np, name), "fib", 2, compares=True) for name in _COMPARISONS.split()},
    "abs": Function(np.abs, "fi"),
    "add": Function(np.add, "fi", 2),
    "and": Function(np.bitwise_and, "ib", 2),
    "atan2": _real(np.atan2, 2),
    "ceil": Function(np.ceil, "f"),
    "divide": Function(_divide, "fi", 2),
    "erf": _real(_erf),
    "erfc": _real(_erfc),
    "floor": Function(np.floor, "f"),
    "gelu": _real(lambda x: x * (0.5 * (1 + _erf(x / math.sqrt(2))))),
    "gelu_tanh": _real(lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))),
    "maximum": Function(np.maximum, "fib", 2),
    "minimum": Function(np.minimum, "fib", 2),
    "modulo": Function(np.mod, "fi", 2),
    "multiply": Function(np.multiply, "fib", 2),
    "negative": Function(np.negative, "fi"),
    "not": Function(np.invert, "ib"),
    "or": Function(np.bitwise_or, "ib", 2),
    "power": _real(np.power, 2),
    "remainder": Function(np.fmod, "fi", 2),
    "round": Function(np.rint, "f"),
    "rsqrt": Function(lambda x: np.reciprocal(np.sqrt(x)), "f"),
    "shift_left": Function(np.left_shift, "i", 2),
    "shift_right": Function(np.right_shift, "i", 2),
    "sigmoid": _real(_sigmoid),
    "sqrt": Function(np.sqrt, "f"),
    "subtract": Function(np.subtract, "fi", 2),
    "xor": Function(np.bitwise_xor, "ib", 2),
}


@cache
def kind_of(dtype: np.dtype[Any]) -> str:
    """The letter that `Function.kinds` has for a dtype."""
    return "b" if dtype.kind == "b" else "i" if dtype.kind in "iu" or "int" in dtype.name else "f"


def is_unsigned(dtype: np.dtype[Any]) -> bool:
    """Whether the signless integer that carries `dtype` in IR is widened with zeros."""
    return dtype.kind in "ub" or (dtype.kind == "V" and dtype.name.startswith("uint"))


def with_sign(dtype: np.dtype[Any], unsigned: bool) -> np.dtype[Any]:
    """The dtype that a signless integer of IR, which reads as signed, stands for."""
    return np.dtype(f"u{dtype.itemsize}") if unsigned and dtype.kind == "i" else dtype


def identity_of(function: str, dtype: np.dtype[Any]) -> Any:
    """The number that a reduction by "add", "multiply", "maximum" or "minimum" starts from."""
    if function in ("add", "multiply"):
        return int(function == "multiply")
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if function == "maximum" else np.iinfo(dtype).max
    if dtype.kind == "b":
        return function == "minimum"
    return -np.inf if function == "maximum" else np.inf
