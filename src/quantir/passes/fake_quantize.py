"""Taking fake-quantize ops apart, so that their codes become values that other passes can work on.

    %y, %mask = quantir.fake_quantize_cachemask %x    =>    %y = quantir.fake_quantize %x

when nothing uses the mask, and then

    %y = quantir.fake_quantize %x                     =>    %codes = quantir.quantize %x
                                                            %y = quantir.dequantize %codes

which is the op's definition.
"""

from __future__ import annotations

from torch_mlir import ir

from quantir.dialects import build
from quantir.graph.quantization import Dequantize, FakeQuantize, Quantize
from quantir.ir.rewriting import Declined, apply_patterns, replacement
from quantir.ir.traversal import data_users, has_uses, name_of
from quantir.ir.types import dtype_of
from quantir.passes.options import PipelineOptions


@replacement("quantir.fake_quantize_cachemask")
def drop_unused_mask(op: ir.OpView) -> list[ir.Value] | Declined:
    if has_uses(op.mask):
        return Declined("the mask is used")
    return [build(FakeQuantize(op.scheme, op.block), *op.operands), op.mask]


def as_pair(op: ir.OpView) -> list[ir.Value]:
    codes = build(Quantize(op.scheme, op.block), *op.operands)
    return [build(Dequantize(op.scheme, op.block, dtype_of(op.output)), codes, op.scale, op.zero_point)]


@replacement("quantir.fake_quantize")
def split_into_pair(op: ir.OpView) -> list[ir.Value] | Declined:
    if all(name_of(user) == "func.return" for user in data_users(op.output)):
        return Declined("nothing could use the codes")
    return as_pair(op)


def decompose_cachemask(module: ir.Module, options: PipelineOptions) -> None:
    """Replace a cachemask op by plain `fake_quantize` if its mask is unused.

        %y, %mask = quantir.fake_quantize_cachemask %x    =>    %y = quantir.fake_quantize %x

    No bit changes.
    """
    apply_patterns(module, [drop_unused_mask], fold=False)


def split_fake_quantize(module: ir.Module, options: PipelineOptions) -> None:
    """Spell `fake_quantize` as `quantize` and `dequantize`, so that its codes are a value.

    That is the op's definition. One whose result the function only returns stays whole.
    """
    apply_patterns(module, [drop_unused_mask, split_into_pair])
