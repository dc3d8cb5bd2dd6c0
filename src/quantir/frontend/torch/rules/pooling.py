"""Pooling. PyTorch itself reduces the one-dimensional forms to these."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from quantir.errors import UnsupportedError
from quantir.frontend.torch.dtypes import compute_dtype
from quantir.frontend.torch.rules.table import Rules
from quantir.frontend.torch.symbols import Size, same
from quantir.frontend.torch.tracer import Tracer
from quantir.torch_internals import OpOverload

aten = torch.ops.aten
rules = Rules("Pooling")

_NEVER = torch.iinfo(torch.int64).max


def _rank(op: OpOverload) -> int:
    return 3 if "3d" in op.name() else 2


def _window(op: OpOverload, kernel: list[int], stride: list[int], *others: list[int]) -> list[list[int]]:
    """The window's settings with one number for each axis. A missing stride is the kernel's size."""
    settings = [
        [values] if isinstance(values, int) else values for values in (kernel, stride or kernel, *others)
    ]
    if not all(isinstance(number, int) for values in settings for number in values):
        raise UnsupportedError("its window has a dynamic size")
    return [values * _rank(op) if len(values) == 1 else values for values in settings]


def _batched(t: Tracer, op: OpOverload, x: Tensor, *settings: Any) -> Tensor:
    if x.ndim == _rank(op) + 2:
        return t.emit(op, x, *settings)
    return t.emit(op, x[None], *settings)[0]


@rules.each("max_pool2d max_pool3d")
def max_pool(op: OpOverload, t: Tracer, x: Tensor, *settings: Any) -> Tensor:
    *window, ceil_mode = settings
    return _batched(t, op, x, *_window(op, *window), ceil_mode)


@rules("aten.max_pool1d")
def max_pool1d(t: Tracer, x: Tensor, *settings: Any) -> Tensor:
    kernel, stride, padding, dilation, ceil_mode = settings
    window = [1, *kernel], [1, *(stride or kernel)], [0, *padding], [1, *dilation]
    return aten.max_pool2d.default(x.unsqueeze(-2), *window, ceil_mode).squeeze(-2)


@rules.each("max_pool2d_with_indices max_pool3d_with_indices")
def max_pool_with_indices(op: OpOverload, t: Tracer, x: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    """The indices are found apart from the values, so they cost nothing when they are not used."""
    *window, ceil_mode = settings
    values = getattr(aten, f"max_pool{_rank(op)}d").default(x, *window, ceil_mode)
    rank, candidates = _rank(op), x
    position, inside = torch.zeros((), dtype=torch.int64), torch.ones((), dtype=torch.bool)
    for axis, (kernel, stride, padding, dilation) in enumerate(zip(*_window(op, *window), strict=True)):
        size, count = x.shape[axis - rank], values.shape[axis - rank]
        at = torch.arange(count)[:, None] * stride - padding + torch.arange(kernel) * dilation
        first = x.ndim - rank + 2 * axis
        candidates = candidates.index_select(first, at.clamp(0, size - 1).flatten()).unflatten(
            first, at.shape
        )
        position = position[..., None, None] * size + at
        inside = inside[..., None, None] & (at >= 0) & (at < size)
    best = values.reshape(*values.shape[:-rank], *(n for size in values.shape[-rank:] for n in (size, 1)))
    order = torch.where(inside, _preference(candidates, best, position), _NEVER)
    return values, order.amin(list(range(-1, -2 * rank, -2))).abs()


def _preference(candidates: Tensor, best: Tensor, position: Tensor) -> Tensor:
    """Least for the position that eager mode reports: the last NaN, negated, or else the first maximum."""
    return torch.where(candidates.isnan(), -position, torch.where(candidates == best, position, _NEVER))


@rules.each("avg_pool2d avg_pool3d")
def avg_pool(op: OpOverload, t: Tracer, x: Tensor, *settings: Any) -> Tensor:
    *_, ceil_mode, counts_padding, divisor = settings

    def pool(part: Tensor, divisor: int | None) -> Tensor:
        return _batched(t, op, part, *_window(op, *settings[:3]), ceil_mode, counts_padding, divisor)

    if x.is_floating_point():
        return pool(x.to(compute_dtype(x.dtype)), divisor).to(x.dtype)
    # Float64 sums each half of an int64 exactly.
    high, low = (pool(half.double(), 1).long() for half in (x.long() >> 32, x.long() & (2**32 - 1)))
    ones = torch.ones_like(x, dtype=torch.float64)
    counts = (pool(ones, 1) / pool(ones, divisor)).round().long()
    return ((high << 32) + low).div(counts, rounding_mode="trunc").to(x.dtype)


@rules.each("adaptive_avg_pool2d _adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool3d")
def adaptive_avg_pool(op: OpOverload, t: Tracer, x: Tensor, counts: list[Size]) -> Tensor:
    rank = _rank(op)
    counts = counts * rank if len(counts) == 1 else counts
    sizes = x.shape[-rank:]
    if all(same(count, 1) for count in counts):
        return x.mean(list(range(-rank, 0)), keepdim=True)
    if all(isinstance(n, int) for n in (*sizes, *counts)) and not any(map(int.__mod__, sizes, counts)):
        return getattr(F, f"avg_pool{rank}d")(x, list(map(int.__floordiv__, sizes, counts)))
    result = x.to(compute_dtype(x.dtype))
    for axis, count in zip(range(-rank, 0), counts, strict=True):
        if not same(count, x.shape[axis]):
            windows, inside = _adaptive_windows(result, axis, count)
            result = (torch.where(inside, windows, 0).sum(-1) / inside.sum(-1)).movedim(-1, axis)
    return result.to(x.dtype)


def _adaptive_windows(x: Tensor, axis: int, count: Size) -> tuple[Tensor, Tensor]:
    """`axis` as two last axes, of `count` windows and their elements, and which elements are real."""
    size, outputs = x.shape[axis], torch.arange(count)[:, None]
    at = outputs * size // count + torch.arange(size // count + 2)
    inside = at < ((outputs + 1) * size + count - 1) // count
    return x.movedim(axis, -1)[..., at.clamp(max=size - 1)], inside


@rules.each("adaptive_max_pool2d adaptive_max_pool3d")
def adaptive_max_pool(op: OpOverload, t: Tracer, x: Tensor, counts: list[Size]) -> tuple[Tensor, Tensor]:
    rank = _rank(op)
    counts = counts * rank if len(counts) == 1 else counts
    positions = torch.arange(math.prod(x.shape[-rank:])).reshape(x.shape[-rank:]).expand(x.shape)
    for axis in range(-1, -rank - 1, -1):
        windows, inside = _adaptive_windows(x, axis, counts[axis])
        windows = torch.where(inside, windows, -torch.inf)
        best = windows.amax(-1)
        order = _preference(windows, best[..., None], _adaptive_windows(positions, axis, counts[axis])[0])
        x, positions = best.movedim(-1, axis), order.amin(-1).abs().movedim(-1, axis)
    return x, positions
