"""Modules from `quantir.quantize` that were pickled before a weight had a format."""

from pathlib import Path

import torch

import quantir


def test_layers_pickled_by_the_first_release_run_and_compile():
    """The file has an input, and an int8, an int4 and an fp8 layer, each with the result that it gave."""
    x, layers = torch.load(Path(__file__).parent / "saved" / "layers-8577197.pt", weights_only=False)
    assert len(layers) == 3
    for layer, result in layers:
        torch.testing.assert_close(layer(x), result)
        torch.testing.assert_close(quantir.compile(layer, (x,), cache=False)(x), result)
