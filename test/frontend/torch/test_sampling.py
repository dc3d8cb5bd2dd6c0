"""Sampling on grids, and resizing with antialiasing."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from e2e_tests.builders import randn
from test.frontend.torch.eager import assert_like_eager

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
