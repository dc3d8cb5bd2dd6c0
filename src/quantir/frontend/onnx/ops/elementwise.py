"""Operators that work element by element."""

from __future__ import annotations

import functools
import operator

import numpy as np

from quantir.arithmetic.functions import FUNCTIONS
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.graph import SMALL, Value
from quantir.graph.casts import cast, widened
from quantir.graph.numerics import integer_power, is_nan
from quantir.shape_library.symbolic import at_most

_SAME_NAME = (
    "Abs Acos Acosh Add And Asin Asinh Atan Atanh Ceil Cos Cosh Equal Exp Expm1 Floor Greater Less Log Log1p "
    "Not Or Round Sigmoid Sin Sinh Sqrt Tan Tanh Xor"
)
_FUNCTIONS = {
    **{name: name.lower() for name in _SAME_NAME.split()},
    **{f"Bitwise{name}": name.lower() for name in ("And", "Not", "Or", "Xor")},
    "GreaterOrEqual": "greater_equal",
    "LessOrEqual": "less_equal",
    "Mul": "multiply",
    "Neg": "negative",
    "Sub": "subtract",
}
"""The operators that are one of the graph's elementwise functions."""


def _function(g: OnnxBuilder, call: Call) -> Value:
    function = _FUNCTIONS[call.op]
    return g.map(function, *(call[i] for i in range(FUNCTIONS[function].arity)))


def _divided(g: OnnxBuilder, function: str, a: Value, b: Value) -> Value:
    result = g.map(function, a, b)
    if b.dtype.kind in "iu" and b.read is not None and at_most(b.count, SMALL) and not b.read().all():
        g.require_zero(result.count, "an integer is divided by zero")
    return result


def _variadic(g: OnnxBuilder, call: Call) -> Value:
    combine = functools.partial(g.map, {"Max": "maximum", "Min": "minimum"}.get(call.op, "add"))
    total = functools.reduce(combine, [call[i] for i in range(len(call.inputs))])
    return total / len(call.inputs) if call.op == "Mean" else total


def _power(g: OnnxBuilder, call: Call) -> Value:
    x, exponent = call[0], call[1]
    known = exponent.scalar() if exponent.rank <= x.rank else None
    if known in (1, 2, 3):
        return functools.reduce(operator.mul, [x] * int(known))
    if known == 0.5 and x.is_float:
        return g.map("sqrt", x)
    if x.is_float:
        base = x if exponent.dtype == x.dtype else widened(g, x)
        result = g.map("power", base, cast(g, exponent, base.dtype))
        if not exponent.is_float:  # As a float, a large exponent is even.
            odd = (exponent & 1).equals(1)
            flipped = odd & (base < 0) & (result > 0)
            result = g.where(flipped, -result, result)
        return cast(g, result, x.dtype)
    if not exponent.is_float:
        # Only -1, 0 and 1 have a power past the 63rd that fits, and for them the exponent's parity decides.
        return integer_power(g, x, g.map("minimum", exponent, (exponent & 1) + 62), bits=6)
    return cast(g, g.map("power", cast(g, x, np.float64), cast(g, exponent, np.float64)), x.dtype)


def _modulo(g: OnnxBuilder, call: Call) -> Value:
    return _divided(g, "remainder" if call.choice("fmod", 0, 1) else "modulo", call[0], call[1])


def _shift(g: OnnxBuilder, call: Call) -> Value:
    return g.map("shift_" + call.choice("direction", "LEFT", "RIGHT").lower(), call[0], call[1])


def _erf(g: OnnxBuilder, call: Call) -> Value:
    """Old opsets define it for integers too."""
    x = call[0]
    return cast(g, g.map("erf", x if x.is_float else cast(g, x, np.float64)), x.dtype)


def _clip(g: OnnxBuilder, call: Call) -> Value:
    """Before opset 11 the bounds are attributes, which default to the largest float32 numbers."""
    x, largest = call[0], float(np.finfo(np.float32).max)
    for kind, index, name, default in (("maximum", 1, "min", -largest), ("minimum", 2, "max", largest)):
        if (bound := call.get(name, default if call.opset < 11 else call.optional(index))) is not None:
            x = g.map(kind, x, bound)
    return x


def _single(default: float) -> float:
    """An attribute is a float32, whatever the tensor is."""
    return float(np.float32(default))


def _leaky(g: OnnxBuilder, x: Value, slope: Value | float) -> Value:
    return g.where(x < 0, x * slope, x)


def _hard_sigmoid(g: OnnxBuilder, x: Value, alpha: float, beta: float) -> Value:
    return g.clip(x * alpha + beta, 0, 1)


def _shrink(g: OnnxBuilder, call: Call) -> Value:
    """On integers, the standard's function body would truncate the attributes and not the result."""
    x = call[0] if call[0].is_float else cast(g, call[0], np.float64)
    bias, threshold = call.get("bias", 0), call.get("lambd", 0.5)
    above = g.where(threshold < x, x - bias, 0)
    return cast(g, g.where(x < -threshold, x + bias, above), call[0].dtype)


def _gelu(g: OnnxBuilder, call: Call) -> Value:
    return g.map("gelu" if call.choice("approximate", "none", "tanh") == "none" else "gelu_tanh", call[0])


def _softplus(g: OnnxBuilder, call: Call) -> Value:
    """max(x, 0) + log(1 + exp(-|x|)), which cannot overflow."""
    return g.map("maximum", call[0], 0) + g.map("log1p", g.map("exp", -abs(call[0])))


def _is_infinite(g: OnnxBuilder, call: Call) -> Value:
    x = widened(g, call[0])
    high = x.equals(np.inf if call.get("detect_positive", 1) else np.nan)
    return high | x.equals(-np.inf if call.get("detect_negative", 1) else np.nan)


OPERATORS: dict[str, Operator] = {
    **dict.fromkeys(_FUNCTIONS, _function),
    **dict.fromkeys(("Max", "Mean", "Min", "Sum"), _variadic),
    "BitShift": _shift,
    "Clip": _clip,
    "Div": lambda g, call: _divided(g, "divide", call[0], call[1]),
    "Erf": _erf,
    "Gelu": _gelu,
    "HardSigmoid": lambda g, call: _hard_sigmoid(
        g, call[0], call.get("alpha", _single(0.2)), call.get("beta", 0.5)
    ),
    "HardSwish": lambda g, call: call[0] * _hard_sigmoid(g, call[0], 1 / 6, 0.5),
    "IsInf": _is_infinite,
    "IsNaN": lambda g, call: is_nan(g, call[0]),
    "LeakyRelu": lambda g, call: _leaky(g, call[0], call.get("alpha", _single(0.01))),
    "Mod": _modulo,
    "Pow": _power,
    "PRelu": lambda g, call: _leaky(g, call[0], call[1]),
    "Reciprocal": lambda g, call: 1 / call[0],
    "Relu": lambda g, call: g.map("maximum", call[0], 0),
    "Shrink": _shrink,
    "Sign": lambda g, call: g.where(call[0] > 0, 1, g.where(call[0] < 0, -1, call[0])),
    "Softplus": _softplus,
    "Where": lambda g, call: g.where(call[0], call[1], call[2]),
}
