"""Ops that are other ops in another spelling. Most occur only in a program that was decomposed already."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from quantir.frontend.torch.rules.table import Rules, aten_op
from quantir.frontend.torch.tracer import Tracer
from quantir.torch_internals import OpOverload

aten = torch.ops.aten
rules = Rules("Other spellings")


@rules.each("detach_copy select_copy.int slice_copy.Tensor split_copy.Tensor _reshape_copy")
def copy_of_view(op: OpOverload, t: Tracer, *arguments: Any) -> Any:
    return aten_op(str(op).replace("._", ".").replace("_copy", ""))(*arguments)


@rules.each("_cdist_forward _pdist_forward _logcumsumexp")
def kernel_of_composite(op: OpOverload, t: Tracer, *arguments: Any) -> Any:
    return aten_op(str(op).replace("._", ".").replace("_forward", ""))(*arguments)


@rules("aten._embedding_bag", "aten._embedding_bag_forward_only")
def embedding_bag(t: Tracer, *arguments: Any) -> Any:
    """Here a padding index of -1 stands for none."""
    *others, padding = arguments
    return t.call(aten.embedding_bag.padding_idx, [*others, None if padding < 0 else padding], {})


@rules("aten._trilinear")
def trilinear(t: Tracer, *arguments: Any) -> Tensor:
    """Each of three operands lists the axes that it lacks."""
    operands, missing, summed = arguments[:3], arguments[3:6], arguments[6]
    rank = operands[0].ndim + len(missing[0])

    def others(axes: list[int]) -> list[int]:
        return [axis for axis in range(rank) if axis not in axes and axis - rank not in axes]

    subscripts = [each for x, axes in zip(operands, missing, strict=True) for each in (x, others(axes))]
    return torch.einsum(*subscripts, others(summed))


@rules("aten.conv_tbc")
def convolve_time_first(t: Tracer, x: Tensor, weight: Tensor, bias: Tensor, padding: int) -> Tensor:
    return F.conv1d(x.permute(1, 2, 0), weight.permute(2, 1, 0), bias, padding=padding).permute(2, 0, 1)


@rules("aten.vander")
def vandermonde(t: Tracer, x: Tensor, count: int | None, is_increasing: bool) -> Tensor:
    """Its decomposition writes to views."""
    powers = torch.where(torch.arange(x.shape[0] if count is None else count) > 0, x[:, None], 1).cumprod(1)
    return powers if is_increasing else powers.flip(1)
