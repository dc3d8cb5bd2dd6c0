"""Arguments and results that PyTorch's own decompositions, or a shorter rule, would get wrong."""

import pytest
import torch
import torch.nn.functional as F

from e2e_tests.builders import randn
from test.frontend.torch.eager import assert_like_eager

MODES = [("nearest", 1), ("nearest", 2), ("nearest", 3), ("nearest-exact", 1), ("nearest-exact", 2)]
MODES += [("nearest-exact", 3), ("linear", 1), ("bicubic", 2), ("trilinear", 3)]


@pytest.mark.parametrize(
    ("mode", "rank"), [("bilinear", 2), *(pytest.param(*each, marks=pytest.mark.slow) for each in MODES)]
)
def test_interpolation_by_a_factor_that_keeps_or_just_doubles_a_size(mode, rank):
    factors = [1.13, 2.13, (1.13, 1.13, 2.13)[-rank:]]

    def function(x):
        return {str(factor): F.interpolate(x, scale_factor=factor, mode=mode) for factor in factors}

    assert_like_eager(function, randn(1, 2, *(6, 5, 7)[-rank:]), rtol=1e-5, atol=1e-5)


def test_embedding_bag_returns_the_bags_and_their_sizes():
    inputs = randn(5, 3), torch.tensor([0, 1, 2, 4]), torch.tensor([0, 3])
    assert_like_eager(lambda *operands: torch.embedding_bag(*operands, mode=1)[:3], *inputs, atol=1e-6)


@pytest.mark.slow
def test_the_value_to_write_may_be_known_only_at_run_time():
    def function(x, i):
        return x.index_fill(0, i, x[0, 0]), x.scatter(1, i[None], x.max().item())

    assert_like_eager(function, randn(3, 3), torch.tensor([2, 0]))


@pytest.mark.slow
def test_searchsorted_reads_its_sorter():
    def function(sequence, x):
        return torch.searchsorted(sequence, x, sorter=sequence.argsort(), side="right")

    assert_like_eager(function, randn(2, 7), randn(2, 3, seed=1))
