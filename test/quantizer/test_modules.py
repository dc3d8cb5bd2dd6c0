"""Plain `nn.Module`s, including those whose code between blocks is out of the ordinary."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import quantir
from quantir.frontend.huggingface.layers import QuantizedConv, QuantizedLinear
from test.quantizer.models import CALIBRATED, LEAST_DECIBELS, SCHEMES, cnn, decibels, options

pytestmark = pytest.mark.usefixtures("seeded_and_without_gradients")


def mlp():
    return nn.Sequential(
        nn.Linear(32, 64), nn.ReLU(inplace=True), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 9)
    )


class Tangled(nn.Module):
    """Long skips, a block used twice, a weight read from outside its layer, and a layer that never runs."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(5))
        self.gain, self.unused, self.last = nn.Parameter(torch.rand(32)), nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        first = self.blocks[0](x.mul_(self.gain))
        second = self.blocks[1](self.blocks[2](self.blocks[1](first)))
        x = self.blocks[4](self.blocks[3](second) + F.linear(first, self.last.weight.T))
        return self.last(x + second)


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2)


MODELS = {mlp: (32,), cnn: (3, 9, 9), Tangled: (32,), encoder: (5, 32)}


def same_state(first, second):
    a, b = first.state_dict(), second.state_dict()
    return a.keys() == b.keys() and all(torch.equal(a[key].float(), b[key].float()) for key in a)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("build", [mlp, cnn])
def test_the_copy_is_close_and_the_original_untouched(build, scheme):
    model, x = build(), torch.randn(128, *MODELS[build])
    before = copy.deepcopy(model)
    quantized = quantir.quantize(model, **options(scheme, x.split(32)))
    assert model.training
    assert same_state(model, before)
    assert LEAST_DECIBELS[scheme] < decibels(quantized(x), model.eval()(x)) < 70
    assert isinstance(quantized[-1], QuantizedLinear)
    if build is cnn:
        assert isinstance(quantized[0], nn.Conv2d if scheme in ("int4", "gptq") else QuantizedConv)


@pytest.mark.parametrize("scheme", CALIBRATED)
@pytest.mark.parametrize("build", MODELS)
def test_layer_wise_gives_the_same_bits(build, scheme):
    model, batches = build(), [torch.randn(size, *MODELS[build]) for size in (3, 8, 5)]
    originals = [batch.clone() for batch in batches]
    whole = quantir.quantize(model, **options(scheme, batches))
    parts = quantir.quantize(model, **options(scheme, iter(batches)), layerwise=True)
    assert same_state(whole, parts)
    assert str(whole) == str(parts)  # This shows the activations' scales.
    assert all(map(torch.equal, batches, originals))


def test_layer_wise_keeps_few_activations_on_disk(tmp_path):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(12)))
    x, sizes = torch.randn(4096, 32), []

    def measure(_message):
        sizes.append(
            sum(path.stat().st_size for path in (tmp_path / "out.partial").glob("*") if path.is_file())
        )

    quantir.quantize(
        model, "int8", calibration=[x], layerwise=True, output=tmp_path / "out", progress=measure
    )
    assert x.nbytes < max(sizes) < 3 * x.nbytes


