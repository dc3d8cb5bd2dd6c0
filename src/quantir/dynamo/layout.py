"""Compiled code returns row-major tensors. PyTorch code may count on the strides that eager mode gives."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import optimization_hint


def memory_order(tensor: Tensor) -> list[int] | None:
    """The axes from the outermost in memory to the innermost, or None if that is their own order."""
    strides = [optimization_hint(stride) for stride in tensor.stride()]
    spread = [
        stride for stride, size in zip(strides, tensor.shape, strict=True) if optimization_hint(size) > 1
    ]
    if 0 in spread or spread == sorted(spread, reverse=True):
        return None
    return sorted(range(tensor.ndim), key=lambda axis: -strides[axis])


def undo(permuted: Tensor, order: Sequence[int]) -> Tensor:
    """The inverse of `permute(order)`."""
    return permuted.permute([order.index(axis) for axis in range(len(order))])


def laid_out(tensor: Tensor, order: Sequence[int] | None) -> Tensor:
    return tensor if order is None else undo(tensor.permute(*order).contiguous(), order)
