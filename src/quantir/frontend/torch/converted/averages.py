"""Average pooling, means and bilinear resizing, which work on codes.

A quarter of the means of four codes are ties, so each function here rounds as eager mode's kernel does. Which
kernel that is depends on the layout, the engine and the width of the CPU's vectors.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from quantir.frontend.torch.converted.tensors import Quantized, as_channels_last, requantize
from quantir.frontend.torch.schemas import bind

_VECTOR_LANES = {"AVX2": 8, "AVX512": 16}

Function = Callable[..., Tensor]


def _centred(x: Quantized) -> Tensor:
    """The codes less the zero point. Their sums are exact, so a tie stays one."""
    return x.codes.float() - x.zero_point


def _result(x: Quantized, centred: Tensor, channels_last: bool) -> Quantized:
    value = as_channels_last(centred) if channels_last else centred.contiguous()
    return requantize(value * x.scale, x.scale, x.zero_point, x.dtype)


def _shifted_first(x: Quantized, mean: Tensor) -> Tensor:
    return (mean + x.zero_point).round() - x.zero_point


def _by_channel(rank: int, vector: Tensor, scalar: Tensor) -> Tensor:
    """`vector` in the channels that fill whole vectors, and `scalar` in the rest."""
    channels = vector.shape[-1 - rank]
    lanes = _VECTOR_LANES.get(torch.backends.cpu.get_cpu_capability())
    count = channels - channels % lanes if lanes else 0
    if count in (0, channels):
        return vector if count else scalar
    return torch.where((torch.arange(channels) < count).reshape(-1, *[1] * rank), vector, scalar)


def _uses_qnnpack(x: Quantized) -> bool:
    return torch.backends.quantized.engine == "qnnpack" and x.dtype == torch.quint8


def _as_qnnpack(x: Quantized, totals: Tensor, counts: Tensor) -> Quantized:
    return _result(x, (totals * (torch.full((), x.scale) / (x.scale * counts))).round(), x.channels_last)


def average_pool(rank: int, _function: Function, x: Quantized, *args: Any, **kwargs: Any) -> Quantized:
    settings = bind(getattr(torch.ops.aten, f"avg_pool{rank}d").default, (x, *args), kwargs)[1:]
    if rank == 1:
        kernel, stride, padding = ([n] if isinstance(n, int) else n for n in settings[:3])
        window = [1, *kernel], [1, *(stride or kernel)], [0, *padding]
        pooled = average_pool(2, F.avg_pool2d, x.holding(x.data.unsqueeze(-2)), *window, *settings[3:])
        return x.holding(pooled.data.squeeze(-2))
    pool, centred = getattr(F, f"avg_pool{rank}d"), _centred(x)
    ones = torch.ones(1, *x.shape[-rank:])
    totals, inside = (pool(each, *settings[:-1], 1) for each in (centred, ones))
    counts, is_ceiled = (inside / pool(ones, *settings)).round(), settings[3]
    if rank == 2 and _uses_qnnpack(x) and not is_ceiled:
        return _as_qnnpack(x, totals, counts)
    multiplier = 1 / counts
    scalar = _shifted_first(x, totals * (1 / (1 / multiplier)))
    if rank == 3 or x.channels_last:
        return _result(x, _by_channel(rank, (totals * multiplier).round(), scalar), channels_last=True)
    return _result(x, scalar, channels_last=False)


def _window_sizes(size: int, count: int, trailing: int) -> Tensor:
    starts = torch.arange(count) * size
    sizes = (starts + size + count - 1) // count - starts // count
    return sizes.float().reshape(-1, *[1] * trailing)


def adaptive_average_pool(
    rank: int, function: Function, x: Quantized, *args: Any, **kwargs: Any
) -> Quantized:
    mean = function(_centred(x), *args, **kwargs)
    axes = list(zip(x.shape[-rank:], mean.shape[-rank:], range(rank - 1, -1, -1), strict=True))
    counts = multiplier = torch.ones(())
    for sizes in (_window_sizes(*axis) for axis in axes):
        counts, multiplier = counts * sizes, multiplier / sizes
    totals = (mean * counts).round()
    if rank < 3 and _uses_qnnpack(x) and all(size % count == 0 for size, count, _ in axes):
        return _as_qnnpack(x, totals, counts)
    if not x.channels_last:
        codes = ((totals + x.zero_point * counts) * multiplier).round()
        return _result(x, codes - x.zero_point, channels_last=False)
    multiplier = 1 / (1 / (1 / counts))
    head = multiplier.bfloat16().float()  # Its product with a total is exact, as in a fused multiply-add.
    fused = ((totals * head + x.zero_point) + totals * (multiplier - head)).round() - x.zero_point
    return _result(x, _by_channel(rank, fused, _shifted_first(x, totals * multiplier)), channels_last=True)


def mean(_function: Function, x: Quantized, dim: Any = None, keepdim: bool = False) -> Quantized:
    """Eager mode adds codes along the last axes of a contiguous tensor, and otherwise real numbers."""
    axes = sorted(axis % x.ndim for axis in ([dim] if isinstance(dim, int) else dim or range(x.ndim)))
    if _uses_qnnpack(x) and x.ndim == 4 and axes == [2, 3]:
        return _as_qnnpack(x, _centred(x).sum(axes, keepdim), torch.full((), x.shape[2] * x.shape[3]).float())
    if axes[0] + len(axes) == x.ndim and x.data.is_contiguous():
        return _result(x, _shifted_first(x, _centred(x).mean(axes, keepdim)), channels_last=False)
    return x.rounding(x.value.mean(axes, keepdim))


def resize(function: Function, x: Quantized, *args: Any, **kwargs: Any) -> Quantized:
    if kwargs.get("mode", "").startswith("nearest"):
        return x.holding(function(x.value, *args, **kwargs))
    codes = function(x.codes.float(), *args, **kwargs).round()
    if kwargs.get("mode") == "area":
        rank = x.ndim - 2
        return adaptive_average_pool(rank, getattr(F, f"adaptive_avg_pool{rank}d"), x, codes.shape[2:])
    return _result(x, codes - x.zero_point, x.channels_last)