class Residual(nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.up, self.down = nn.Linear(32, 256), nn.Linear(256, 32, bias)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


@pytest.mark.parametrize("bias", [True, False])
def test_a_4_bit_layer_makes_up_for_the_error_in_the_stream_that_it_adds_to(bias):
    """The later layers add next to nothing of their own, so they can mend only the first one's error."""
    model = nn.Sequential(nn.Linear(32, 32), Residual(bias), Residual(bias))
    data, unseen = torch.randn(2, 4096, 32)
    for block in model[1:]:
        block.down.weight *= 1e-3
    whole, first_alone = (
        quantir.quantize(model, "int4", calibration=[data], exclude=each) for each in ((), "down")
    )
    assert decibels(whole(unseen), model(unseen)) > decibels(first_alone(unseen), model(unseen)) + 6


class Parallel(Residual):
    def __init__(self):
        super().__init__(bias=True)
        self.more = nn.ModuleList(nn.Linear(256, 32) for _ in range(3))

    def forward(self, x):
        hidden = self.up(x).tanh()
        return sum((layer(hidden) for layer in self.more), x + self.down(hidden))


@pytest.mark.parametrize("blocks", [lambda: [Residual(True)] * 4, lambda: [Parallel(), Parallel()]])
def test_no_error_is_made_up_for_twice(blocks):
    model, (data, unseen) = nn.Sequential(nn.Linear(32, 32), *blocks()), torch.randn(2, 2048, 32)
    model.append(Residual(True))  # A block is a module that a list has more than one of.
    fitted, rounded = (quantir.quantize(model, "int4", calibration=each) for each in ([data], None))
    assert decibels(fitted(unseen), model(unseen)) > decibels(rounded(unseen), model(unseen))


def test_layers_that_stay_float_are_reported(caplog):
    quantized = quantir.quantize(Tangled(), "int8", calibration=torch.randn(4, 32))
    assert type(quantized.unused) is nn.Linear
    assert "left in float because calibration did not reach them: `unused`" in caplog.text
    quantir.quantize(nn.Sequential(nn.Linear(10, 32), nn.Linear(32, 4)), "int4")
    assert "groups of 32 do not divide 10 inputs: `0`" in caplog.text


def test_a_lone_16_bit_layer_keeps_its_types():
    layer, x = nn.Linear(32, 8).half(), torch.randn(16, 32).half()
    result = quantir.quantize(layer, "int8", calibration=x, layerwise=True)(x)
    assert result.dtype == torch.float16
    assert decibels(result, layer(x)) > 30


@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_a_plain_module_goes_through_a_checkpoint(scheme, tmp_path):
    x = torch.randn(16, 32)
    model = mlp()
    output = quantir.quantize(model, output=tmp_path / "out", exclude="2", **options(scheme, x))
    expected = quantir.quantize(model, exclude="2", **options(scheme, x))(x)
    assert torch.equal(quantir.load_checkpoint(output, mlp())(x), expected)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(2))

    def forward(self, x):
        return self.layers[int(x.sum() > 0)](x)


class Noisy(Routed):
    def forward(self, x):
        return self.layers[1](self.layers[0](x) + torch.rand(32))


@pytest.mark.parametrize(("build", "message"), [(Routed, "runs where"), (Noisy, "is random")])
def test_layer_wise_refuses_a_model_whose_result_it_could_not_match(build, message):
    with pytest.raises(quantir.UnsupportedError, match=message):
        quantir.quantize(build(), "int8", calibration=[torch.ones(1, 32), -torch.ones(1, 32)], layerwise=True)


def test_such_a_model_is_fitted_to_its_float_activations_when_it_is_run_whole(caplog):
    model, batches = Routed(), [torch.rand(64, 32), -torch.rand(64, 32)]
    quantized = quantir.quantize(model, "int4", calibration=batches)
    assert all(decibels(quantized(x), model(x)) > 20 for x in batches)
    assert "does not run a block at a time" in caplog.text


def test_dynamic_convolutions_before_linear_layers_get_16_bits():
    model = nn.Sequential(nn.Conv1d(1, 4, 3), nn.Linear(32, 32), nn.Linear(32, 8))
    bits = [
        quantir.quantize(each, "int8-dynamic", method=method)[0].input_quantizer.bits
        for each, method in ((model, "fitted"), (model, "minmax"), (cnn(), "fitted"))
    ]
    assert bits == [16, 8, 8]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"scheme": "int3"}, "no scheme 'int3'"),
        ({"scheme": "fp8"}, "calibration data"),
        ({"scheme": "int4", "method": "best"}, "no method 'best'"),
        ({"scheme": "int4", "group_size": 48}, "power of two"),
        ({"scheme": "int4", "group_size": 128}, "groups of 128 do not divide"),
        ({"scheme": "int4", "exclude": ["7"]}, "No layer matches the exclusion '7'"),
        ({"scheme": "int4", "exclude": "*"}, "no layer to quantize"),
        ({"scheme": "int4", "head": "int8"}, "no language-model head"),
        ({"calibration": []}, "is empty"),
        ({"calibration": 3}, "not int"),
        ({"calibration": torch.ones(2, 32), "samples": 0}, "positive integer"),
        ({"calibration": torch.ones(2, 31)}, r"fails on a calibration batch.*\[1, 31\]"),
        ({"calibration": torch.full((2, 32), torch.nan)}, "`0`: its input overflows or is NaN"),
        ({"calibration": ["Some text."]}, "needs a tokenizer"),
    ],
)
def test_bad_requests_are_explained(keywords, message):
    with pytest.raises(quantir.Error, match=message):
        quantir.quantize(mlp(), **keywords)


def test_quantizing_twice_is_refused():
    with pytest.raises(quantir.UsageError, match="quantized already"):
        quantir.quantize(quantir.quantize(mlp(), "int4"), "int4")
