"""Max pooling whose windows are a fractional step apart, from a phase that each plane is given."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from quantir.frontend.torch.rules.table import Rules
from quantir.frontend.torch.symbols import Size
from quantir.frontend.torch.tracer import Tracer

rules = Rules("Fractional pooling")


def _starts(phase: Tensor, room: Size, count: int) -> Tensor:
    """Where each of `count` windows starts. The last starts at `room`, and ends with the axis."""
    step = torch.scalar_tensor(room, dtype=phase.dtype) / max(count - 1, 1)
    steps, phase = torch.arange(count), phase[..., None]
    return torch.where(steps == count - 1, room, ((steps + phase) * step).long() - (phase * step).long())


@rules("aten.fractional_max_pool2d", "aten.fractional_max_pool3d")
def fractional_max_pool(
    t: Tracer, x: Tensor, kernel: list[int], counts: list[int], phases: Tensor
) -> tuple[Tensor, Tensor]:
    """Eager mode reports the position of the last NaN, or else of the first maximum."""
    rank = len(kernel)
    planes, sizes = x.shape[:-rank], x.shape[-rank:]
    phases = phases[: planes[0]] if len(planes) == 2 else phases[0]
    phases = phases.flip(-1) if rank == 2 else phases  # In two dimensions the width's comes first.
    corners = offsets = torch.zeros((), dtype=torch.int64)
    for axis, (size, width, count) in enumerate(zip(sizes, kernel, counts, strict=True)):
        starts = _starts(phases[..., axis], size - width, count).reshape(*planes, *[1] * axis, count)
        corners, offsets = corners[..., None] * size + starts, offsets[..., None] * size + torch.arange(width)
    places = corners[..., None] + offsets.reshape(-1)
    windows = x.flatten(-rank).gather(-1, places.flatten(len(planes))).reshape(places.shape)
    best = windows.amax(-1)
    order = torch.where(windows == best[..., None], places, math.prod(sizes))
    return best, torch.where(windows.isnan(), -places, order).amin(-1).abs()
