"""Building a change of dtype, between any two that a tensor may have."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

from quantir.arithmetic import Scheme, numpy_dtype
from quantir.arithmetic.functions import is_unsigned, kind_of
from quantir.graph.builder import Builder
from quantir.graph.elementwise import Cast
from quantir.graph.op import DType, Value
from quantir.graph.quantization import dequantize, quantize

_SUB_BYTE_BITS = {"int2": 2, "uint2": 2, "int4": 4, "uint4": 4}


def _is_small_float(dtype: DType) -> bool:
    return dtype.itemsize == 1 and kind_of(dtype) == "f"


def cast(g: Builder, x: Value, dtype: DTypeLike, saturate: bool = True) -> Value:
    """As NumPy's `astype`. In IR small floats are codes, so casting one is quantizing with a scale of 1."""
    dtype = numpy_dtype(dtype)
    if x.dtype == dtype:
        return x
    if _is_small_float(x.dtype):
        real = dtype if kind_of(dtype) == "f" and not _is_small_float(dtype) else np.dtype(np.float32)
        value = dequantize(g, x, g.constant(1, np.float32), None, Scheme(x.dtype.name), dtype=real)
        return cast(g, value, dtype, saturate)
    if _is_small_float(dtype):
        x = x if x.is_float and x.dtype.itemsize <= 4 else cast(g, x, np.float32)
        return quantize(g, x, g.constant(1, np.float32), None, Scheme(dtype.name, saturate=saturate))
    if dtype.name in _SUB_BYTE_BITS:
        x = _wrapped(g, x, dtype)
    return g.apply(Cast(dtype, x.is_unsigned, is_unsigned(dtype)), x)


def _wrapped(g: Builder, x: Value, dtype: DType) -> Value:
    """Integers within the range of a sub-byte dtype. For a float outside it, ml_dtypes gives 0."""
    whole, span = cast(g, x, np.int32), 2 ** _SUB_BYTE_BITS[dtype.name]
    low = 0 if is_unsigned(dtype) else -span // 2
    wrapped = ((whole - low) & (span - 1)) + low
    return g.where(whole.equals(wrapped), whole, 0) if x.is_float else wrapped


def widened(g: Builder, x: Value) -> Value:
    """A float tensor in at least single precision."""
    return cast(g, x, np.float32) if x.is_float and x.dtype.itemsize < 4 else x
