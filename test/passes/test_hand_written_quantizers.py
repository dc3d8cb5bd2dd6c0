"""Quantizers that models spell in ordinary arithmetic keep their codes, and give integer contractions."""

import io
import warnings

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import quantir


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


def through(x, y):
    return x + (y - x).detach()


def peak(x):
    return x.abs().amax(-1, keepdim=True)


def by_where(x, low, high):
    x = torch.where(x > high, high, x)
    return torch.where(x < low, low, x)


def min_max(x, limit=lambda zero_point: zero_point):
    low, high = x.amin(-1, keepdim=True), x.amax(-1, keepdim=True)
    scale = (high - low).clamp(min=1e-5) / 255
    zero_point = limit((-low / scale).round())
    return ((x / scale).round().add(zero_point).clamp(0, 255) - zero_point) * scale


def in_groups(x):
    groups = x.reshape(-1, 16)
    scale = peak(groups) / 7
    return ((groups / scale).round().clamp(-8, 7) * scale).reshape(x.shape)


def with_repeated_scales(x):
    scale = (x.unflatten(-1, (-1, 16)).abs().amax(-1) / 7).repeat_interleave(16, -1)
    return (x / scale).round().clamp(-8, 7) * scale


def in_place(x):
    scale = x.abs().max(dim=-1, keepdim=True)[0].clamp_(min=1e-5).div_(127)
    return x.clone().div_(scale).round_().mul_(scale)


def by_inverse(x):
    factor = 127 / peak(x).clamp(min=1e-5)
    return through(x, (x * factor).round() / factor)


def ternary(x):
    factor = 1 / x.abs().mean().clamp(min=1e-5)
    return through(x, (x * factor).round().clamp(-1, 1) / factor)


S = 0.017
QUANTIZERS = {
    "clamp_first": lambda x: through(v := (x / S).clamp(-127, 127), v.round()) * S,
    "round_first": lambda x: through(x, (x / S).round().clamp(-127, 127) * S),
    "zero_point_after": lambda x: (((x / S).round() + 77).clamp(0, 255) - 77) * S,
    "zero_point_before": lambda x: S * (by_where((x / S + 77).round(), 0, 255) - 77),
    "token_abs_max": in_place,
    "token_min_max": min_max,
    "groups": in_groups,
    "reciprocal": lambda x: (x * (1 / S)).round().clamp(-128, 127) / (1 / S),
    "fractional_bounds": lambda x: (x / S).clamp(-20.5, 33.5).round() * S,
    "two_clamps": lambda x: (((x / S).clamp(-50, 300).round() + 7).clamp(-100, 100) - 7) * S,
    "cancelling_first": lambda x: ((v := (x / S).clamp(-8, 7)) - v.detach() + v.round().detach()) * S,
    "subtracted_error": lambda x: x - (x - (x / S).round().clamp(-127, 127) * S).detach(),
    "estimated_clamp": lambda x: through(v := x / S, v.clamp(-127, 127)).round() * S,
    "floor": lambda x: through(v := (x / S).clamp(-127, 127), v.floor()) * S,
    "half_up": lambda x: (x / S + 0.5).floor().clamp(-127, 127) * S,
    "half_away": lambda x: (x.sign() * ((x / S).abs() + 0.5).floor()).clamp(-127, 127) * S,
    "truncated": lambda x: (x / S).trunc().clamp(-127, 127) * S,
    "through_int8": lambda x: through(x, (x / S).round().clamp(-127, 127).to(torch.int8) * S),
    "through_int32": lambda x: (x / S).round().clamp(-127, 127).int().float() * S,
    "integer_arithmetic": lambda x: (((x / S).round().int() + 77).clamp(0, 255) - 77) * S,
    "through_uint8": lambda x: (((x / S).round() + 77).clamp(0, 255).to(torch.uint8).float() - 77) * S,
    "around_an_op": lambda x: through(x, torch.fake_quantize_per_tensor_affine(x, S, 0, -127, 127)),
    "clipped_input": lambda x: (x.clamp(0.0, 1.5) * (15 / 1.5)).round() / (15 / 1.5),
    "twelve_bits": lambda x: (x / S).round().clamp(-2048, 2047) * S,
    "inverse_abs_max": by_inverse,
    "tensor_abs_max": lambda x: (x / (scale := x.abs().max() / 127)).round() * scale,
    "clamped_zero_point": lambda x: min_max(x, lambda zero_point: zero_point.clamp(0, 255)),
    "repeated_scales": with_repeated_scales,
    "ternary": ternary,
    "sign": lambda x: through(x, x.sign()) * 0.3,
    "binary": lambda x: torch.where(x >= 0, 1.0, -1.0) * peak(x),
}
EVERYDAY = list(QUANTIZERS)[:7]


