"""Both forms of a transposed convolution, against eager PyTorch. The data are whole, so sums are exact."""

import pytest
import torch
from torch.export import Dim
from torch.nn import functional as F

import quantir

# The input, the weight, and the options.
LAYERS = {
    "vocoder": ((2, 6, 40), (6, 5, 16), {"stride": 8, "padding": 4}),
    "grouped": ((1, 6, 20, 41), (6, 4, 4, 3), {"stride": (2, 1), "dilation": (1, 2), "groups": 2}),
    "cropped_rows": ((1, 3, 40), (3, 4, 4), {"stride": 2, "padding": 7, "output_padding": 1}),
    "ragged_kernel": ((2, 5, 6, 7), (5, 3, 3, 5), {"stride": (2, 3), "padding": 1, "output_padding": (1, 2)}),
    "depthwise": ((1, 9, 11), (9, 1, 3), {"stride": 2, "padding": 1, "output_padding": 1, "groups": 9}),
    "inverse_stft": ((1, 22, 30), (22, 1, 20), {"stride": 5}),
    "dilated": ((1, 4, 5, 6), (4, 3, 3, 2), {"stride": (2, 4), "dilation": (3, 2), "groups": 2}),
    "gaps": (
        (1, 2, 3, 4, 2),
        (2, 3, 1, 2, 3),
        {"stride": (3, 3, 1), "dilation": (1, 1, 3), "output_padding": 2},
    ),
}


class Layer(torch.nn.Module):
    def __init__(self, weight, options, quantized):
        super().__init__()
        self.weight = torch.randint(-60, 60, weight) / 4
        self.bias = torch.arange(weight[1] * options.get("groups", 1)).float()
        self.options, self.quantized = options, quantized

    def forward(self, x):
        weight = self.weight
        if self.quantized:
            channels = torch.arange(weight.shape[1], dtype=torch.int32)
            weight = torch.fake_quantize_per_channel_affine(
                weight, 0.5 ** (channels % 3), channels, 1, -128, 127
            )
            x = torch.fake_quantize_per_tensor_affine(x, 2.0, 100, 0, 255)
        return getattr(F, f"conv_transpose{x.ndim - 2}d")(x, weight, self.bias, **self.options)


@pytest.mark.parametrize(
    ("quantized", "dynamic"),
    [(False, False), (True, True), *(pytest.param(q, not q, marks=pytest.mark.slow) for q in (False, True))],
)
@pytest.mark.parametrize("name", LAYERS)
def test_it_equals_eager(name, quantized, dynamic):
    torch.manual_seed(0)
    shape, weight, options = LAYERS[name]
    layer, x = Layer(weight, options, quantized), torch.randint(-99, 99, shape).float()
    compiled = quantir.compile(layer, (x,), dynamic_shapes=({2: Dim.DYNAMIC},) if dynamic else None)
    assert all(each.integer == quantized for each in compiled.report().contractions)
    for sample in (x, x[:, :, 1:].contiguous())[: 1 + dynamic]:
        torch.testing.assert_close(compiled(sample), layer(sample), rtol=0, atol=0)


def test_an_infinite_input_reaches_only_its_own_window():
    layer, x = Layer((4, 8, 3), {"stride": 2}, False), torch.ones(1, 4, 20)
    x[0, 0, 7] = torch.inf
    torch.testing.assert_close(quantir.compile(layer, (x,))(x), layer(x), equal_nan=True)
