"""Canonicalize, merge equal ops and drop dead ones, without letting a `tensor.dim` keep a tensor alive."""

from __future__ import annotations

from torch_mlir import ir
from torch_mlir.dialects import tensor

from quantir.ir.context import run_upstream
from quantir.ir.rewriting import Declined, apply_patterns, replacement
from quantir.ir.traversal import name_of, producer, walk
from quantir.passes.analysis.movement import uniform_value
from quantir.passes.options import PipelineOptions

_SAME_SHAPE = "quantize dequantize fake_quantize fake_quantize_cachemask rescale elementwise cast"
_KEEP_SIZES = [f"quantir.{name}" for name in _SAME_SHAPE.split()]


@replacement("tensor.dim")
def size_from_operand(op: ir.OpView) -> list[ir.Value] | Declined:
    source, axis = op.operands[0], uniform_value(op.operands[1])
    while axis is not None and (definition := producer(source, *_KEEP_SIZES)) is not None:
        spanning = (x for x in definition.operands if x.type.rank and x.type.shape[int(axis)] != 1)
        source = (
            next(spanning, None) if name_of(definition) == "quantir.elementwise" else definition.operands[0]
        )
        if source is None:
            return Declined("the size is 1")
    if source == op.operands[0]:
        return Declined("the tensor does not come from an elementwise quantir op")
    return [tensor.dim(source, op.operands[1])]


def clean_up(module: ir.Module, options: PipelineOptions) -> None:
    if walk(module, "tensor.dim"):
        apply_patterns(module, [size_from_operand])
        run_upstream(module, "resolve-ranked-shaped-type-result-dims", verify=False)
        apply_patterns(module, [size_from_operand])
    run_upstream(module, "canonicalize,cse", verify=False)