class Layers(nn.Module):
    """A linear layer for each pair of quantizers."""

    def __init__(self, pairs):
        super().__init__()
        self.pairs = pairs
        self.weights = nn.ParameterList(torch.randn(16, 32) for _ in pairs)

    def forward(self, x):
        return [F.linear(f(x), g(w)) for (f, g), w in zip(self.pairs, self.weights, strict=True)]


def near_ties(rows=8):
    """A wrong order of operations moves some of these to another code."""
    return (torch.randint(-200, 200, (rows, 32)) + 0.5) * S


def reasons(compiled):
    return [contraction.why for contraction in compiled.report() if not contraction.integer]


def assert_integer_and_like_eager(model, x, compiled=None, atol=1e-4):
    """The tolerance is far below what one wrong code would add."""
    compiled = compiled or quantir.compile(model, (x,), cache=False)
    torch.testing.assert_close(compiled(x), model(x), rtol=1e-5, atol=atol)
    assert len(compiled.report()) and not reasons(compiled)
    return compiled


@pytest.mark.parametrize(
    "name", [name if name in EVERYDAY else pytest.param(name, marks=pytest.mark.slow) for name in QUANTIZERS]
)
def test_a_spelling_keeps_its_codes_and_gives_an_integer_matmul(name):
    assert_integer_and_like_eager(Layers([(QUANTIZERS[name],) * 2]), near_ties())


def test_a_zero_point_beyond_int32_still_gives_the_rows_value():
    model, x = Layers([(min_max, in_place)]), near_ties()
    x[0], x[1] = 1000, -0.5
    compiled = quantir.compile(model, (x,), cache=False)
    torch.testing.assert_close(compiled(x), model(x), rtol=1e-4, atol=1e-4)


def test_rows_may_be_dynamic():
    model = Layers([(in_place, ternary), (min_max, in_place), (QUANTIZERS["round_first"], in_groups)])
    shapes = ({0: torch.export.Dim("rows")},)
    compiled = quantir.compile(model, (near_ties(),), dynamic_shapes=shapes, cache=False)
    assert_integer_and_like_eager(model, near_ties(5), compiled)


def test_the_report_says_why_a_quantizer_has_no_codes():
    declined = {
        "nothing is known to bound its codes": lambda x: (x / S).round() * S,
        "from -99999 to 99999": lambda x: (x / S).round().clamp(-99999, 99999) * S,
        "an offset is added": lambda x: ((x - 0.3) / S).round().clamp(0, 255) * S + 0.3,
        "a scale for each element": lambda x: (x / (s := x.abs() / 3)).round().clamp(-7, 7) * s,
        "bound its codes; clamp them": lambda x: (x / (s := peak(x.flip(0)) / 127)).round() * s,
    }
    model, x = Layers([(quantizer, in_place) for quantizer in declined.values()]), near_ties()
    compiled = quantir.compile(model, (x,), cache=False)
    torch.testing.assert_close(compiled(x), model(x), rtol=1e-5, atol=1e-4)
    assert len(found := reasons(compiled)) == len(declined)
    assert all(any(words in reason for reason in found) for words in declined)


def test_half_precision_keeps_every_rounding():
    names = ("clamp_first", "round_first", "zero_point_after", "groups")
    model, x = Layers([(QUANTIZERS[name],) * 2 for name in names]).bfloat16(), near_ties().bfloat16()
    compiled = quantir.compile(model, (x,), cache=False)
    torch.testing.assert_close(compiled(x), model(x), rtol=2**-7, atol=0)
    assert [reason for reason in reasons(compiled) if "bfloat16" not in reason] == []


def test_a_quantizer_that_leads_to_no_contraction_passes_nan_on():
    class Quantizer(nn.Module):
        def forward(self, x):
            return QUANTIZERS["round_first"](x)

    x = torch.tensor([torch.nan, 1e9, 0.3])
    actual = quantir.compile(Quantizer(), (x,), cache=False)(x)
    torch.testing.assert_close(actual, Quantizer()(x), rtol=0, atol=0, equal_nan=True)


