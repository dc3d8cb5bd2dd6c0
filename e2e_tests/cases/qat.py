"""Models that were trained with fake quantizers, compiled as they are."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization as ao
from torch.export import Dim

from .. import quantizers
from ..builders import I32, Fn, aten, fq, pow2, randn, seeded
from ..framework import FLOAT_SUMS, WHOLE_MODEL, Example, case


def _observed(module, *inputs):
    module(*inputs)
    return module.apply(ao.disable_observer).eval()


def _per_channel(cls, **options):
    settings = {"quant_min": -127, "quant_max": 127, "dtype": torch.qint8, "ch_axis": 0}
    observer = ao.MovingAveragePerChannelMinMaxObserver
    return cls(observer=observer, qscheme=torch.per_channel_symmetric, **settings, **options)


class _Each(nn.ModuleList):
    def forward(self, x):
        return [module(x) for module in self]


class _Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.quant, self.dequant = ao.QuantStub(), ao.DeQuantStub()
        self.conv, self.norm, self.relu = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()
        self.linear = nn.Linear(128, 5)

    def forward(self, x):
        x = F.max_pool2d(self.relu(self.norm(self.conv(self.quant(x)))), 2)
        return self.dequant(self.linear(x.flatten(1)))


@case
def qat_stock_modules():
    """Plain and fused fake quantizers, per tensor and per channel, switched on and off."""
    kinds = (ao.FakeQuantize, ao.FusedMovingAvgObsFakeQuantize)
    modules = [make() for cls in kinds for make in (cls, cls, lambda cls=cls: _per_channel(cls))]
    model = _observed(
        _Each([*modules, ao.default_fixed_qparams_range_0to1_fake_quant()]), randn(4, 6, seed=3)
    )
    for index in (1, 4):
        model[index].disable_fake_quant()
    return Example(model, (randn(4, 5) * 1.5,), dynamic_shapes=({1: Dim("n")},), other_args=[(randn(4, 1),)])


@case
def qat_fused_module_ignores_stale_scale():
    """The fused module takes its parameters from the recorded range, whatever its `scale` buffer holds."""
    model = _observed(ao.FusedMovingAvgObsFakeQuantize(), randn(64, seed=3))
    model.scale.fill_(1.0)
    return Example(model, (randn(32),), reference=copy.deepcopy(model))


@case
def qat_learnable_modules():
    """Learnable scales are clamped to eps, and fractional zero points are rounded, in both libraries."""
    from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize
    from torchao.quantization import pt2e

    per_channel = {"dtype": torch.qint8, "qscheme": torch.per_channel_affine, "ch_axis": 1, "channel_len": 4}
    first = _LearnableFakeQuantize(ao.MovingAverageMinMaxObserver, scale=0.013, zero_point=120.6)
    second = _LearnableFakeQuantize(ao.PerChannelMinMaxObserver, -128, 127, **per_channel)
    second.scale.data, second.zero_point.data = torch.tensor([0.02, -1, 0.3, 0.01]), randn(4) * 90
    third = pt2e.LearnableFakeQuantize(pt2e.MinMaxObserver)
    third(randn(16, seed=2))
    third.enable_range_learning()
    model = _Each([first.enable_param_learning(), second.enable_param_learning(), third])
    return Example(model, (randn(8, 4),), reference=copy.deepcopy(model))


@case(integer=True, allowance=WHOLE_MODEL)
def qat_prepared_in_eager_mode():
    """A network from `prepare_qat`, with a fused convolution and batch norm, runs on integers unconverted."""
    net, x = seeded(_Net()), randn(4, 3, 8, 8)
    model = ao.fuse_modules_qat(copy.deepcopy(net).train(), [["conv", "norm", "relu"]])
    model.qconfig = ao.get_default_qat_qconfig("x86")
    model = _observed(ao.prepare_qat(model).eval(), x)
    return Example(model, (x,), float_model=net)


def _pt2e_prepared(**config):
    from torchao.quantization import pt2e
    from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e

    net, x = seeded(_Net()), randn(4, 3, 8, 8)
    graph = torch.export.export(copy.deepcopy(net).train(), (x,)).module()
    model = pt2e.move_exported_model_to_eval(prepare_qat_pt2e(graph, quantizers.x86(is_qat=True, **config)))
    model(x)
    return model, x, net


@case(integer=True, allowance=WHOLE_MODEL)
def qat_pt2e_prepared():
    """A PT2E graph compiles with its fake quantizers in it, and the batch counter that it still updates."""
    from torchao.quantization import pt2e

    model, x, net = _pt2e_prepared()
    return Example(model.apply(pt2e.disable_observer), (x,), float_model=net)


@case(integer=True, allowance=WHOLE_MODEL, slow=True)
def qat_pt2e_converted():
    """The same graph after `convert_pt2e`."""
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

    model, x, net = _pt2e_prepared()
    return Example(convert_pt2e(model), (x,), float_model=net)


@case
def qat_dynamic_fake_quantizer():
    """A fake quantizer that chooses its parameters from each input has nothing to freeze."""
    model = ao.fake_quantize.default_dynamic_fake_quant()
    return Example(
        model,
        (randn(4, 8),),
        other_args=[(randn(4, 8, seed=2) + 1,)],
        reference=lambda x: copy.deepcopy(model)(x),
    )


@case(integer=True, allowance=FLOAT_SUMS)
def qat_torchao_int8_activations_int4_weights():
    """torchao's `QATConfig` fake-quantizes each token and each group of weights."""
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig
    from torchao.quantization.qat import QATConfig

    config = QATConfig(Int8DynamicActivationIntxWeightConfig(weight_dtype=torch.int4), step="prepare")
    return quantizers.torchao(seeded(nn.Sequential(nn.Linear(64, 8))), (randn(2, 3, 64),), config)


@case
def fq_enable_flag():
    """The flag may be a constant or an input. Switched off, the value passes and the mask is all true."""

    def fn(m, x, flag):
        op = aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams
        return [op(x, m.s, m.z, enabled, -8, 7) for enabled in (flag, m.on, 1 - m.on)]

    model = Fn(fn, s=torch.tensor([0.125]), z=torch.tensor([2], dtype=I32), on=torch.tensor([1]))
    return Example(model, (randn(16), torch.tensor([1])), other_args=[(randn(16), torch.tensor([0]))])


@case
def fq_other_float_types():
    """bfloat16 and float64 inputs, per tensor and per channel, with their masks."""

    def fn(m, *inputs):
        per_tensor = [aten.fake_quantize_per_tensor_affine_cachemask(x, 0.021, 5, -64, 63) for x in inputs]
        return per_tensor, [
            aten.fake_quantize_per_channel_affine_cachemask(x, m.s, m.z, 0, -64, 63) for x in inputs
        ]

    x = randn(3, 64)
    return Fn(fn, s=pow2(3) * 1.3, z=torch.tensor([0, 1, -3], dtype=I32)), (
        x.bfloat16(),
        x.half(),
        x.double(),
    )


@case
def fq_empty():
    """A tensor with no elements stays empty, and so does its mask."""
    return Fn(lambda m, x: (fq(x, 0.5), aten.fake_quantize_per_tensor_affine_cachemask(x, 0.5, 0, 0, 9))), (
        randn(0, 3),
    )
