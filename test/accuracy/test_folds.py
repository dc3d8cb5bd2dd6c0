"""The report on models whose channels the quantizer has rescaled."""

import functools
import io
import math

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper
from torch import nn

import quantir
from quantir.accuracy.folds import Fold
from quantir.accuracy.measure import check_against
from quantir.accuracy.pair import Simulation
from quantir.frontend.checkpoint_files import FOLDS
from quantir.frontend.huggingface import load_checkpoint
from quantir.quantizer.rescalings import Rescaling, as_text, from_text
from test.llm.helpers import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def with_outliers(source, *readers):
    """Two channels of `source` become 20 times as wide, and the `readers` make up for it."""
    source.weight[:2] *= 20
    source.bias[:2] = 20.0
    for reader in readers:
        reader.weight[:, :2] /= 20


class PreNorm(nn.Module):
    shape = (8, 16, 16)

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LayerNorm(16), nn.LayerNorm(16)
        self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16)
        with_outliers(self.first, self.qkv)
        with_outliers(self.second, self.up)
        with_outliers(self.up, self.down)
        with_outliers(self.qkv, self.out)

    def forward(self, x):
        v, q, k = self.qkv(self.first(x)).split(16, -1)
        x = x + self.out((q @ k.transpose(1, 2) / 4).softmax(-1) @ v)
        return x + self.down(self.up(self.second(x)).relu())


class PostNorm(nn.Module):
    """The residual sees the norm's channels, so their smoothing cannot be folded."""

    shape = (8, 16, 16)

    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)
        with_outliers(self.norm, self.up)
        with_outliers(self.up, self.down)

    def forward(self, x):
        x = self.norm(x)
        return x + self.down(self.up(x).relu())


class Residual(nn.Module):
    shape = (8, 3, 8, 8)

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 4, 1)
        self.first, self.second = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 1)
        with_outliers(self.first, self.second)

    def forward(self, x):
        x = self.stem(x).relu()
        x = (x + self.second(self.first(x).relu())).relu()
        return self.head(nn.functional.max_pool2d(x, 2))


def as_onnx(model, x):
    torch.onnx.export(model, (x,), file := io.BytesIO(), input_names=["x"], dynamo=False, opset_version=17)
    return onnx.load_from_string(file.getvalue())


def make(kind, framework):
    model, x = kind().eval(), torch.randn(kind.shape)
    return (as_onnx(model, x), x.numpy()) if framework == "onnx" else (model, x)


def record_of(model):
    if isinstance(model, nn.Module):
        return from_text(getattr(model, FOLDS))
    return from_text({each.key: each.value for each in model.metadata_props}[FOLDS])


def run(model, x):
    if isinstance(model, nn.Module):
        return model(x).numpy()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"x": x})[0]


def decibels(expected, actual):
    return 10 * math.log10(np.square(expected).sum() / np.square(expected - actual).sum())


def check_beside_minmax(model, x, scheme="int8", compiled=False):
    """A layer that is compared in the wrong terms is near 0 dB. The fitted model also rounds some outputs."""
    quantize = functools.partial(quantir.quantize, model, scheme, calibration=[x], group_size=16)
    fitted, plain = quantize(method="fitted"), quantize(method="minmax")
    assert record_of(fitted)
    report = quantir.compare(model, fitted, x, check_compiled=compiled)
    baseline = quantir.compare(model, plain, x, check_compiled=False)
    assert [each.name for each in report.layers] == [each.name for each in baseline.layers]
    for ours, theirs in zip(report.layers, baseline.layers, strict=True):
        for figure in ("local_db", "accumulated_db", "output_db"):
            assert getattr(ours, figure) > min(getattr(theirs, figure) - 6, 35), f"{report}\n{baseline}"
        assert (ours.clipped or 0) < 0.02, report
    assert not report.notes
    assert not report.mismatches(), report


