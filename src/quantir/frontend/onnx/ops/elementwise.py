"""Operators that work element by element."""

from __future__ import annotations

import functools

import numpy as np
from numpy.typing import DTypeLike

from quantir.arithmetic import Scheme, numpy_dtype
from quantir.errors import ShapeError, UnsupportedError
from quantir.frontend.onnx.ops.movement import align, expand
from quantir.frontend.onnx.tensors import DType, dtype_of
from quantir.frontend.onnx.trace import SMALL, Call, Operator, Trace, Value
from quantir.shape_library.symbolic import at_most, product

_UNARY = (
    "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Cos Cosh Exp Expm1 Floor Log Log1p Neg Not "
    "Reciprocal Relu Round Sigmoid Sin Sinh Sqrt Tan Tanh"
)
_BINARY = "Add And BitwiseAnd BitwiseOr BitwiseXor Div Mul Or Sub Xor"
_COMPARISONS = "Equal Less LessOrEqual"


def _holds_integer_zero(x: Value) -> bool:
    return x.dtype.kind in "iu" and x.read is not None and at_most(x.count, SMALL) and not x.read().all()


def _apply(g: Trace, kind: str, *operands: Value, dtype: DTypeLike | None = None) -> Value:
    data = operands[1:] if kind == "Where" else operands
    if len({value.dtype for value in data}) > 1:
        raise ShapeError(
            f"its operands are {' and '.join(v.dtype.name for v in data)}, but must have one dtype"
        )
    shape, aligned = align(g, operands)
    if kind in ("Div", "Mod", "Remainder") and _holds_integer_zero(operands[1]):  # Folding would hide it.
        g.require_zero(product(shape), "an integer is divided by zero")
    return g.step(kind, aligned, data[0].dtype if dtype is None else dtype, shape)


def _is_small_float(dtype: DType) -> bool:
    return dtype.itemsize == 1 and "float" in dtype.name


def cast(g: Trace, x: Value, dtype: DTypeLike, saturate: bool = True) -> Value:
    """In IR the small floats are codes, so casting one is quantizing or dequantizing with a scale of 1."""
    dtype = numpy_dtype(dtype)
    if x.dtype == dtype:
        return x
    if not (_is_small_float(x.dtype) or _is_small_float(dtype)):
        return g.step("Cast", [x], dtype, x.shape)
    one, block = g.constant(1, np.float32), (0,) * x.rank
    if _is_small_float(x.dtype):
        operands = [x, one, g.constant(0, x.dtype)]
        real = g.step("Dequantize", operands, np.float32, x.shape, scheme=Scheme(x.dtype.name), block=block)
        return cast(g, real, dtype, saturate)
    operands = [cast(g, x, np.float32), one, g.constant(0, dtype)]
    return g.step(
        "Quantize", operands, dtype, x.shape, scheme=Scheme(dtype.name, saturate=saturate), block=block
    )


def _cast(g: Trace, call: Call) -> Value:
    call.ignore("round_mode")  # It applies only to float8e8m0, which is refused as a storage type.
    dtype = dtype_of(call.need("to")) if call.op == "Cast" else call[1].dtype
    return cast(g, call[0], dtype, bool(call.get("saturate", 1)))


def _variadic(g: Trace, call: Call) -> Value:
    kind = call.op if call.op in ("Max", "Min") else "Add"
    total = functools.reduce(lambda a, b: _apply(g, kind, a, b), [call[i] for i in range(len(call.inputs))])
    return g.op("Div", total, len(call.inputs)) if call.op == "Mean" else total


