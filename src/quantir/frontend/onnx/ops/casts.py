"""Operators that change a tensor's dtype, by value or by bits."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from quantir.arithmetic import numpy_dtype
from quantir.arithmetic.functions import kind_of
from quantir.errors import ShapeError
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.frontend.onnx.tensors import dtype_of
from quantir.graph import DType, Value
from quantir.graph.casts import cast
from quantir.graph.elementwise import Bitcast

E8M0 = numpy_dtype("float8_e8m0fnu")
"""The scale of the MX formats. Code `c` stands for 2^(c - 127), and 255 for NaN."""

_E8M0_BIAS, _E8M0_NAN = 127, 255


def bitcast(g: OnnxBuilder, x: Value, dtype: str | DType) -> Value:
    return x if x.dtype == numpy_dtype(dtype) else g.apply(Bitcast(numpy_dtype(dtype)), x)


def from_e8m0(g: OnnxBuilder, x: Value) -> Value:
    """The code is a float32's exponent, except that 2^-127 is subnormal there."""
    code = cast(g, bitcast(g, x, "uint8"), np.int32)
    bits = g.where(code.equals(0), 1 << 22, g.map("shift_left", code, 23))
    return g.where(code.equals(_E8M0_NAN), np.nan, bitcast(g, bits, "float32"))


def _to_e8m0(g: OnnxBuilder, x: Value, rounding: str, saturate: bool) -> Value:
    """Rounds the bits of the magnitude, by a carry from the mantissa into the exponent."""
    x = abs(x if x.dtype == np.float64 else cast(g, x, np.float32))
    layout = np.finfo(x.dtype)
    bits, unit = bitcast(g, g.where(x.equals(x), x, 1), f"int{layout.bits}"), 1 << layout.nmant
    if x.dtype == np.float32:
        bits = g.where(bits < unit, bits * 2 - unit, bits)
    else:
        bits = bits - (layout.maxexp - 1 - _E8M0_BIAS) * unit
    code = g.map(
        "shift_right", bits + {"down": 0, "nearest": unit // 2, "up": unit - 1}[rounding], layout.nmant
    )
    valid = x.equals(x) if saturate else x.equals(x) & (bits >= 0) & (code < _E8M0_NAN)
    return bitcast(g, cast(g, g.where(valid, g.clip(code, 0, _E8M0_NAN - 1), _E8M0_NAN), np.uint8), E8M0)


def _cast(g: OnnxBuilder, call: Call) -> Value:
    rounding, saturate = call.choice("round_mode", "up", "down", "nearest"), bool(call.get("saturate", 1))
    x, dtype = call[0], dtype_of(call.need("to")) if call.op == "Cast" else call[1].dtype
    if x.dtype == dtype:
        return x
    x = from_e8m0(g, x) if x.dtype == E8M0 else x
    return _to_e8m0(g, x, rounding, saturate) if dtype == E8M0 else cast(g, x, dtype, saturate)


def _width(dtype: DType) -> int:
    if dtype.itemsize > 1 or dtype.kind == "b":
        return 8 * dtype.itemsize
    return int(ml_dtypes.finfo(dtype).bits if kind_of(dtype) == "f" else ml_dtypes.iinfo(dtype).bits)


def _bit_cast(g: OnnxBuilder, call: Call) -> Value:
    """IR holds a boolean as one bit and a narrow integer as its value, so those two are converted."""
    x, dtype = call[0], dtype_of(call.need("to"))
    if (width := _width(dtype)) != _width(x.dtype):
        raise ShapeError(f"{x.dtype.name} and {dtype.name} differ in width")
    unsigned = f"uint{width}"
    if width > 8:
        return bitcast(g, x, dtype)
    bits = bitcast(g, x, unsigned) if x.is_float else cast(g, x, unsigned)
    return bitcast(g, bits, dtype) if kind_of(dtype) == "f" else cast(g, bits, dtype)


OPERATORS: dict[str, Operator] = {"BitCast": _bit_cast, "Cast": _cast, "CastLike": _cast}
