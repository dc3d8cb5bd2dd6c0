"""Quantized embedding tables give eager mode's rows and sums, and stay narrow."""

import pytest
import torch
from torch import nn
from torch.ao import quantization as ao
from torch.ao.nn import quantized as nnq
from torch.export import Dim

import quantir
from e2e_tests.builders import Fn
from test.frontend.torch.converted.models import Calling
from test.frontend.torch.eager import assert_like_eager, compiled_from

slow = pytest.mark.slow
ops = torch.ops.quantized
QCONFIGS = {8: ao.float_qparams_weight_only_qconfig, 4: ao.float_qparams_weight_only_qconfig_4bit}


def converted(table, bits):
    table.qconfig = QCONFIGS[bits]
    return ao.convert(ao.prepare(nn.Sequential(table).eval()))[0]


@pytest.mark.parametrize("bits", QCONFIGS)
def test_bags_may_be_empty_and_weighted_and_of_any_size(bits):
    model = Calling(
        nn.Module.__call__, converted(nn.EmbeddingBag(20, 16, mode="sum", include_last_offset=True), bits)
    )
    inputs = torch.randint(20, (12,)), torch.tensor([0, 3, 3, 12]), torch.randn(12)
    compiled = compiled_from(model, *inputs, dynamic_shapes=(({0: Dim.DYNAMIC},) * 3,))
    for each in (inputs, (torch.tensor([19, 0]), torch.tensor([0, 1, 2]), torch.ones(2))):
        torch.testing.assert_close(compiled(*each), model(*each))
    with pytest.raises(quantir.InputError):
        compiled(torch.tensor([20, 0]), torch.tensor([0, 1, 2]), torch.ones(2))


def test_a_four_bit_embedding_looks_up_its_rows():
    """`convert` forgets to tell the module its dtype, and eager mode then misreads the table as bytes."""
    table, rows = converted(nn.Embedding(20, 16), 4), torch.randint(20, (3, 4))
    told = nnq.Embedding(20, 16, dtype=torch.quint4x2)
    told.set_weight(table.weight())
    for each in (table, told):
        assert torch.equal(compiled_from(each, rows)(rows), told(rows))


@slow
@pytest.mark.parametrize("name", ["byte", "4bit", "2bit"])
def test_tables_whose_rows_hold_their_parameters(name):
    def forward(m, rows, offsets):
        bags = getattr(ops, f"embedding_bag_{name}_rowwise_offsets")
        pruned = bags(m.table, rows, offsets, pruned_weights=True, compressed_indices_mapping=m.mapping)
        return {
            "whole": bags(m.table, rows, offsets),
            "pruned": pruned,
            "matrix": bags(m.table, rows.view(4, 3)),
        }

    table = getattr(ops, f"embedding_bag_{name}_prepack")(torch.randn(20, 16))
    model = Fn(forward, table=table, mapping=torch.randint(-4, 20, (20,)).clamp(min=-1).int())
    assert_like_eager(model, torch.randint(20, (12,)).int(), torch.tensor([0, 3, 3, 7]).int(), atol=1e-5)


@pytest.mark.parametrize("layer", [nn.Embedding, pytest.param(nn.EmbeddingBag, marks=slow)])
@pytest.mark.parametrize("bits", [4, pytest.param(8, marks=slow)])
def test_a_table_stays_narrow(layer, bits, tmp_path):
    compiled_from(converted(layer(2048, 512), bits), torch.randint(2048, (3, 4))).save(
        tmp_path / "table.quantir"
    )
    assert (tmp_path / "table.quantir").stat().st_size < 1.2 * 2048 * 512 * bits / 8
