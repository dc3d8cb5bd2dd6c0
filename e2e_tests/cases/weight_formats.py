"""Weights with offsets, tables of values, nested scales, and codes that straddle bytes."""

import torch

from quantir.arithmetic.formats import FORMATS
from quantir.frontend.huggingface.layers import QuantizedEmbedding

from ..builders import randn
from ..framework import FLOAT_SUMS, case
from ..random_weights import random_linear


@case(allowance=FLOAT_SUMS)
def nested_scales_and_offsets():
    """Q4_K's 6-bit scales and offsets each have a scale of their own."""
    return random_linear(FORMATS["Q4_K"], (20, 512)), (randn(1, 512),)


@case(allowance=FLOAT_SUMS)
def five_bit_codes():
    """Some of Q5_0's codes lie in two words once they are packed."""
    return random_linear(FORMATS["Q5_0"], (20, 96)), (randn(5, 96),)


@case(allowance=FLOAT_SUMS)
def tables_in_blocks_that_cross_rows():
    """Nested NF4 looks up its codes and its scales, in blocks that ignore the ends of rows."""
    return random_linear(FORMATS["NF4, nested"], (200, 96)), (randn(5, 96),)


@case(bitwise=True)
def rows_of_a_packed_table():
    """An embedding in Q6_K widens only the rows that it looks up."""
    weight = random_linear(FORMATS["Q6_K"], (70, 256)).narrow_weight
    return QuantizedEmbedding(torch.nn.Embedding(70, 256), weight), (torch.tensor([[69, 0, 3], [3, 41, 8]]),)
