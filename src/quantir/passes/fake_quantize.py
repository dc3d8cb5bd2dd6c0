"""Taking fake-quantize ops apart, so that their codes become values that other passes can work on.

    %y, %mask = quantir.fake_quantize_cachemask %x    =>    %y = quantir.fake_quantize %x

when nothing uses the mask, and then

    %y = quantir.fake_quantize %x                     =>    %codes = quantir.quantize %x
                                                            %y = quantir.dequantize %codes

which is the op's definition.
"""

from __future__ import annotations

from torch_mlir import ir

from quantir import dialects
from quantir.ir.rewriting import Declined, PatternRewriter, apply_patterns, pattern
from quantir.ir.traversal import data_users, has_uses, name_of, users
from quantir.ir.types import dtype_of
from quantir.passes.options import PipelineOptions


@pattern(dialects.FakeQuantizeCachemaskOp)
def drop_unused_mask(op: dialects.FakeQuantizeCachemaskOp, rewriter: PatternRewriter) -> Declined | None:
    if not has_uses(op.output) or not all(map(_is_unused_cast, users(op.mask))):
        return Declined("the mask is used")
    for cast in users(op.mask):
        _erase_with_users(cast, rewriter)
    value = dialects.fake_quantize(op.input, op.scale, op.zero_point, op.scheme, block=op.block)
    value.set_type(op.output.type)
    rewriter.replace_op(op, [value, value])
    return None


def _is_unused_cast(op: ir.OpView) -> bool:
    """An importer bridges the mask to the torch dialect before it knows whether anything reads it."""
    is_cast = name_of(op) in ("torch_c.from_builtin_tensor", "tensor.cast")
    return is_cast and all(map(_is_unused_cast, users(op.result)))


def _erase_with_users(op: ir.OpView, rewriter: PatternRewriter) -> None:
    for user in users(op.result):
        _erase_with_users(user, rewriter)
    rewriter.erase_op(op)


@pattern(dialects.FakeQuantizeOp)
def split_into_pair(op: dialects.FakeQuantizeOp, rewriter: PatternRewriter) -> Declined | None:
    if all(name_of(user) == "func.return" for user in data_users(op.output)):
        return Declined("nothing could use the codes")
    settings = op.scale, op.zero_point, op.scheme
    codes = dialects.quantize(op.input, *settings, block=op.block)
    value = dialects.dequantize(codes, *settings, block=op.block, dtype=dtype_of(op.output))
    value.set_type(op.output.type)
    rewriter.replace_op(op, [value])
    return None


def decompose_cachemask(module: ir.Module, options: PipelineOptions) -> None:
    apply_patterns(module, [drop_unused_mask], fold=False)


def split_fake_quantize(module: ir.Module, options: PipelineOptions) -> None:
    apply_patterns(module, [drop_unused_mask, split_into_pair])
