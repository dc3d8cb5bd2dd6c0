"""Operators on each type that the standard allows them, with extreme values, against onnx.reference.

Each runs on inputs and again on constants, which the compiler folds.
"""

import functools

import ml_dtypes
import numpy as np
import onnx

from ...framework import Allowance, Case
from ...onnx_builders import Fixed, i64, reference, use
from .sweeps import example

OPSET = 28
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
_ROUNDING = {"float16": 2**-9, "bfloat16": 2**-6, "float32": 1e-5, "float64": 1e-12}
_TYPES = ("bool", *INTEGERS, *_ROUNDING)
_SCHEMA_NAMES = {"float32": "float", "float64": "double"}

_UNARY = """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Cos Cosh Erf Exp Floor HardSigmoid IsInf
    IsNaN LeakyRelu Log Neg NonZero Not Reciprocal Relu Round Sigmoid Sign Sin Sinh Sqrt Tan Tanh Trilu"""
_BINARY = """Add And BitwiseAnd BitwiseOr BitwiseXor Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mul
    Or Sub Xor"""
_INEXACT_REFERENCE = {("Erf", "float64")}  # It is computed in float32.


def _values(dtype):
    """Twelve values, the extremes among them."""
    if dtype == "bool":
        return np.arange(12) % 3 == 0
    if dtype in INTEGERS:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = [7, high, 0, low, 1, -1 if low else high - 1, low + 3, high // 2 + 1, low // 9, 2, 100, 7]
        return np.array(values, dtype)
    values = [0.5, np.inf, 0.0, -2.5, 1, np.nan, -0.0, -np.inf, 1e-3, -30, 10, -0.75]
    return np.array(values).astype(getattr(ml_dtypes, dtype, dtype))


def _elementwise(x):
    column, divisors = x[:, None], x[x != 0]
    yield from (use(op, x.reshape(3, 4)) for op in _UNARY.split())
    yield from (use(op, column, x) for op in _BINARY.split())
    yield from (use("BitShift", column, x, direction=direction) for direction in ("LEFT", "RIGHT"))
    yield from (use("Mod", column, divisors, fmod=fmod) for fmod in (0, 1))
    yield use("Div", column, divisors)
    yield use("Clip", x, x[4], x[10])
    yield use("Pow", column, x) if "float" in x.dtype.name else use("Pow", x[[0, 2, 9]], x[[9, 2, 0]])


def _along_axes(x):
    rows, axis, slots = x.reshape(4, 3), Fixed(i64([1])), i64([[0, 1, -1], [1, 1, 0]])
    numbers = np.where(rows == rows, rows, x[0])  # The standard does not say where NaN belongs in an order.
    yield from (use(op, rows, axis) for op in ("ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum"))
    yield from (use(op, numbers, axis=1) for op in ("ArgMax", "ArgMin", "Hardmax"))
    yield from (use("TopK", numbers, Fixed(i64([2])), outputs=2, largest=largest) for largest in (0, 1))
    yield use("CumSum", rows, Fixed(i64(0)), reverse=1)
    yield use("MatMul", rows, rows.T.copy())
    yield use("Pad", rows, Fixed(i64([1, 0, 0, 2])), x[1])
    yield use("OneHot", slots, Fixed(i64(3)), x[:2])
    for reduction in ("add", "mul", "max", "min"):
        yield use("ScatterND", rows, i64([[0], [3], [0]]), rows[1:], reduction=reduction)


def _casts(x):
    """Between floats and integers, only numbers that every type holds have a defined result."""
    for target in _TYPES:
        defined = "float" not in x.dtype.name or target not in INTEGERS
        code = onnx.helper.np_dtype_to_tensor_dtype(_values(target).dtype)
        yield use("Cast", x if defined else x[(x > -1) & (x < 100)], to=code)


def _takes(op, dtype):
    schema = onnx.defs.get_schema(op, OPSET)
    allowed = schema.inputs[2 if op == "OneHot" else 0].types
    return f"tensor({_SCHEMA_NAMES.get(dtype, dtype)})" in allowed and (op, dtype) not in _INEXACT_REFERENCE


def _on_constants(op, inputs, outputs, attributes):
    fixed = [given if isinstance(given, Fixed) else Fixed(given) for given in inputs]
    return use(op, *fixed, outputs=outputs, **attributes)


def _example(uses, dtype, folded):
    with np.errstate(invalid="ignore"):
        chosen = [one for one in uses(_values(dtype)) if _takes(one[0], dtype)]
    return example([_on_constants(*one) if folded else one for one in chosen], reference, OPSET)


CASES = [
    Case(
        f"{uses.__name__.strip('_')}_{dtype}{'_folded' * folded}",
        "dtypes",
        functools.partial(_example, uses, dtype, folded),
        source="onnx",
        allowance=Allowance("functions and sums are rounded otherwise", proportional=_ROUNDING.get(dtype, 0)),
    )
    for uses in (_elementwise, _along_axes, _casts)
    for dtype in _TYPES
    for folded in (False, True)
]
