"""The quantir dialect: op classes to match on, and functions that build them."""

from torch_mlir import ir

from quantir.dialects.base import Quantir, QuantirOp, build, definition_of, load, made_by
from quantir.dialects.builders import (
    conv,
    dequantize,
    fake_quantize,
    fake_quantize_cachemask,
    int_conv,
    int_matmul,
    matmul,
    quantize,
    rescale,
)
from quantir.dialects.ops import (
    ConvOp,
    DequantizeOp,
    FakeQuantizeCachemaskOp,
    FakeQuantizeOp,
    IntConvOp,
    IntMatmulOp,
    MatmulOp,
    QuantizationOp,
    QuantizeOp,
    RescaleOp,
)
from quantir.ir.context import new_context
from quantir.shape_library import Window

__all__ = [
    "ConvOp",
    "DequantizeOp",
    "FakeQuantizeCachemaskOp",
    "FakeQuantizeOp",
    "IntConvOp",
    "IntMatmulOp",
    "MatmulOp",
    "Quantir",
    "QuantirOp",
    "QuantizationOp",
    "QuantizeOp",
    "RescaleOp",
    "Window",
    "build",
    "conv",
    "definition_of",
    "dequantize",
    "fake_quantize",
    "fake_quantize_cachemask",
    "int_conv",
    "int_matmul",
    "load",
    "made_by",
    "matmul",
    "parse",
    "quantize",
    "rescale",
]


def parse(source: str | bytes) -> ir.Module:
    """Read MLIR text or bytecode into a new context that has every dialect Quantir uses."""
    context = new_context()
    load(context)
    return ir.Module.parse(source, context)
