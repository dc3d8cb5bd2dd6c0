"""TensorRT's quantization operators, which NVIDIA's Model Optimizer writes.

Most are QuantizeLinear or DequantizeLinear with a fixed type of code. The others find a scale for each block
as they run.
"""

from __future__ import annotations

import dataclasses
import functools

import numpy as np
from onnx import TensorProto

from quantir.arithmetic import Scheme, numpy_dtype
from quantir.errors import ShapeError, UnsupportedError
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.frontend.onnx.ops.casts import E8M0, bitcast
from quantir.frontend.onnx.ops.quantization import block_size, dequantize_linear, quantize_linear
from quantir.frontend.onnx.tensors import dtype_of
from quantir.graph import DType, Value
from quantir.graph.casts import cast, widened
from quantir.graph.movement import extend
from quantir.graph.quantization import dequantize, quantize
from quantir.graph.reductions import reduce
from quantir.shape_library.movement import axis_in

_E4M3, _INT4 = numpy_dtype("float8_e4m3fn"), numpy_dtype("int4")


def _placeholder(g: OnnxBuilder, call: Call) -> Value:
    raise UnsupportedError(
        "it marks a float weight that is yet to be quantized. "
        "Finish the export with Model Optimizer's weight compression, as TensorRT needs too."
    )


def _standard(g: OnnxBuilder, call: Call, x: Value) -> Call:
    """The call with `x` as its data. Before ONNX had float8e8m0, such scales were stored as bytes."""
    scale = bitcast(g, call[1], E8M0) if call[1].dtype == np.uint8 else call[1]
    return dataclasses.replace(call, inputs=[x, scale, *call.inputs[2:]])


def _quantize(storage: DType, g: OnnxBuilder, call: Call) -> Value:
    return quantize_linear(g, _standard(g, call, call[0]), storage)


def _dequantize(storage: DType | None, g: OnnxBuilder, call: Call) -> Value:
    """Before ONNX had float8, such codes were stored as bytes too."""
    x = (
        bitcast(g, call[0], _E4M3)
        if storage == _E4M3 and call[0].dtype.name in ("int8", "uint8")
        else call[0]
    )
    if x.is_float and x.dtype.itemsize > 1:
        return _placeholder(g, call)
    if storage is not None and x.dtype != storage:
        raise ShapeError(f"its codes are {x.dtype.name}, but must be {storage.name}")
    return dequantize_linear(g, _standard(g, call, x))


def _block_maxima(g: OnnxBuilder, call: Call, x: Value, default: int) -> tuple[Value, list[int]]:
    """The largest magnitude in each block of `x`, and the shape of a block. The last may be short."""
    axis, size = axis_in(call.get("axis", -1), x.rank), block_size(call, default)
    count = (x.shape[axis] + size - 1) // size
    missing = [count * size - length if i == axis else 0 for i, length in enumerate(x.shape)]
    whole = extend(g, abs(x), [0] * x.rank, missing, g.constant(0, x.dtype))
    blocks = g.reshape(whole, [*x.shape[:axis], count, size, *x.shape[axis + 1 :]])
    maxima = reduce(g, "maximum", blocks, [axis + 1], keep=False)
    return maxima, [size if i == axis else 1 for i in range(x.rank)]


def _mxfp8_dynamic_quantize(g: OnnxBuilder, call: Call) -> list[Value]:
    """The scale is the least power of two with which a block does not saturate."""
    x, scheme = widened(g, call[0]), Scheme(dtype_of(call.get("output_dtype", TensorProto.FLOAT8E4M3FN)).name)
    maxima, block = _block_maxima(g, call, x, 32)
    scale = g.op("Cast", maxima / scheme.quant_max, to=TensorProto.FLOAT8E8M0, round_mode="up")
    return [quantize(g, x, g.op("Cast", scale, to=TensorProto.FLOAT), None, scheme, block), scale]


def _fp4_dynamic_quantize(g: OnnxBuilder, call: Call) -> list[Value]:
    """NVFP4: each block's scale is a float8 code, under one scale for the tensor."""
    call.only("scale_type", TensorProto.FLOAT8E4M3FN)
    x, overall = widened(g, call[0]), g.reshape(cast(g, call[1], np.float32), [])
    (maxima, block), elements, scales = _block_maxima(g, call, x, 16), Scheme("e2m1"), Scheme("e4m3fn")
    scale = quantize(g, maxima / elements.quant_max, overall, None, scales)
    step = dequantize(g, scale, overall, None, scales)
    return [quantize(g, x, g.where(step.equals(0), 1, step), None, elements, block), scale]


_STORAGES = {"FP8": _E4M3, "INT4": _INT4, "MXFP8": _E4M3}

TENSORRT_OPERATORS: dict[str, Operator] = {
    **{f"TRT_{name}QuantizeLinear": functools.partial(_quantize, each) for name, each in _STORAGES.items()},
    **{
        f"TRT_{name}DequantizeLinear": functools.partial(_dequantize, each)
        for name, each in _STORAGES.items()
    },
    "DequantizeLinear": functools.partial(_dequantize, None),
    "QuantizeLinear": quantize_linear,
    "TRT_FP4DynamicQuantize": _fp4_dynamic_quantize,
    "TRT_FP4QDQ": _placeholder,
    "TRT_MXFP8DynamicQuantize": _mxfp8_dynamic_quantize,
}
