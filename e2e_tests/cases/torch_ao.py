"""Models that `torch.ao.quantization` converted, which hold packed weights and pass quantized tensors."""

import copy

import torch
from torch import nn
from torch.ao import quantization as ao

from ..builders import randn, seeded
from ..framework import FLOAT_SUMS, WHOLE_MODEL, Example, case


class _Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.quant, self.dequant, self.sum = ao.QuantStub(), ao.DeQuantStub(), nn.quantized.FloatFunctional()
        self.stem, self.relu, self.pool = nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)
        self.depthwise, self.swish = nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Hardswish()
        self.average, self.linear = nn.AdaptiveAvgPool2d(2), nn.Linear(32, 40)

    def forward(self, x):
        x = self.pool(self.relu(self.stem(self.quant(x))))
        x = self.sum.add_relu(x, self.swish(self.depthwise(x)))
        return self.dequant(self.linear(torch.flatten(self.average(x), 1)))


@case(integer=True, allowance=WHOLE_MODEL)
def ao_static_eager_mode():
    """A network from `prepare` and `convert`, with fused layers, pooling and a quantized sum."""
    net, x = seeded(_Residual()), randn(4, 3, 8, 8)
    model = ao.fuse_modules(net, [["stem", "relu"]])
    model.qconfig = ao.get_default_qconfig("x86")
    model = ao.prepare(model)
    model(x)
    return Example(ao.convert(model), (x,), float_model=net)


@case(integer=True, allowance=WHOLE_MODEL)
def ao_static_fx_mode():
    """A graph from `prepare_fx` and `convert_fx`."""
    from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx

    layers = nn.Conv1d(3, 8, 3), nn.ReLU6(), nn.Flatten(), nn.Linear(48, 32), nn.LayerNorm(32), nn.Sigmoid()
    net, x = seeded(nn.Sequential(*layers)), randn(8, 3, 8)
    model = prepare_fx(copy.deepcopy(net), ao.get_default_qconfig_mapping("x86"), (x,))
    model(x)
    return Example(convert_fx(model), (x,), float_model=net)


@case(integer=True, allowance=FLOAT_SUMS)
def ao_quantize_dynamic():
    """`quantize_dynamic` gives activations seven bits, chosen at run time."""
    return ao.quantize_dynamic(seeded(nn.Sequential(nn.Linear(32, 8)))), (randn(2, 3, 32),)


@case(allowance=FLOAT_SUMS)
def ao_weight_only():
    """An eight-bit embedding table with float zero points, ahead of a float16 weight."""
    configs = {nn.Embedding: ao.float_qparams_weight_only_qconfig, nn.Linear: ao.float16_dynamic_qconfig}
    model = ao.quantize_dynamic(seeded(nn.Sequential(nn.Embedding(10, 16), nn.Linear(16, 8))), configs)
    return model, (torch.tensor([[1, 9, 0]]),)
