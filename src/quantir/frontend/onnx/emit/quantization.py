"""The steps that are ops of the quantir dialect."""

from __future__ import annotations

from torch_mlir import ir

from quantir import dialects
from quantir.frontend.onnx.emit.emitter import Emit, Emitter, is_unsigned
from quantir.frontend.onnx.trace import Step


def _integer_contraction(e: Emitter, step: Step) -> ir.Value:
    lhs, rhs = (not is_unsigned(value.dtype) for value in step.operands[:2])
    options = {**step.attributes, "accumulator": step.results[0].dtype}
    if step.kind == "IntConv":
        return dialects.int_conv(*e.operands(step), input_signed=lhs, weight_signed=rhs, **options)
    return dialects.int_matmul(*e.operands(step), lhs_signed=lhs, rhs_signed=rhs, **options)


EMITTERS: dict[str, Emit] = {
    "Conv": lambda e, step: dialects.conv(*e.operands(step), **step.attributes),
    "Dequantize": lambda e, step: dialects.dequantize(
        *e.operands(step), dtype=step.results[0].dtype, **step.attributes
    ),
    "IntConv": _integer_contraction,
    "IntMatMul": _integer_contraction,
    "MatMul": lambda e, step: dialects.matmul(*e.operands(step), **step.attributes),
    "Quantize": lambda e, step: dialects.quantize(*e.operands(step), **step.attributes),
}
