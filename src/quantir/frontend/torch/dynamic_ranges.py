"""How the dynamically quantized layers of `torch.ao` choose their parameters from each input."""

from __future__ import annotations

import torch
from torch import Tensor

_SMALLEST_SCALE = 6.1e-5


def _step(least: Tensor, most: Tensor, count: int) -> Tensor:
    """`(most - least) / count`, rounded once, as eager mode gets it from float64, which some GPUs lack.

    `count` is one less than a power of two, so the remainder of the division is exact.
    """
    larger, smaller = torch.maximum(most, -least), torch.minimum(most, -least)
    span = larger + smaller
    step, lost = span / count, smaller - (span - larger)
    return step + ((span - (count + 1) * step + step) + lost) / count


def choose_parameters(x: Tensor, low: int, high: int) -> tuple[Tensor, Tensor]:
    """The scale and the zero point, which passes through the codes' dtype to record its range."""
    least, most = x.amin().clamp(max=0), x.amax().clamp(min=0)
    scale = _step(least, most, high - low)
    is_empty = scale.reciprocal().isinf()
    zero_point = (low - torch.where(is_empty, 0, least / (most - least)) * (high - low)).round()
    scale = torch.where(is_empty, 0.1, scale).clamp(min=_SMALLEST_SCALE)
    return scale, zero_point.clamp(low, high).to(torch.int8 if low else torch.uint8)


def quantized_by_its_range(x: Tensor, highest: int) -> Tensor:
    """`x` as a dynamic linear or recurrent layer sees it, with codes from 0 to `highest`."""
    scale, zero_point = choose_parameters(x, 0, highest)
    codes = torch.ops.quantir.int_repr(x, scale, zero_point, None, torch.uint8)
    return torch.ops.quantized_decomposed.dequantize_per_tensor(codes, scale, zero_point, 0, 255, torch.uint8)
