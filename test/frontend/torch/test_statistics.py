"""Histograms, quantiles, segments and losses, in the cases that OpInfo's samples leave out."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import quantir
from e2e_tests.builders import randn
from test.frontend.torch.eager import assert_like_eager, compiled_from


def test_histograms_and_quantiles_of_any_length():
    def function(x):
        return x.histc(7, -1, 2), x.histc(4), x.quantile(torch.tensor([0, 0.3, 1])), x.nonzero_static(size=5)

    compiled = compiled_from(function, randn(9), dynamic_shapes=(({0: Dim.DYNAMIC},),))
    for x in randn(200), torch.ones(3), torch.arange(-4.0, 9) / 4:
        torch.testing.assert_close(compiled(x), function(x))
    with pytest.raises(quantir.Error, match="range is not finite"):
        compiled(torch.tensor([0, math.inf]))


@pytest.mark.slow
def test_values_on_an_edge_or_not_finite():
    def function(x):
        return {"histc": x.histc(10, 0, 1), "histogram": x.histogram(8, range=(0, 2))}

    assert_like_eager(function, torch.cat([torch.arange(-3, 44) / 20, torch.tensor([math.nan, math.inf])]))


@pytest.mark.slow
@pytest.mark.parametrize("function", [torch.quantile, torch.nanquantile])
def test_quantiles_with_nan_and_between_two_ranks(function):
    def each(x, q):
        methods = "linear", "lower", "higher", "midpoint", "nearest"
        return {method: function(x, q, 1, interpolation=method) for method in methods}

    x = randn(3, 11)
    x[1, 4] = x[2] = math.nan
    assert_like_eager(each, x, torch.arange(21) / 20, atol=1e-6)


@pytest.mark.slow
def test_empty_segments():
    def function(x, lengths):
        return {
            f"{kind} {initial}": torch.segment_reduce(x, kind, lengths=lengths, initial=initial)
            for kind in ("sum", "mean", "prod", "max", "min")
            for initial in (None, 0.5)
        }

    x = randn(6, 2)
    x[5, 0] = math.nan
    assert_like_eager(function, x, torch.tensor([0, 2, 0, 3, 1, 0]), atol=1e-6)


@pytest.mark.slow
def test_fractional_pooling_of_volumes_with_ties_and_nan():
    def function(x, phases):
        return torch.ops.aten.fractional_max_pool3d(x, [2, 3, 2], [3, 1, 4], phases)

    x = randn(2, 2, 7, 5, 9).round()
    x[0, 0, :2, -2] = math.nan
    assert_like_eager(function, x, randn(2, 2, 3).sigmoid())


@pytest.mark.slow
def test_ctc_loss_with_repeated_empty_and_impossible_targets():
    def function(x, targets, joined, frames, lengths):
        return {
            "padded": F.ctc_loss(x, targets, frames, lengths, reduction="none"),
            "joined": F.ctc_loss(x, joined - 1, frames, lengths, blank=4, zero_infinity=True),
            "single": F.ctc_loss(x[:, 0], targets[0], frames[0], lengths[0], reduction="none"),
            "numbers": F.ctc_loss(x, targets, (9, 8, 7, 9), (1, 2, 0, 3), reduction="sum"),
        }

    targets = torch.tensor([[1, 1, 3, 2], [4, 2, -1, -1], [0, 0, 0, 0], [2, 2, 2, 0]])
    frames, lengths = torch.tensor([[9, 6, 4, 3], [4, 2, 0, 3]])
    inputs = randn(9, 4, 5).log_softmax(-1), targets, targets[targets > 0], frames, lengths
    assert_like_eager(function, *inputs, rtol=1e-5)
