"""Pooling. PyTorch itself reduces the one-dimensional forms to these."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from quantir.errors import UnsupportedError
from quantir.frontend.torch.rules.table import Rules
from quantir.frontend.torch.schemas import leaves_of
from quantir.frontend.torch.symbols import Size
from quantir.frontend.torch.tracer import Tracer
from quantir.graph import pooling
from quantir.graph.pooling import Axis
from quantir.torch_internals import OpOverload

aten = torch.ops.aten
rules = Rules("Pooling")

_NEVER = torch.iinfo(torch.int64).max


def _rank(op: OpOverload) -> int:
    return 3 if "3d" in op.name() else 2


def _axes(t: Tracer, op: OpOverload, x: Tensor, window: Sequence[Any], ceil_mode: bool) -> list[list[Axis]]:
    if not all(isinstance(number, int) for number in leaves_of(window)):
        raise UnsupportedError("its window has a dynamic size")
    kernel, stride, padding, dilation = window
    sizes = t.for_builder(x.shape[-_rank(op) :])
    return pooling.torch_axes(sizes, kernel, stride, padding, dilation, ceil_mode)


@rules.each("max_pool2d max_pool3d")
def max_pool(op: OpOverload, t: Tracer, x: Tensor, *settings: Any) -> Tensor:
    *window, ceil_mode = settings
    _, axes = _axes(t, op, x, window, ceil_mode)
    return t.build(t.infer(op, x, *settings).shape, pooling.pool, "maximum", x, axes)


@rules("aten.max_pool1d")
def max_pool1d(t: Tracer, x: Tensor, *settings: Any) -> Tensor:
    kernel, stride, padding, dilation, ceil_mode = settings
    window = [1, *kernel], [1, *(stride or kernel)], [0, *padding], [1, *dilation]
    return aten.max_pool2d.default(x.unsqueeze(-2), *window, ceil_mode).squeeze(-2)


@rules.each("max_pool2d_with_indices max_pool3d_with_indices")
def max_pool_with_indices(op: OpOverload, t: Tracer, x: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    """The indices are found apart from the values, so they cost nothing when they are not used."""
    *window, ceil_mode = settings
    values = getattr(aten, f"max_pool{_rank(op)}d").default(x, *settings)
    axes = _axes(t, op, x, window, ceil_mode)[1]
    return values, t.build(values.shape, pooling.positions_of_maxima, x, values, axes, True)


@rules.each("avg_pool2d avg_pool3d")
def avg_pool(op: OpOverload, t: Tracer, x: Tensor, *settings: Any) -> Tensor:
    *window, ceil_mode, counts_padding, divisor = settings
    shape, (given, padded) = t.infer(op, x, *settings).shape, _axes(t, op, x, [*window, 1], ceil_mode)
    counts = t.g.constant(divisor) if divisor else pooling.window_sizes(t.g, given, padded, counts_padding)
    return t.build(shape, pooling.average_pool, x, padded, counts)


@rules.each("adaptive_avg_pool2d _adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool3d")
def adaptive_avg_pool(op: OpOverload, t: Tracer, x: Tensor, counts: list[Size]) -> Tensor:
    rank = _rank(op)
    counts = counts * rank if len(counts) == 1 else counts
    return t.build((*x.shape[:-rank], *counts), pooling.adaptive_average, x, counts)


@rules.each("adaptive_max_pool2d adaptive_max_pool3d")
def adaptive_max_pool(op: OpOverload, t: Tracer, x: Tensor, counts: list[Size]) -> tuple[Tensor, Tensor]:
    """Eager mode reports the position of the last NaN, or else of the first maximum."""
    rank = _rank(op)
    counts = counts * rank if len(counts) == 1 else counts
    positions = torch.arange(math.prod(x.shape[-rank:])).reshape(x.shape[-rank:]).expand(x.shape)
    for axis in range(-1, -rank - 1, -1):
        size, count = x.shape[axis], counts[axis]
        at = t.traced(
            pooling.adaptive_windows(t.g, *t.for_builder([size, count]))[0], (count, size // count + 2)
        )
        windows, places = (each.movedim(axis, -1)[..., at] for each in (x, positions))
        best = windows.amax(-1)
        order = torch.where(windows.isnan(), -places, torch.where(windows == best[..., None], places, _NEVER))
        x, positions = best.movedim(-1, axis), order.amin(-1).abs().movedim(-1, axis)
    return x, positions