@pytest.mark.parametrize(
    ("kind", "framework"),
    [(PreNorm, "pytorch"), (PreNorm, "onnx"), (PostNorm, "pytorch"), (Residual, "pytorch")],
)
def test_fitted_layers_are_about_as_good_as_minmax_ones(kind, framework):
    check_beside_minmax(*make(kind, framework))


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["pytorch", "onnx"])
@pytest.mark.parametrize(
    ("kind", "scheme"),
    [
        (PreNorm, "int8"),
        (PostNorm, "int8"),
        (Residual, "int8"),
        (PostNorm, "int8-dynamic"),
        (PostNorm, "int4"),
    ],
)
def test_fitted_layers_compile_to_what_is_simulated(kind, scheme, framework):
    check_beside_minmax(*make(kind, framework), scheme, compiled=True)


@pytest.mark.parametrize("framework", ["pytorch", "onnx"])
@pytest.mark.parametrize("kind", [slow(PreNorm), PostNorm])
def test_one_rescaled_layer_causes_all_of_the_error(kind, framework):
    """The models' own outputs are the oracle."""
    model, x = make(kind, framework)
    others = ["*down*", "*qkv*", "*out*"] if kind is PreNorm else ["*down*"]
    quantized = quantir.quantize(model, calibration=[x], exclude=others)
    (layer,) = quantir.compare(model, quantized, x, check_compiled=False).layers
    assert layer.output_db == pytest.approx(decibels(run(model, x), run(quantized, x)), abs=0.1)
    assert layer.accumulated_db == pytest.approx(layer.local_db, abs=0.1)


def test_clipping_is_counted_after_smoothing():
    model, x = make(PostNorm, "pytorch")
    x, wide = (x * torch.tensor([factor] * 2 + [1.0] * 14) for factor in (0.1, 30.0))
    quantized = quantir.quantize(model, calibration=[x], exclude="down")
    quantizer = quantized.up.input_quantizer
    codes = (quantized.up.smoothing(model.norm(wide)) / quantizer.scale + quantizer.zero_point).round()
    expected = ((codes < -128) | (codes > 127)).float().mean().item()
    assert expected > 0.01

    graph = as_onnx(model, x)
    rounded = quantir.quantize(graph, calibration=[x.numpy()], exclude="*down*")
    for arguments in ((model, quantized, wide), (graph, rounded, wide.numpy())):
        (layer,) = quantir.compare(*arguments, check_compiled=False).layers
        assert layer.clipped == pytest.approx(expected, rel=0.2)


def test_the_rounding_after_a_rectifier_is_the_convolutions_if_no_layer_reads_it():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AvgPool2d(2))
    x = torch.randn(8, 3, 8, 8).numpy()
    graph = as_onnx(model, torch.from_numpy(x))
    quantized = quantir.quantize(graph, calibration=[x])
    assert [node.op_type for node in quantized.graph.node].count("QuantizeLinear") == 2
    (layer,) = quantir.compare(graph, quantized, x, check_compiled=False).layers
    assert layer.output_db == pytest.approx(decibels(run(graph, x), run(quantized, x)), abs=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["pytorch", "onnx"])
@pytest.mark.parametrize("kind", [PreNorm, Residual])
@pytest.mark.parametrize("gain", [3, 10])
def test_layers_of_mixed_precision(kind, framework, gain):
    model, x = make(kind, framework)
    target = decibels(run(model, x), run(quantir.quantize(model, calibration=[x]), x)) + gain
    quantized = quantir.quantize(model, calibration=[x] * 4, min_snr=target)
    report = quantir.compare(model, quantized, x)
    assert all(min(each.local_db, each.accumulated_db) > 30 for each in report.layers), report
    assert all(each.output_db > target - 3 for each in report.layers), report
    assert not report.mismatches(), report


def test_a_float_layer_with_rescaled_outputs_is_not_listed():
    model, x = nn.Sequential(nn.Linear(8, 4), nn.ReLU(), nn.Linear(4, 4)), torch.randn(8, 8)
    edited, divisor = nn.Sequential(nn.Linear(8, 4), nn.ReLU(), nn.Linear(4, 4)), 2.0 ** -torch.arange(4)
    edited[0].weight.copy_(model[0].weight / divisor[:, None])
    edited[0].bias.copy_(model[0].bias / divisor)
    edited[2].weight.copy_(model[2].weight * divisor)
    edited[2].bias.copy_(model[2].bias + 0.01)
    folds = {"0": (Rescaling(), Rescaling(divisor)), "2": (Rescaling(divisor), Rescaling())}
    setattr(edited, FOLDS, as_text(folds))
    # As a part of a larger model.
    (layer,) = quantir.compare(nn.Sequential(model), nn.Sequential(edited), x, check_compiled=False).layers
    assert layer.name == "0.2"
    assert layer.local_db == pytest.approx(decibels(run(model, x), run(edited, x)), abs=1e-2)


