"""A table that is also a matmul's weight is stored once."""

import numpy as np
import pytest
import torch
from torch import nn

import quantir
from quantir.arithmetic.formats import FORMATS
from quantir.frontend.huggingface.activations import BLOCK_INT8
from quantir.frontend.huggingface.layers import QuantizedEmbedding, QuantizedLinear
from quantir.frontend.huggingface.weights import NarrowWeight
from test.weight_formats import random_weight

SHAPE = (200, 512)
TOKENS = torch.tensor([199, 0, 17, 64, 17])
QUICK = [("Q4_0", BLOCK_INT8), ("Q6_K", None), ("bfloat16", None)]
ALL = [(name, inputs) for name in (*FORMATS, "float32", "bfloat16") for inputs in (None, BLOCK_INT8)]


class Tied(nn.Module):
    def __init__(self, table, weight, inputs):
        super().__init__()
        self.embedding = QuantizedEmbedding(nn.Embedding(*SHAPE), table)
        self.head = QuantizedLinear(weight, None, inputs)

    def forward(self, tokens, x):
        return self.embedding(tokens), self.head(x)


def weight_of(name):
    if name in FORMATS:
        return random_weight(FORMATS[name], SHAPE)
    values = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0)).to(getattr(torch, name))
    return NarrowWeight(values), values.float().numpy()


@pytest.mark.parametrize(
    ("name", "inputs"),
    [each if each in QUICK else pytest.param(*each, marks=pytest.mark.slow) for each in ALL],
    ids=lambda each: "int8" if each is BLOCK_INT8 else None,
)
def test_an_embedding_reads_the_packed_head(name, inputs):
    (weight, values), x = weight_of(name), torch.ones(1, SHAPE[1])
    model = Tied(weight, weight, inputs)
    tied, head = (
        quantir.compile(model, (TOKENS, x), cache=False),
        quantir.compile(model.head, (x,), cache=False),
    )
    rows, logits = tied(TOKENS, x)
    np.testing.assert_array_equal(rows, values[TOKENS])
    assert torch.equal(logits, head(x))
    assert tied.program.weights.size <= head.program.weights.size + 2048
    with pytest.raises(quantir.InputError, match="out of range"):
        tied(TOKENS + 1, x)


def test_a_table_that_differs_in_one_element_is_kept():
    (weight, values), x = weight_of("float32"), torch.ones(1, SHAPE[1])
    table = NarrowWeight(torch.tensor(values))
    table.codes[199, 500] = 7
    rows, _ = quantir.compile(Tied(table, weight, None), (TOKENS, x), cache=False)(TOKENS, x)
    assert torch.equal(rows, table.codes[TOKENS])
