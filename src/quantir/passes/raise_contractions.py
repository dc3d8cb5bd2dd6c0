"""Turn the torch dialect's matmuls and convolutions into quantir ops.

    %y = torch.aten.convolution %x, %w, %bias, ...    =>    %nhwc = linalg.transpose %x
                                                            %ohwi = linalg.transpose %w
                                                            %sum = quantir.conv %nhwc, %ohwi
                                                            %biased = linalg.generic ins(%sum, %bias)
                                                            %y = linalg.transpose %biased

This runs before torch-mlir lowers those ops, which would bury their operands under broadcasts and pads. The
transposes of neighbouring layers cancel in `propagate-layout`. Half-precision layers add their bias to the
float32 sum and round once, as eager mode does.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import arith

from quantir import dialects
from quantir.ir import builders
from quantir.ir.bridge import UNKNOWN, to_builtin, torch_constant, unpack
from quantir.ir.rewriting import Declined, apply_patterns, replacement
from quantir.ir.traversal import name_of
from quantir.ir.types import dtype_of, element_of
from quantir.passes.analysis.parameters import converted
from quantir.passes.options import PipelineOptions

_NOT_FLOATS = Declined("the operands are not float tensors of known rank and one dtype")

_PLAIN = ("stride", "padding", "dilation", "groups")
_TRANSPOSED = ("stride", "padding", "output_padding", "groups", "dilation")
_GENERAL = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
_CONVOLUTIONS = {
    "torch.aten.convolution": _GENERAL,
    "torch.aten._convolution": _GENERAL,
    "torch.aten._convolution.deprecated": _GENERAL,
    **{f"torch.aten.conv{rank}d{overload}": _PLAIN for rank in (1, 2, 3) for overload in ("", ".padding")},
    "torch.aten.conv_transpose1d": _TRANSPOSED,
    "torch.aten.conv_transpose2d.input": _TRANSPOSED,
    "torch.aten.conv_transpose3d.input": _TRANSPOSED,
}
"""The operands of each convolution that follow its input, weight and bias."""


def _common_element(op: ir.OpView, count: int) -> ir.Type | None:
    """The one element type of the result and the first `count` operands, other than a missing bias."""
    tensors = [value for value in (*op.operands[:count], op.result) if str(value.type) != "!torch.none"]
    types = [unpack(value.type) for value in tensors]
    elements = {type_[1] for type_ in types if type_ is not None}
    return elements.pop() if None not in types and len(elements) == 1 else None


def _optional(value: ir.Value) -> ir.Value | None:
    return None if unpack(value.type) is None else to_builtin(value)


def _sum_type(operand: ir.Value, has_epilogue: bool) -> ir.Type:
    return ir.F32Type.get() if has_epilogue and dtype_of(operand).itemsize < 4 else element_of(operand)


def _finish(
    total: ir.Value, bias: ir.Value | None, element: ir.Type, alpha: float = 1, beta: float = 1
) -> ir.Value:
    """`alpha * total + beta * bias` in the type of `total`, rounded to `element`."""
    wide = element_of(total)

    def scaled(value: ir.Value, factor: float) -> ir.Value:
        if factor == 1:
            return value
        return builders.elementwise([value], wide, lambda x: arith.mulf(x, builders.scalar(factor, wide)))

    total = scaled(total, alpha)
    if bias is not None and beta != 0:
        total = builders.elementwise([total, scaled(converted(bias, wide), beta)], wide, arith.addf)
    return converted(total, element)


def wrapping_matmul(lhs: ir.Value, rhs: ir.Value) -> ir.Value:
    """A matmul of integers in their own type. The sum wraps, so their sign makes no difference."""
    accumulator = "int64" if dtype_of(lhs).itemsize == 8 else "int32"
    total = dialects.int_matmul(lhs, rhs, lhs_signed=True, rhs_signed=True, accumulator=accumulator)
    return converted(total, element_of(lhs))


@replacement(*(f"torch.aten.{name}" for name in ("mm", "bmm", "matmul", "mv", "dot")))
def raise_matmul(op: ir.OpView) -> list[ir.Value] | Declined:
    element = _common_element(op, 2)
    if isinstance(element, ir.FloatType):
        return [dialects.matmul(*map(to_builtin, op.operands))]
    if isinstance(element, ir.IntegerType) and element.width > 1:
        return [wrapping_matmul(*map(to_builtin, op.operands))]
    return Declined("the operands are not real tensors of known rank and one dtype")


@replacement("torch.aten.linear")
def raise_linear(op: ir.OpView) -> list[ir.Value] | Declined:
    if not isinstance(_common_element(op, 3), ir.FloatType):
        return _NOT_FLOATS
    x, weight, bias = to_builtin(op.operands[0]), to_builtin(op.operands[1]), _optional(op.operands[2])
    total = dialects.matmul(
        x, weight, transpose_rhs=weight.type.rank > 1, dtype=_sum_type(x, bias is not None)
    )
    return [_finish(total, bias, element_of(x))]


@replacement("torch.aten.addmm", "torch.aten.baddbmm")
def raise_addmm(op: ir.OpView) -> list[ir.Value] | Declined:
    beta, alpha = map(torch_constant, op.operands[3:])
    if UNKNOWN in (alpha, beta):
        return Declined("alpha or beta is not a constant")
    if not isinstance(_common_element(op, 3), ir.FloatType):
        return _NOT_FLOATS
    bias, lhs, rhs = map(to_builtin, op.operands[:3])
    total = dialects.matmul(lhs, rhs, dtype=_sum_type(lhs, True))
    return [_finish(total, bias, element_of(lhs), alpha, beta)]


def _window(settings: dict[str, Any], kernel: Sequence[int], transposed: bool) -> dialects.Window:
    def each(name: str) -> tuple[int, ...]:
        values = settings[name]
        return tuple(values * len(kernel) if len(values) == 1 else values)

    dilations = each("dilation")
    if isinstance(settings["padding"], str):
        totals = [
            d * (k - 1) * (settings["padding"] == "same") for d, k in zip(dilations, kernel, strict=True)
        ]
        low, high = tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)
    else:
        low = high = each("padding")
    extra = each("output_padding") if transposed else ()
    return dialects.Window(each("stride"), dilations, low, high, settings["groups"], transposed, extra)


def _outputs_first(weight: ir.Value, window: dialects.Window) -> ir.Value:
    """From [outputs, inputs / groups, kernel...], or if transposed [inputs, outputs / groups, kernel...]."""
    kernel = range(2, weight.type.rank)
    if not window.transposed:
        return builders.transpose(weight, [0, *kernel, 1])
    if window.groups == 1:
        return builders.transpose(weight, [1, *kernel, 0])
    inputs, *others = weight.type.shape
    grouped = builders.expand(
        weight, [[window.groups, inputs // window.groups], *([size] for size in others)]
    )
    moved = builders.transpose(grouped, [0, 2, *(axis + 1 for axis in kernel), 1])
    return builders.collapse(moved, [[0, 1], *([axis] for axis in range(2, moved.type.rank))])


@replacement(*_CONVOLUTIONS)
def raise_convolution(op: ir.OpView) -> list[ir.Value] | Declined:
    settings = dict(zip(_CONVOLUTIONS[name_of(op)], map(torch_constant, op.operands[3:]), strict=False))
    if UNKNOWN in settings.values():
        return Declined("the window is not constant")
    if not isinstance(_common_element(op, 3), ir.FloatType):
        return _NOT_FLOATS
    weight_shape, _ = unpack(op.operands[1].type) or ((None,), None)
    if None in weight_shape:
        return Declined("the weight's shape is not static")
    x, weight, bias = to_builtin(op.operands[0]), to_builtin(op.operands[1]), _optional(op.operands[2])
    window = _window(
        settings, weight.type.shape[2:], bool(settings.get("transposed", "output_padding" in settings))
    )
    rank = weight.type.rank
    batched = x.type.rank == rank
    if not batched:
        channels, *spatial = builders.sizes(x)
        x = builders.expand(x, [[1, channels], *([size] for size in spatial)])
    x = builders.transpose(x, [0, *range(2, rank), 1])
    total = dialects.conv(x, _outputs_first(weight, window), window, dtype=_sum_type(x, bias is not None))
    result = builders.transpose(_finish(total, bias, element_of(x)), [0, rank - 1, *range(1, rank - 1)])
    if not batched:
        result = builders.collapse(result, [[0, 1], *([axis] for axis in range(2, rank))])
    return [result]


def raise_contractions(module: ir.Module, options: PipelineOptions) -> None:
    apply_patterns(module, [raise_matmul, raise_linear, raise_addmm, raise_convolution], fold=False)
