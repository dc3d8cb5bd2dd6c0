"""Sampling images and volumes at points that a tensor holds."""

from __future__ import annotations

from typing import Final

import torch
from torch import Tensor

from quantir.frontend.torch.rules.table import Rules
from quantir.frontend.torch.tracer import Tracer
from quantir.graph.grids import Sampling, grid_sample

rules = Rules("Sampling on a grid")

_MODES: Final = ("linear", "nearest", "cubic")
_PADDINGS: Final = ("zeros", "border", "reflection")


@rules("aten.grid_sampler_2d", "aten.grid_sampler_3d")
def sample(t: Tracer, x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    """Eager mode's two kernels each have their own way with a point that is not finite."""
    sampling = Sampling(_MODES[mode], _PADDINGS[padding], align_corners)
    if x.ndim == 5 and sampling.padding != "zeros":
        grid = torch.where(grid.isnan(), 1, grid)
    result = t.build((*x.shape[:2], *grid.shape[1:-1]), grid_sample, x, grid, sampling)
    if x.ndim == 4 and sampling.padding == "zeros" and sampling.mode != "nearest":
        is_finite = grid[..., 0].isfinite() & grid[..., 1].isfinite()
        return torch.where(is_finite[:, None], result, torch.nan)
    return result
