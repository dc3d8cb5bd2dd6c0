"""Functions of quantized tensors give eager mode's codes, ties included."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao.nn import quantized as nnq
from torch.ao.nn.quantized import functional as qF

import quantir
from e2e_tests.builders import Fn, near_halves, randn
from quantir.frontend.torch.converted import activations
from quantir.frontend.torch.converted.operators import OPERATORS
from test.frontend.torch.converted.models import Calling, assert_same_codes, integer_contractions
from test.frontend.torch.eager import assert_like_eager, compiled_from

slow = pytest.mark.slow
ops = torch.ops.quantized


class Converted(nn.Module):
    def __init__(self, layers, scale, zero_point, dtype=torch.quint8, channels_last=False):
        super().__init__()
        self.layers, self.quantize = layers, nnq.Quantize(scale, zero_point, dtype)
        self.layout = torch.channels_last if channels_last else torch.contiguous_format

    def forward(self, x):
        codes = self.quantize(x).contiguous(memory_format=self.layout)
        results = {name: layer(codes.clone(memory_format=self.layout)) for name, layer in self.layers.items()}
        last = {
            f"{name} is channels-last": torch.tensor(y.ndim > 3 and not y.is_contiguous())
            for name, y in results.items()
        }
        return {name: y.dequantize() if y.is_quantized else y for name, y in results.items()} | last


def test_the_input_is_quantized_as_in_eager_mode_near_ties():
    model = Calling(lambda x: torch.quantize_per_tensor(x, 0.1, 127, torch.quint8).int_repr())
    assert_like_eager(model, near_halves(0.1))


@pytest.mark.parametrize("zero_point", [3, 54])
def test_an_average_pool_rounds_ties_as_in_eager_mode(zero_point):
    assert_like_eager(Converted({"pool": nn.AvgPool2d(2)}, 0.0473, zero_point), randn(2, 32, 8, 8))


AVERAGES = {
    "padded": nn.AvgPool2d(2, 1, 1, count_include_pad=False),
    "of_four": lambda x: qF.avg_pool2d(x, 2),
    "of_six": nn.AvgPool2d((2, 3), 1),
    "of_nine": nn.AvgPool2d(3, 1, 1),
    "of_fourteen": nn.AvgPool2d((7, 2), 1),
    "ceiling": nn.AvgPool2d(5, 3, ceil_mode=True),
    "divided": nn.AvgPool2d(3, divisor_override=10),
    "in_3d": lambda x: qF.avg_pool3d(x.unsqueeze(2), (1, 2, 3)),
    "in_1d": lambda x: F.avg_pool1d(x.flatten(2), 2),
    "adaptive": lambda x: qF.adaptive_avg_pool2d(x, 6),
    "adaptive_of_six": nn.AdaptiveAvgPool2d((4, 6)),
    "adaptive_uneven": nn.AdaptiveAvgPool2d((5, 7)),
    "adaptive_in_3d": lambda x: qF.adaptive_avg_pool3d(x.unflatten(2, (2, 6)), (1, 2, 5)),
    "adaptive_in_1d": lambda x: F.adaptive_avg_pool1d(x.flatten(2), 24),
    "global": nn.AdaptiveAvgPool2d(1),
    "mean": lambda x: x.contiguous().mean(-1),
    "bilinear": lambda x: qF.upsample(x, scale_factor=2, mode="bilinear"),
    "halved": lambda x: qF.interpolate(x, 6, mode="bilinear"),
    "aligned": lambda x: qF.upsample_bilinear(x, 45),
    "nearest": lambda x: qF.upsample_nearest(x, scale_factor=2),
    "area": lambda x: F.interpolate(x, (4, 6), mode="area"),
    "nearest_uneven": nn.Upsample(scale_factor=1.7),
    "nearest_exact": nn.Upsample((7, 17), mode="nearest-exact"),
}


@slow
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("zero_point", "dtype"), [(33, torch.quint8), (134, torch.quint8), (-3, torch.qint8)]
)
def test_averages_round_as_in_eager_mode(zero_point, dtype, channels_last):
    """Of 20 channels, 16 fill whole vectors."""
    assert_like_eager(Converted(AVERAGES, 0.0473, zero_point, dtype, channels_last), 2 * randn(2, 20, 12, 12))


@slow
def test_averages_round_as_qnnpack_does():
    torch.backends.quantized.engine = "qnnpack"
    names = (
        "of_four",
        "of_six",
        "of_nine",
        "in_1d",
        "adaptive",
        "adaptive_of_six",
        "adaptive_uneven",
        "global",
    )
    layers = {name: AVERAGES[name] for name in names} | {"mean": lambda x: x.mean((2, 3))}
    assert_like_eager(Converted(layers, 0.0473, 33), 2 * randn(2, 20, 12, 12))


ACTIVATIONS = {
    "relu6": nnq.ReLU6(),
    "hardtanh": lambda x: qF.hardtanh(x, 0.3125, 1.4375),
    "clamp": lambda x: qF.clamp(x, -1, 2.5),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "gelu": nn.GELU("tanh"),
    "hardsigmoid": qF.hardsigmoid,
    "hardswish": lambda x: qF.hardswish(x, 0.25, 5),
    "leaky_relu": lambda x: qF.leaky_relu(x, 0.1),
    "leaky_relu_rescaled": lambda x: qF.leaky_relu(x, 0.5, scale=0.25, zero_point=5),
    "elu": lambda x: qF.elu(x, 0.03, 40, 0.7),
    "celu": lambda x: qF.celu(x, 0.03, 40, 0.7),
    "threshold": lambda x: qF.threshold(x, 0.5, -2.0),
    "shifted": lambda x: ops.add(x, 0.4),
    "shifted_far": lambda x: ops.add_relu(9.0, x),
    "negated": lambda x: ops.mul_scalar_relu(x, -0.3),
    "zeroed": lambda x: ops.mul(x, 0),
}


@slow
@pytest.mark.parametrize(
    ("engine", "dtype"), [("x86", torch.quint8), ("x86", torch.qint8), ("qnnpack", torch.quint8)]
)
def test_activations_give_eager_codes_for_every_input(engine, dtype):
    torch.backends.quantized.engine = engine
    x = 0.0473 * torch.arange(-256, 256.0).reshape(2, 4, 8, 8)
    assert_like_eager(Converted(ACTIVATIONS, 0.0473, 33, dtype), x)


def _after(action):
    """What is left of `x` when the result of `action(x)` is dropped."""
    return lambda x: (action(x), x)[1]


OTHERS = {
    "max_pool": lambda x: qF.max_pool2d(x, 3, 2, 1),
    "max_pool_in_1d": lambda x: qF.max_pool1d(x.flatten(2), 2),
    "max_pool_in_3d": lambda x: F.max_pool3d(x.unsqueeze(2), (1, 2, 2)),
    "max_pool_op": lambda x: ops.max_pool2d(x, [2, 2], [2, 2], [0, 0], [1, 1], False),
    "max_pool_by_name": lambda x: torch.quantized_max_pool2d(x, [2, 2]),
    "pad": lambda x: F.pad(x, (1, 1), value=0.3125),
    "reflect": nn.ReflectionPad2d(1),
    "add": lambda x: ops.add(x, x.flip(2), 0.25, 5),
    "mul": lambda x: ops.mul_relu(x, x.flip(2), 0.25, 5),
    "cat": lambda x: ops.cat([x, x], 1, 0.25, 5),
    "cat_of_rows": lambda x: ops.cat_relu([x, x], 2, 0.25, 5),
    "plain_cat": lambda x: torch.cat([ops.mul(x, x, 0.25, 5), x]),
    "stack": lambda x: torch.stack([ops.mul(x, x, 0.25, 5), x], dim=1),
    "views": lambda x: x.permute(0, 2, 3, 1).narrow(1, 1, 2).unbind(2)[1].mT.unfold(1, 4, 2),
    "shuffles": lambda x: F.pixel_unshuffle(F.pixel_shuffle(F.channel_shuffle(x, 4), 4), 2),
    "repeats": lambda x: x.repeat(1, 2, 1, 1).repeat_interleave(2, 3),
    "indexed": lambda x: x[:, torch.tensor([3, 1])].index_select(2, torch.tensor([0, 0, 2])),
    "extremes": lambda x: torch.stack(
        [x.max(1).values, x.min(1)[0], x.sort(1)[0][:, 5], x.topk(3, 1)[0][:, 2]]
    ),
    "compared": lambda x: (x > 0.5) & (x != x.flip(0)),
    "masked": lambda x: x.masked_fill(torch.eye(4, dtype=torch.bool), 0.3),
    "a_tensor": lambda x: x if isinstance(x, torch.Tensor) and x.dtype == torch.quint8 else None,
    "codes": lambda x: x.int_repr(),
    "requantized": lambda x: torch.quantize_per_tensor(
        x.dequantize() / 3, x.q_scale(), x.q_zero_point(), x.dtype
    ),
    "in_place": _after(nn.ReLU(inplace=True)),
    "in_place_on_a_view": _after(lambda x: F.hardtanh(x[:1], inplace=True)),
    "transposed_in_place": _after(lambda x: x.transpose_(0, 1)),
    "earlier_copy": lambda x: (x.dequantize(), x.relu_())[0],
}


@slow
@pytest.mark.parametrize(("zero_point", "channels_last"), [(33, False), (33, True), (34, False)])
def test_other_functions_give_eager_codes(zero_point, channels_last):
    assert_like_eager(
        Converted(OTHERS, 0.125, zero_point, channels_last=channels_last), 2 * randn(2, 32, 4, 4)
    )


@slow
def test_functional_layers_take_quantized_attributes():
    class Layers(nn.Module):
        def __init__(self):
            super().__init__()
            weights = [0.2 * torch.randn(4, 6, *[2] * rank) for rank in range(4)]
            self.register_buffer("matrix", torch.quantize_per_tensor(weights[0], 0.01, 0, torch.qint8))
            channels = 0.01 * torch.arange(1, 5), torch.zeros(4, dtype=torch.int64), 0, torch.qint8
            self.line, self.square, self.cube = (
                torch.quantize_per_channel(w, *channels) for w in weights[1:]
            )

        def forward(self, x):
            # With three round scales, many sums would be exact ties, which each engine rounds its own way.
            x = torch.quantize_per_tensor(x, 0.07137, 60, torch.quint8)
            options = {"scale": 0.05, "zero_point": 99}
            results = (
                qF.linear(x, self.matrix),
                qF.conv1d(x.flatten(2), self.line, None, 2, 1, **options),
                qF.conv2d(x.flatten(3), self.square, torch.ones(4), dilation=2, **options),
                qF.conv3d(x, self.cube, None, **options),
            )
            return [each.dequantize() for each in results]

    assert integer_contractions(assert_same_codes(Layers(), randn(2, 6, 4, 4, 6))) == [True] * 4


@slow
def test_a_weight_that_is_rounded_to_float16_in_each_call():
    model = Fn(lambda m, x: ops.linear_dynamic_fp16_unpacked_weight(x, m.weight, None), weight=randn(8, 16))
    assert_like_eager(model, randn(4, 16, seed=1), atol=1e-5)


def test_every_op_that_computes_has_a_row():
    """The rest pack weights, describe them, write to a given result, or serve only Inductor."""
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    known = {
        name.split(".")[0].replace("_relu", "")
        for space, _, name in names
        if space in ("quantized", "sparse")
    }
    rest = r"pack|cell_params|_(stride|padding|dilation|groups|transpose|out)$|^linear_with_input"
    rows = {name.replace("_relu", "") for name in (*OPERATORS, *activations.ACTIVATIONS)}
    assert "conv2d" in known
    assert not [name for name in known - rows if not re.search(rest, name)]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: torch.exp(x).dequantize(), "`exp` of a quantized tensor is not supported"),
        (lambda x: ops.add_out(x, x, x).dequantize(), "torch.ops.quantized.add_out is not supported"),
        (lambda x: (x + 1).dequantize(), "`add` of a quantized tensor is not supported"),
        (lambda x: x, "returns a quantized tensor"),
    ],
)
def test_what_has_no_row_is_refused_by_name(function, message):
    model = nn.Sequential(nnq.Quantize(0.1, 0, torch.quint8), Calling(function))
    with pytest.raises(quantir.UnsupportedError, match=message):
        compiled_from(model, randn(4))


def test_a_quantized_example_is_refused():
    x = torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.quint8)
    with pytest.raises(quantir.UnsupportedError, match=r"example input is a torch\.quint8 tensor"):
        quantir.compile(torch.nn.ReLU(), (x,))
