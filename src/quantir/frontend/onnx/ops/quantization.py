"""QuantizeLinear, DequantizeLinear and DynamicQuantizeLinear."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from quantir.arithmetic import Scheme
from quantir.errors import ShapeError
from quantir.frontend.onnx.ops.elementwise import cast, widened
from quantir.frontend.onnx.ops.movement import along, reshape
from quantir.frontend.onnx.ops.reductions import reduce
from quantir.frontend.onnx.tensors import DType, dtype_of
from quantir.frontend.onnx.trace import Call, Operator, Trace, Value
from quantir.shape_library import dequantize_dtype, quantize_dtype, quantize_shape, show
from quantir.shape_library.movement import axis_in


def _checked_shape(g: Trace, x: Value, parameters: Sequence[Value], block: Sequence[int]) -> None:
    quantize_shape(x.shape, parameters[0].shape, parameters[1].shape, block)
    for parameter in parameters:
        for size, count, each in zip(x.shape, parameter.shape, block, strict=False):
            if count != 1 and each:
                g.same(count, (size + each - 1) // each, "the parameters do not match the input's blocks")


def quantize(
    g: Trace, x: Value, scale: Value, zero_point: Value, scheme: Scheme, block: Sequence[int] = ()
) -> Value:
    """The dialect's op. Parameters have rank 0 or that of `x`, and no `block` means per tensor."""
    block = tuple(block) or (0,) * x.rank
    _checked_shape(g, x, [scale, zero_point], block)
    dtype = quantize_dtype(x.dtype.name, scale.dtype.name, zero_point.dtype.name, scheme)
    return g.step("Quantize", [x, scale, zero_point], dtype, x.shape, scheme=scheme, block=block)


def dequantize(
    g: Trace,
    x: Value,
    scale: Value,
    zero_point: Value,
    scheme: Scheme,
    block: Sequence[int] = (),
    dtype: DType | None = None,
) -> Value:
    block = tuple(block) or (0,) * x.rank
    _checked_shape(g, x, [scale, zero_point], block)
    result = dequantize_dtype(
        x.dtype.name,
        scale.dtype.name,
        zero_point.dtype.name,
        scheme,
        dtype.name if dtype is not None else None,
    )
    return g.step("Dequantize", [x, scale, zero_point], result, x.shape, scheme=scheme, block=block)


def _parameters(g: Trace, call: Call, scale: Value, storage: DType) -> tuple[Value, Value, list[int]]:
    """The scale and the zero point at rank 0 or the input's, and the block that each entry covers."""
    x, size, axis = call[0], call.get("block_size", 0), call.get("axis", 1)
    zero_point = call.optional(2) or g.constant(0, storage)
    if zero_point.dtype != storage:
        raise ShapeError(f"its zero point is {zero_point.dtype.name}, but its codes are {storage.name}")
    if scale.count == zero_point.count == 1:
        return reshape(g, scale, []), reshape(g, zero_point, []), []
    axis = axis_in(axis, x.rank)

    def placed(parameter: Value) -> Value:
        if parameter.count == 1:
            return reshape(g, parameter, [])
        if parameter.rank != (x.rank if size else 1):
            wanted = "the input's rank" if size else "rank 1, unless block_size is set"
            raise ShapeError(
                f"a scale or zero point has shape {show(parameter.shape)}, but must have {wanted}"
            )
        return parameter if size else along(g, parameter, axis, x.rank)

    block = [(size or 1) if i == axis else int(size > 0) for i in range(x.rank)]
    return placed(scale), placed(zero_point), block


def _as_number(g: Trace, value: Value) -> Value:
    """int32 and the power-of-two scales of MX formats take part as float32."""
    if value.dtype.name == "float8_e8m0fnu" and value.read is not None:
        read = value.read
        return Value(np.dtype(np.float32), value.shape, lambda: read().astype(np.float32))
    return value if value.is_float else cast(g, value, np.float32)


def _dtype(call: Call, attribute: str, default: DTypeLike) -> DType:
    return dtype_of(code) if (code := call.get(attribute)) else np.dtype(default)


def _quantize_linear(g: Trace, call: Call) -> Value:
    x, scale, zero_point = _as_number(g, call[0]), _as_number(g, call[1]), call.optional(2)
    storage = _dtype(call, "output_dtype", zero_point.dtype if zero_point else np.uint8)
    precision: Any = _dtype(call, "precision", scale.dtype if scale.dtype == x.dtype else np.float32).name
    scheme = Scheme(storage.name, saturate=bool(call.get("saturate", 1)), precision=precision)
    scale, zero_point, block = _parameters(g, call, scale, storage)
    return quantize(g, x, scale, zero_point, scheme, block)


def _dequantize_linear(g: Trace, call: Call) -> Value:
    x = call[0]
    scale, zero_point, block = _parameters(g, call, _as_number(g, call[1]), x.dtype)
    dtype = _dtype(call, "output_dtype", scale.dtype)
    return dequantize(g, x, scale, zero_point, Scheme(x.dtype.name), block, dtype)


def quantize_dynamically(g: Trace, x: Value) -> list[Value]:
    """uint8 codes, scale and zero point for the range of `x`, widened to include 0."""
    x, everything = widened(g, x), range(x.rank)
    low = g.op("Min", reduce(g, "Min", x, everything, keep=False), 0)
    high = g.op("Max", reduce(g, "Max", x, everything, keep=False), 0)
    scale = g.op("Where", g.op("Equal", low, high), 1, g.op("Div", g.op("Sub", high, low), 255))
    zero_point = quantize(g, g.op("Neg", low), scale, g.constant(0, np.uint8), Scheme("uint8"))
    return [quantize(g, x, scale, zero_point, Scheme("uint8")), scale, zero_point]


OPERATORS: dict[str, Operator] = {
    "DequantizeLinear": _dequantize_linear,
    "DynamicQuantizeLinear": lambda g, call: quantize_dynamically(g, call[0]),
    "QuantizeLinear": _quantize_linear,
}