def _integer_power(g: Trace, x: Value, exponent: Value) -> Value:
    """By squaring, since float64 holds only 53 bits. A negative power is truncated, so mostly 0.

    Only -1, 0 and 1 have a power past the 63rd that fits, and for them the exponent's parity decides.
    """
    odd = g.op("BitwiseAnd", exponent, 1)
    bits = g.op("Min", g.op("Max", exponent, odd), g.op("Add", odd, 62))
    result, square = g.constant(1, x.dtype), x
    for bit in range(6):
        clear = g.op("Equal", g.op("BitwiseAnd", bits, 1 << bit), 0)
        result, square = g.op("Mul", result, g.op("Where", clear, 1, square)), g.op("Mul", square, square)
    unit = g.op("Equal", g.op("Abs", x), 1)
    return g.op("Where", g.op("Or", unit, g.op("LessOrEqual", 0, exponent)), result, 0)


def _power(g: Trace, call: Call) -> Value:
    x, exponent = call[0], call[1]
    known = exponent.scalar() if exponent.rank <= x.rank else None
    if known in (1, 2, 3):
        return functools.reduce(lambda a, b: g.op("Mul", a, b), [x] * int(known))
    if known == 0.5 and x.is_float:
        return g.op("Sqrt", x)
    if x.is_float:
        base = x if exponent.dtype == x.dtype else widened(g, x)
        result = _apply(g, "Pow", base, cast(g, exponent, base.dtype))
        if not exponent.is_float:  # As a float, a large exponent is even.
            odd = g.op("Equal", g.op("BitwiseAnd", exponent, 1), 1)
            flipped = g.op("And", g.op("And", odd, g.op("Less", base, 0)), g.op("Less", 0, result))
            result = g.op("Where", flipped, g.op("Neg", result), result)
        return cast(g, result, x.dtype)
    if not exponent.is_float:
        return _integer_power(g, x, exponent)
    return cast(g, _apply(g, "Pow", cast(g, x, np.float64), cast(g, exponent, np.float64)), x.dtype)


def _modulo(g: Trace, call: Call) -> Value:
    a, b = call[0], call[1]
    kind = "Remainder" if call.choice("fmod", 0, 1) else "Mod"
    return cast(g, _apply(g, kind, widened(g, a), widened(g, b)), a.dtype)


def _shift(g: Trace, call: Call) -> Value:
    return _apply(g, "Shift" + call.choice("direction", "LEFT", "RIGHT").capitalize(), call[0], call[1])


def _erf(g: Trace, call: Call) -> Value:
    """Old opsets define it for integers too."""
    x = call[0]
    return cast(g, _apply(g, "Erf", x if x.is_float else cast(g, x, np.float64)), x.dtype)


def _clip(g: Trace, call: Call) -> Value:
    """Before opset 11 the bounds are attributes, which default to the largest float32 numbers."""
    x, largest = call[0], float(np.finfo(np.float32).max)
    for kind, index, name, default in (("Max", 1, "min", -largest), ("Min", 2, "max", largest)):
        if (bound := call.get(name, default if call.opset < 11 else call.optional(index))) is not None:
            x = g.op(kind, x, bound)
    return x


def _single(default: float) -> float:
    """An attribute is a float32, whatever the tensor is."""
    return float(np.float32(default))


def _leaky(g: Trace, x: Value, slope: Value | float) -> Value:
    return g.op("Where", g.op("Less", x, 0), g.op("Mul", x, slope), x)


def _hard_sigmoid(g: Trace, x: Value, alpha: float, beta: float) -> Value:
    return g.op("Clip", g.op("Add", g.op("Mul", x, alpha), beta), 0, 1)


def _shrink(g: Trace, call: Call) -> Value:
    """On integers, the standard's function body would truncate the attributes and not the result."""
    x = call[0] if call[0].is_float else cast(g, call[0], np.float64)
    bias, threshold = call.get("bias", 0), call.get("lambd", 0.5)
    above = g.op("Where", g.op("Less", threshold, x), g.op("Sub", x, bias), 0)
    return cast(g, g.op("Where", g.op("Less", x, -threshold), g.op("Add", x, bias), above), call[0].dtype)


