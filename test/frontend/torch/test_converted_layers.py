"""Layers of a model that `torch.ao.quantization` converted give eager mode's codes, ties included."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao.nn import quantized as nnq

from e2e_tests.builders import near_halves, randn
from test.frontend.torch.eager import assert_like_eager

pytestmark = pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
slow = pytest.mark.slow


class Converted(nn.Module):
    def __init__(self, layers, scale, zero_point):
        super().__init__()
        self.layers, self.quantize = layers, nnq.Quantize(scale, zero_point, torch.quint8)

    def forward(self, x):
        codes = self.quantize(x)
        return {name: layer(codes).dequantize() for name, layer in self.layers.items()}


def test_the_input_is_quantized_as_in_eager_mode_near_ties():
    assert_like_eager(Converted({"codes": nn.Identity()}, 0.1, 127), near_halves(0.1))


def test_an_average_pool_rounds_ties_with_an_odd_zero_point():
    assert_like_eager(Converted({"pool": nn.AvgPool2d(2)}, 0.125, 3), 4 * randn(1, 8, 4, 4).abs())


LAYERS = {
    "padded_average": nn.AvgPool2d(2, 1, 1, count_include_pad=False),
    "average_of_nine": nn.AvgPool2d(3, 1, 1),
    "average_in_3d": lambda x: F.avg_pool3d(x.unsqueeze(2), (1, 2, 2)),
    "average_in_1d": lambda x: F.avg_pool1d(x.flatten(2), 2),
    "adaptive_average": nn.AdaptiveAvgPool2d(2),
    "global_average": nn.AdaptiveAvgPool2d(1),
    "mean": lambda x: x.mean(-1),
    "bilinear": nn.Upsample(scale_factor=2, mode="bilinear"),
    "nearest": nn.Upsample(scale_factor=2),
    "max_pool": nn.MaxPool2d(2),
    "relu6": nnq.ReLU6(),
    "hardtanh": nn.Hardtanh(0.3125, 1.4375),
    "pad": lambda x: F.pad(x, (1, 1), value=0.3125),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "hardsigmoid": F.hardsigmoid,
    "add": lambda x: torch.ops.quantized.add(x, x.transpose(2, 3).contiguous(), 0.25, 5),
    "mul": lambda x: torch.ops.quantized.mul(x, x, 0.25, 5),
    "cat": lambda x: torch.ops.quantized.cat([x, x], 1, 0.25, 5),
    "plain_cat": lambda x: torch.cat([torch.ops.quantized.mul(x, x, 0.25, 5), x]),
    "leaky_relu": lambda x: torch.ops.quantized.leaky_relu(x, 0.5, False, 0.25, 5),
    "hardswish": lambda x: torch.ops.quantized.hardswish(x, 0.25, 5),
}


@slow
@pytest.mark.parametrize("zero_point", [33, 34])
def test_layers_without_weights_round_as_in_eager_mode(zero_point):
    assert_like_eager(Converted(LAYERS, 0.125, zero_point), 2 * randn(2, 32, 4, 4))
