"""Canonicalize, merge equal ops and drop dead ones, without letting a `tensor.dim` keep a tensor alive."""

from __future__ import annotations

from torch_mlir import ir
from torch_mlir.dialects import tensor

from quantir import dialects
from quantir.ir.context import run_upstream
from quantir.ir.rewriting import Declined, PatternRewriter, apply_patterns, pattern
from quantir.ir.traversal import producer, walk
from quantir.passes.options import PipelineOptions


@pattern("tensor.dim")
def size_from_operand(op: ir.OpView, rewriter: PatternRewriter) -> Declined | None:
    source = op.operands[0]
    while isinstance(definition := producer(source), dialects.QuantizationOp | dialects.RescaleOp):
        source = definition.operands[0]
    if source == op.operands[0]:
        return Declined("the tensor does not come from an elementwise quantir op")
    rewriter.replace_op(op, [tensor.dim(source, op.operands[1])])
    return None


def clean_up(module: ir.Module, options: PipelineOptions) -> None:
    if walk(module, "tensor.dim"):
        apply_patterns(module, [size_from_operand])
        run_upstream(module, "resolve-ranked-shaped-type-result-dims", verify=False)
        apply_patterns(module, [size_from_operand])
    run_upstream(module, "canonicalize,cse", verify=False)