def test_a_shift_that_is_folded_into_a_later_add():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        network (float[N,16] x) => (float[N,16] y) {
            h = Gemm(x, w1, b1)
            a = Add(h, offset)
            y = Gemm(a, w2, b2)
        }""")
    random, widths = np.random.default_rng(0), np.float32([30, 30] + [1] * 14)
    w1, w2, x = (random.standard_normal((rows, 16), np.float32) for rows in (16, 16, 128))
    tensors = {"w1": w1 * widths, "b1": x[0], "offset": 99 * widths, "w2": w2 / widths[:, None], "b2": x[1]}
    model.graph.initializer.extend(numpy_helper.from_array(each, name) for name, each in tensors.items())
    quantized = quantir.quantize(model, calibration=[x])
    assert record_of(quantized)["y"][0].shift is not None
    report = quantir.compare(model, quantized, x, check_compiled=False)
    assert [each.local_db > 30 for each in report.layers] == [True, True], report


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_a_language_model_as_a_module_a_folder_and_a_loaded_checkpoint(model_type, tmp_path):
    model, tokens = tiny_model(model_type, num_hidden_layers=1), torch.randint(64, (8, 16))
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1 and ("norm" in name or "ln_" in name):
            parameter[:2] += 20
    model.save_pretrained(tmp_path / "float")
    quantir.quantize(tmp_path / "float", calibration=[tokens], output=tmp_path / "int8")
    module, loaded = quantir.quantize(model, calibration=[tokens]), load_checkpoint(tmp_path / "int8")
    assert record_of(module)
    assert record_of(loaded)
    for pair in ((model, module), (model, loaded), (tmp_path / "float", tmp_path / "int8")):
        report = quantir.compare(*pair, tokens, check_compiled=False)
        assert len(report.layers) == {"llama": 7, "gpt2": 4}[model_type]
        assert all(each.local_db > 25 for each in report.layers), report


@pytest.mark.slow
def test_exported_graphs_get_a_warning():
    model, x = make(PostNorm, "pytorch")
    programs = [torch.export.export(each, (x,)) for each in (model, quantir.quantize(model, calibration=[x]))]
    assert "only the whole model's error" in quantir.compare(*programs, check_compiled=False).notes[0]


@pytest.mark.parametrize("framework", ["pytorch", "onnx"])
def test_a_record_that_does_not_fit(framework):
    model, x = make(PostNorm, framework)
    quantized = quantir.quantize(model, calibration=[x])
    name, nothing, three = next(iter(record_of(quantized))), Rescaling(), Rescaling(torch.ones(3))
    for record, error, message in [
        ("{", quantir.InvalidModelError, "damaged"),
        (as_text({name: (Rescaling(torch.zeros(16)), nothing)}), quantir.InvalidModelError, "not positive"),
        (as_text({"other": (three, nothing)}), quantir.UsageError, "no layer `other`"),
        (as_text({name: (three, nothing)}), quantir.UsageError, "has 3 channels"),
        (as_text({name: (nothing, three)}), quantir.UsageError, "has 3 channels"),
    ]:
        if framework == "onnx":
            onnx.helper.set_model_props(quantized, {FOLDS: record})
        else:
            setattr(quantized, FOLDS, record)
        with pytest.raises(error, match=message):
            quantir.compare(model, quantized, x, check_compiled=False)


@pytest.mark.parametrize(("compiled", "matches"), [([1.0, 0.25], True), ([0.0, 0.5], False)])
def test_a_compiled_layer_may_be_one_of_each_channels_own_steps_away(compiled, matches):
    fold, output = Fold(outputs=Rescaling(torch.tensor([1.0, 0.25]))), np.zeros(2, np.float32)
    simulation = Simulation(output, step=fold.restored_step(1.0, output))
    assert check_against(simulation, np.float32(compiled)).matches == matches
