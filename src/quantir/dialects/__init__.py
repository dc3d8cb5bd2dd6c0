"""The quantir dialect: the graph's ops in MLIR, and how to build them and read them back."""

from torch_mlir import ir

from quantir.dialects.base import Quantir, QuantirOp, build, definition_of, load, made_by
from quantir.dialects.ops import FakeQuantizeCachemaskOp, fake_quantize, fake_quantize_cachemask, rescale
from quantir.ir.context import new_context

__all__ = [
    "FakeQuantizeCachemaskOp",
    "Quantir",
    "QuantirOp",
    "build",
    "definition_of",
    "fake_quantize",
    "fake_quantize_cachemask",
    "load",
    "made_by",
    "parse",
    "rescale",
]


def parse(source: str | bytes) -> ir.Module:
    """Read MLIR text or bytecode into a new context that has every dialect Quantir uses."""
    context = new_context()
    load(context)
    return ir.Module.parse(source, context)
