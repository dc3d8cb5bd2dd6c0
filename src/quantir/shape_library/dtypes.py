"""The dtype rule of each op. Dtypes are NumPy or ml_dtypes names; IR's signless integers read as signed."""

from __future__ import annotations

from quantir.arithmetic import Scheme
from quantir.arithmetic.storage import dtype_name
from quantir.errors import ShapeError

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = tuple(f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u"))
ACCUMULATORS = ("int32", "int64")


def _require(what: str, dtype: str, allowed: tuple[str, ...]) -> None:
    if dtype not in allowed:
        raise ShapeError(f"the {what} is {dtype}, but must be one of {', '.join(dict.fromkeys(allowed))}")


def _check_parameters(scale: str, zero_point: str, scheme: Scheme) -> None:
    _require("scale", scale, FLOATS)
    if scheme.offset:
        _require("offset", zero_point, FLOATS)
    _require("zero point", zero_point, (scheme.storage.dtype, *INTEGERS, *FLOATS))


def quantize_dtype(x: str, scale: str, zero_point: str, scheme: Scheme) -> str:
    _require("input", x, FLOATS)
    if not scheme.is_affine:
        raise ShapeError("a scheme with a table or an offset can only dequantize")
    _check_parameters(scale, zero_point, scheme)
    return scheme.storage.dtype


def dequantize_dtype(codes: str, scale: str, zero_point: str, scheme: Scheme, output: str = "float32") -> str:
    container = scheme.storage.container
    _require("input", codes, (scheme.storage.dtype, dtype_name(container), f"int{8 * container.itemsize}"))
    _check_parameters(scale, zero_point, scheme)
    _require("result", output, FLOATS)
    return output


def fake_quantize_dtype(x: str, scale: str, zero_point: str, scheme: Scheme) -> str:
    quantize_dtype(x, scale, zero_point, scheme)
    return x


def float_contraction_dtype(lhs: str, rhs: str, output: str | None = None) -> str:
    """The result has the operands' dtype, unless `output` asks to keep the float32 sum of half operands."""
    _require("left operand", lhs, FLOATS)
    if lhs != rhs:
        raise ShapeError(f"the operands are {lhs} and {rhs}, but must have one dtype")
    _require("result", output or lhs, (lhs, "float32"))
    return output or lhs


def int_contraction_dtype(
    lhs: str, rhs: str, lhs_zero_point: str, rhs_zero_point: str, accumulator: str = "int32"
) -> str:
    _require("left operand", lhs, INTEGERS)
    _require("right operand", rhs, INTEGERS)
    _require("left zero point", lhs_zero_point, INTEGERS)
    _require("right zero point", rhs_zero_point, INTEGERS)
    _require("result", accumulator, ACCUMULATORS)
    return accumulator


def rescale_dtype(accumulator: str, *terms: str, output: str = "float32") -> str:
    """`terms` are the dtypes of the scales, the bias and the residual."""
    _require("accumulator", accumulator, ACCUMULATORS)
    for term in terms:
        _require("scale, bias or residual", term, FLOATS)
    _require("result", output, FLOATS)
    return output
