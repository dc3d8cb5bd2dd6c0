"""Sampling on grids, and resizing with antialiasing."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from e2e_tests.builders import randn
from test.frontend.torch.eager import assert_like_eager, compiled_from

PADDINGS = ("zeros", "border", "reflection")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "rank"), [("bilinear", 2), ("nearest", 2), ("bicubic", 2), ("bilinear", 3), ("nearest", 3)]
)
def test_grid_sample_far_outside_at_ties_and_at_nan(mode, rank):
    def function(x, grid):
        return {
            f"{padding} {corners}": F.grid_sample(x, grid, mode, padding, corners)
            for padding, corners in itertools.product(PADDINGS, (False, True))
        }

    grid = randn(2, *(1, 8, 9)[-rank:], rank, seed=1) * 2
    grid[1] = (grid[1] * 4).round() / 4
    grid.view(-1)[0] = torch.nan
    assert_like_eager(function, randn(2, 3, *(1, 4, 5)[-rank:]), grid, atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
def test_antialiasing_by_sizes_and_by_factors(mode, dtype):
    options = [{"size": (5, 40)}, {"size": (23, 1)}, {"scale_factor": 0.37}, {"scale_factor": (1.02, 0.5)}]
    options += [] if mode == "lanczos" else [{"size": (7, 33), "align_corners": True}]

    def function(x):
        return {str(each): F.interpolate(x, mode=mode, antialias=True, **each) for each in options}

    image = (randn(2, 3, 23, 31) * 60 + 128).clamp(0, 255).to(dtype)
    assert_like_eager(function, image, atol=1e-3 if dtype.is_floating_point else 0)


def test_antialiasing_of_an_image_of_any_size():
    def function(x):
        return F.interpolate(x, (8, 6), mode="bilinear", antialias=True)

    sizes = {2: Dim.DYNAMIC, 3: Dim.DYNAMIC}
    compiled = compiled_from(function, randn(1, 3, 20, 17), dynamic_shapes=((sizes,),))
    for image in (randn(1, 3, 50, 3), randn(1, 3, 8, 29)):
        torch.testing.assert_close(compiled(image), function(image))