def test_weights_and_tables_are_stored_as_codes():
    class WeightOnly(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.weight = (nn.Parameter(torch.randn(256, 256)) for _ in range(2))

        def forward(self, rows):
            return F.linear(F.embedding(rows, in_place(self.table)), by_inverse(self.weight))

    model, rows = WeightOnly(), torch.tensor([3, 200])
    compiled = quantir.compile(model, (rows,), cache=False)
    torch.testing.assert_close(compiled(rows), model(rows), rtol=1e-5, atol=1e-4)
    assert sum(weight.nbytes for weight in compiled.program.weights) < 2.2 * 256 * 256


def dorefa(w):
    unit = w.tanh() / (2 * w.tanh().abs().max()) + 0.5
    return 2 * through(unit, (unit * 15).round() / 15) - 1


def test_the_codes_of_weights_that_were_rounded_beforehand_are_recovered():
    rounders = (QUANTIZERS["zero_point_after"], in_place, min_max, in_groups)
    model = Layers([*[(in_place, lambda w: w)] * len(rounders), (in_place, dorefa)])
    for weight, rounder in zip(model.weights, rounders, strict=False):
        weight.data = rounder(weight.data)
    assert_integer_and_like_eager(model, near_ties())

    model.weights[1].data[5, 20] *= 1.0001
    assert reasons(quantir.compile(model, (near_ties(),), cache=False)) == ["the weight is not quantized"]


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.linear = nn.Conv2d(4, 8, 3, padding=1), nn.Linear(72, 64)

    def forward(self, x):
        filters = by_inverse(self.conv.weight.flatten(1)).view_as(self.conv.weight)
        x = F.conv2d(QUANTIZERS["zero_point_before"](x), filters, self.conv.bias, padding=1)
        x = F.max_pool2d(QUANTIZERS["round_first"](x).relu(), 2).flatten(1)
        return F.linear(x, by_inverse(self.linear.weight), self.linear.bias)


def test_codes_pass_through_pooling_and_views():
    assert_integer_and_like_eager(Network(), torch.randn(2, 4, 6, 6))


@pytest.mark.parametrize("folds", [False, True])
def test_an_onnx_export_runs_on_integers(folds):
    model, x, file = Network().eval(), torch.randn(2, 4, 6, 6), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (x,), file, dynamo=False, do_constant_folding=folds)
    compiled = quantir.compile(onnx.load_from_string(file.getvalue()), cache=False)
    np.testing.assert_allclose(compiled(x.numpy())[0], model(x).detach(), rtol=0, atol=1e-5)
    assert len(compiled.report()) == 2 and not reasons(compiled)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_each_spelling_survives_the_onnx_exporter():
    """It folds these weights, and only bytes are recovered."""
    names = [name for name in QUANTIZERS if name not in ("twelve_bits", "around_an_op")]
    model, x = Layers([(QUANTIZERS[name],) * 2 for name in names]).eval(), near_ties()
    compiled = quantir.compile(torch.onnx.export(model, (x,), verbose=False).model_proto, cache=False)
    torch.testing.assert_close(list(map(torch.tensor, compiled(x.numpy()))), model(x), rtol=1e-5, atol=1e-4)
    assert len(compiled.report()) == len(names) and not reasons(compiled)


def brevitas_network(b, quant):
    return [
        b.QuantIdentity(),
        b.QuantConv2d(4, 4, 3, weight_bit_width=4),
        b.QuantReLU(bit_width=4),
        nn.Flatten(),
        b.QuantLinear(64, 8, weight_bit_width=4),
    ]


def brevitas_quant_tensors(b, quant):
    return [
        b.QuantIdentity(return_quant_tensor=True),
        b.QuantConv2d(4, 4, 3, bias_quant=quant.Int32Bias, return_quant_tensor=True),
        b.QuantReLU(bit_width=4, return_quant_tensor=True),
        nn.MaxPool2d(2),
        nn.Flatten(),
        b.QuantLinear(16, 8, weight_quant=quant.Int8WeightPerChannelFloat),
    ]


def brevitas_zero_points(b, quant):
    weights, inputs = quant.ShiftedUint8WeightPerChannelFloat, quant.ShiftedUint8ActPerTensorFloat
    return [b.QuantConv2d(4, 4, 3, padding=1, weight_quant=weights, input_quant=inputs)]


def brevitas_fixed_point(b, quant):
    weights, inputs = quant.Int8WeightPerTensorFixedPoint, quant.Int8ActPerTensorFixedPoint
    return [nn.Flatten(), b.QuantLinear(144, 8, weight_quant=weights, input_quant=inputs)]


def brevitas_binary(b, quant):
    weights, inputs = quant.SignedBinaryWeightPerTensorConst, quant.SignedTernaryActPerTensorConst
    return [nn.Flatten(), b.QuantLinear(144, 8, weight_quant=weights, input_quant=inputs)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "layers",
    [
        brevitas_quant_tensors,
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in (brevitas_network, brevitas_zero_points, brevitas_fixed_point, brevitas_binary)
        ),
    ],
)
def test_brevitas_layers_run_on_integers(layers):
    import brevitas.nn
    import brevitas.quant

    model, x = nn.Sequential(*layers(brevitas.nn, brevitas.quant)), torch.randn(2, 4, 6, 6)
    model(x)  # A training step calibrates the activations.
    assert_integer_and_like_eager(model.eval(), x, atol=1e-5)
