"""Ops that only a decomposed program or an uncommon layer holds."""

import pytest
import torch
import torch.nn.functional as F

import quantir
from e2e_tests.builders import randn
from test.frontend.torch.eager import assert_like_eager, compiled_from, module_of


@pytest.mark.slow
def test_a_program_in_core_aten():
    def function(x, weight, positions):
        bags = F.embedding_bag(positions, x), F.embedding_bag(positions, x, padding_idx=-1)
        return torch.cdist(x, x * 2), F.pdist(x), F.bilinear(x, x, weight), x[:3].det(), *bags

    inputs = randn(5, 3), randn(2, 3, 3), torch.tensor([[1, 2], [0, 4]])
    program = torch.export.export(module_of(function), inputs).run_decompositions()
    torch.testing.assert_close(quantir.compile(program, cache=False)(*inputs), function(*inputs))


@pytest.mark.slow
def test_uncommon_layers():
    def function(x, weight):
        return {
            "tbc": torch.conv_tbc(x, weight, weight[0, 0], 1),
            "copies": (torch.select_copy(x, 0, 1), torch.slice_copy(x, 0, 1, 3), *torch.split_copy(x, 2)),
            "vander": (torch.vander(x[0, 0]), torch.vander(x[0, 0].int(), 5, increasing=True)),
        }

    assert_like_eager(function, randn(5, 2, 3), randn(3, 3, 4), atol=1e-5)


@pytest.mark.slow
def test_grouped_matmul_with_empty_groups():
    def function(x, weights, ends):
        return F.grouped_mm(x, weights, offs=ends.int())

    operands = randn(9, 16).bfloat16(), randn(4, 16, 8).bfloat16()
    compiled = compiled_from(function, *operands, torch.tensor([1, 2, 3, 9]))
    for ends in torch.tensor([[0, 4, 4, 9], [9, 9, 9, 9], [2, 3, 8, 9]]):
        torch.testing.assert_close(compiled(*operands, ends), function(*operands, ends))
    with pytest.raises(quantir.Error, match="offsets must ascend"):
        compiled(*operands, torch.tensor([3, 2, 5, 10]))


def test_growing_a_tensor_that_is_stored_in_another_order_is_refused():
    with pytest.raises(quantir.UnsupportedError, match="not contiguous"):
        compiled_from(lambda x: x.t().clone().resize_(5, 2), randn(3, 2))
