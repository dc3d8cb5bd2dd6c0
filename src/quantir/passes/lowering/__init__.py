"""Lower every quantir op to linalg on tensors.

    %q = "quantir.quantize"(%x, %scale, %zero_point) {scheme = {storage = "u8"}, ...}

becomes

    %q = linalg.generic ins(%x, %scale, %zero_point) { divf, roundeven, addf, clamp, fptosi, trunci }

No float8 or sub-byte type is made, and nothing is fused: that is the back end's work.
"""

from __future__ import annotations

from torch_mlir import ir

from quantir import dialects
from quantir.ir.rewriting import apply_patterns, replacement
from quantir.passes.lowering.contractions import CONTRACTION, lower_conv, lower_matmul, lower_rescale
from quantir.passes.lowering.quantization import lower_dequantize, lower_fake_quantize, lower_quantize
from quantir.passes.options import PipelineOptions

__all__ = ["CONTRACTION", "lower_quantir"]

_PATTERNS = (
    replacement(dialects.QuantizeOp)(lower_quantize),
    replacement(dialects.DequantizeOp)(lower_dequantize),
    replacement(dialects.FakeQuantizeOp, dialects.FakeQuantizeCachemaskOp)(lower_fake_quantize),
    replacement(dialects.MatmulOp, dialects.IntMatmulOp)(lower_matmul),
    replacement(dialects.ConvOp, dialects.IntConvOp)(lower_conv),
    replacement(dialects.RescaleOp)(lower_rescale),
)


def lower_quantir(module: ir.Module, options: PipelineOptions) -> None:
    """Lower every quantir op to linalg on tensors."""
    apply_patterns(module, _PATTERNS, fold=False)