def _gelu(g: Trace, call: Call) -> Value:
    if (approximate := call.choice("approximate", "none", "tanh")) == "none":
        return g.step("Gelu", [call[0]], call[0].dtype, call[0].shape, approximate=approximate)
    x = widened(g, call[0])  # torch-mlir's constant for this form is right to three digits only.
    # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for a negative u.
    doubled = g.op("Mul", g.op("Add", x, g.op("Mul", g.op("Pow", x, 3), 0.044715)), 2 * (2 / np.pi) ** 0.5)
    return cast(g, g.op("Mul", x, g.op("Sigmoid", doubled)), call[0].dtype)


def _softplus(g: Trace, call: Call) -> Value:
    """max(x, 0) + log(1 + exp(-|x|)), which cannot overflow."""
    x = call[0]
    tail = _apply(g, "Log1p", g.op("Exp", g.op("Neg", g.op("Abs", x))))
    return g.op("Add", g.op("Relu", x), tail)


def _sign(g: Trace, call: Call) -> Value:
    x = call[0]
    return g.op("Where", g.op("Less", 0, x), 1, g.op("Where", g.op("Less", x, 0), -1, x))


def widened(g: Trace, x: Value) -> Value:
    """A float tensor in at least single precision."""
    return cast(g, x, np.float32) if x.is_float and x.dtype.itemsize < 4 else x


def _is_nan(g: Trace, call: Call) -> Value:
    x = widened(g, call[0])
    return g.op("Not", g.op("Equal", x, x))


def _is_infinite(g: Trace, call: Call) -> Value:
    x = widened(g, call[0])
    high = g.op("Equal", x, np.inf if call.get("detect_positive", 1) else np.nan)
    return g.op("Or", high, g.op("Equal", x, -np.inf if call.get("detect_negative", 1) else np.nan))


def _dropout(g: Trace, call: Call) -> list[Value]:
    ratio, training = call.optional(1), call.optional(2)
    if training is not None and training.scalar() is not False and (ratio is None or ratio.scalar() != 0):
        raise UnsupportedError("it may run in training mode. Export the model in evaluation mode.")
    call.ignore("ratio", "seed")  # Nothing is dropped.
    kept = g.constant(1, bool if call.opset >= 10 else call[0].dtype)
    return [call[0], expand(g, kept, call[0].shape)]


OPERATORS: dict[str, Operator] = {
    **dict.fromkeys(_UNARY.split(), lambda g, call: _apply(g, call.op, call[0])),
    **dict.fromkeys(_BINARY.split(), lambda g, call: _apply(g, call.op, call[0], call[1])),
    **dict.fromkeys(_COMPARISONS.split(), lambda g, call: _apply(g, call.op, call[0], call[1], dtype=bool)),
    **dict.fromkeys(("Max", "Mean", "Min", "Sum"), _variadic),
    "BitShift": _shift,
    "Cast": _cast,
    "CastLike": _cast,
    "Clip": _clip,
    "Dropout": _dropout,
    "Erf": _erf,
    "Gelu": _gelu,
    "Greater": lambda g, call: g.op("Less", call[1], call[0]),
    "GreaterOrEqual": lambda g, call: g.op("LessOrEqual", call[1], call[0]),
    "HardSigmoid": lambda g, call: _hard_sigmoid(
        g, call[0], call.get("alpha", _single(0.2)), call.get("beta", 0.5)
    ),
    "HardSwish": lambda g, call: g.op("Mul", call[0], _hard_sigmoid(g, call[0], 1 / 6, 0.5)),
    "IsInf": _is_infinite,
    "IsNaN": _is_nan,
    "LeakyRelu": lambda g, call: _leaky(g, call[0], call.get("alpha", _single(0.01))),
    "Mod": _modulo,
    "Pow": _power,
    "PRelu": lambda g, call: _leaky(g, call[0], call[1]),
    "Shrink": _shrink,
    "Sign": _sign,
    "Softplus": _softplus,
    "Where": lambda g, call: _apply(g, "Where", call[0], call[1], call[2]),
}
