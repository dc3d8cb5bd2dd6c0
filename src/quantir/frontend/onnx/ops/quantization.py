"""QuantizeLinear, DequantizeLinear and DynamicQuantizeLinear."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from quantir.arithmetic import Scheme, formats
from quantir.errors import InvalidModelError, ShapeError
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.frontend.onnx.ops.casts import E8M0, from_e8m0
from quantir.frontend.onnx.tensors import dtype_of
from quantir.graph import DType, Value
from quantir.graph.casts import cast, widened
from quantir.graph.movement import along
from quantir.graph.quantization import dequantize, quantize
from quantir.graph.reductions import reduce
from quantir.shape_library import show
from quantir.shape_library.movement import axis_in


def _parameters(g: OnnxBuilder, call: Call, scale: Value, storage: DType) -> tuple[Value, Value, list[int]]:
    """The scale and the zero point at rank 0 or the input's, and the block that each entry covers."""
    x, size, axis = call[0], call.get("block_size", 0), call.get("axis", 1)
    zero_point = call.optional(2) or g.constant(0, storage)
    if zero_point.dtype != storage:
        raise ShapeError(f"its zero point is {zero_point.dtype.name}, but its codes are {storage.name}")
    if scale.count == zero_point.count == 1:
        return g.reshape(scale, []), g.reshape(zero_point, []), []
    axis = axis_in(axis, x.rank)

    def placed(parameter: Value) -> Value:
        if parameter.count == 1:
            return g.reshape(parameter, [])
        if parameter.rank != (x.rank if size else 1):
            wanted = "the input's rank" if size else "rank 1, unless block_size is set"
            raise ShapeError(
                f"a scale or zero point has shape {show(parameter.shape)}, but must have {wanted}"
            )
        return parameter if size else along(g, parameter, axis, x.rank)

    block = [(size or 1) if i == axis else int(size > 0) for i in range(x.rank)]
    return placed(scale), placed(zero_point), block


def block_size(call: Call, default: int) -> int:
    size: int = call.get("block_size", default)
    if size < 1:
        raise InvalidModelError(f"its block_size is {size}, but must be positive")
    return size


def as_number(g: OnnxBuilder, value: Value) -> Value:
    """int32 and the power-of-two scales of MX formats take part as float32. Stored scales stay bytes."""
    if value.dtype != E8M0:
        return value if value.is_float else cast(g, value, np.float32)
    if value.read is None:
        return from_e8m0(g, value)
    codes = g.deferred(np.dtype(np.uint8), value.shape, lambda: value.contents().view(np.uint8))
    return dequantize(g, codes, g.constant(1, np.float32), None, Scheme("u8", table=formats.E8M0))


def _dtype(call: Call, attribute: str, default: DTypeLike) -> DType:
    return dtype_of(code) if (code := call.get(attribute)) else np.dtype(default)


def quantize_linear(g: OnnxBuilder, call: Call, default: DTypeLike = np.uint8) -> Value:
    x, scale, zero_point = as_number(g, call[0]), as_number(g, call[1]), call.optional(2)
    storage = _dtype(call, "output_dtype", zero_point.dtype if zero_point else default)
    precision: Any = _dtype(call, "precision", scale.dtype if scale.dtype == x.dtype else np.float32).name
    scheme = Scheme(storage.name, saturate=bool(call.get("saturate", 1)), precision=precision)
    scale, zero_point, block = _parameters(g, call, scale, storage)
    return quantize(g, x, scale, zero_point, scheme, block)


def dequantize_linear(g: OnnxBuilder, call: Call) -> Value:
    x = call[0]
    scale, zero_point, block = _parameters(g, call, as_number(g, call[1]), x.dtype)
    dtype = _dtype(call, "output_dtype", scale.dtype)
    return dequantize(g, x, scale, zero_point, Scheme(x.dtype.name), block, dtype)


def quantize_dynamically(g: OnnxBuilder, x: Value) -> list[Value]:
    """uint8 codes, scale and zero point for the range of `x`, widened to include 0."""
    x, everything = widened(g, x), range(x.rank)
    low = g.map("minimum", reduce(g, "minimum", x, everything, keep=False), 0)
    high = g.map("maximum", reduce(g, "maximum", x, everything, keep=False), 0)
    scale = g.where(low.equals(high), 1, (high - low) / 255)
    zero_point = quantize(g, -low, scale, None, Scheme("uint8"))
    return [quantize(g, x, scale, zero_point, Scheme("uint8")), scale, zero_point]


OPERATORS: dict[str, Operator] = {
    "DequantizeLinear": dequantize_linear,
    "DynamicQuantizeLinear": lambda g, call: quantize_dynamically(g, call[0]),
    "QuantizeLinear": quantize_linear,
}
