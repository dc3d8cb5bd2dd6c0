import copy
import json
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization as ao
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

import quantir
from quantir.accuracy.pytorch.pair import TorchPair
from quantir.cli.main import main
from test.llm.helpers import byte_tokenizer, tiny_model


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def decibels(expected, actual):
    return 10 * math.log10(expected.double().square().sum() / (expected - actual).double().square().sum())


def mlp():
    return nn.Sequential(
        nn.Linear(32, 32), nn.ReLU(inplace=True), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 8)
    )


def cnn():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 8, 1),
        nn.Flatten(),
        nn.Linear(8 * 36, 5),
    )
    model[1].weight.uniform_(2, 4)
    model[1].running_mean.normal_(std=0.1)
    return model.eval()


def pt2e(model, example):
    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
    observed = prepare_pt2e(torch.export.export(copy.deepcopy(model), (example,)).module(), quantizer)
    observed(example)
    return convert_pt2e(observed)


def test_every_figure_equals_its_definition():
    model, x = mlp(), torch.randn(64, 32)
    quantized = quantir.quantize(model, "int8", calibration=[x / 2], method="minmax")
    report = quantir.compare(model, quantized, (x,))

    assert [layer.name for layer in report.layers] == ["0", "2", "4"]
    assert report.output_db == pytest.approx(decibels(model(x), quantized(x)))
    for layer, at in zip(report.layers, (0, 2, 4), strict=True):
        exact_input = model[:at](x)
        alone = quantized[at](exact_input)
        assert layer.local_db == pytest.approx(decibels(model[at](exact_input), alone))
        assert layer.accumulated_db == pytest.approx(decibels(model[: at + 1](x), quantized[: at + 1](x)))
        assert layer.output_db == pytest.approx(decibels(model(x), model[at + 1 :](alone)), abs=1e-2)
        quantizer = quantized[at].input_quantizer
        codes = (exact_input / quantizer.scale + quantizer.zero_point).round()
        assert layer.clipped == pytest.approx(((codes < -128) | (codes > 127)).float().mean().item())
        assert layer.clipped > 0
        assert layer.compiled.matches


def test_the_ranking_follows_the_outputs_and_not_the_local_error():
    class TwoBranches(nn.Module):
        def __init__(self):
            super().__init__()
            self.main, self.faint = nn.Linear(16, 16), nn.Linear(16, 16)

        def forward(self, x):
            return {"sum": self.main(x) + 1e-3 * self.faint(x)}

    model, x = TwoBranches(), torch.randn(8, 16)
    quantized = copy.deepcopy(model)
    quantized.main.weight.copy_((model.main.weight * 200).round() / 200)
    quantized.faint.weight.copy_((model.faint.weight * 10).round() / 10)
    for sensitivity, expected in ((True, ["main", "faint"]), (False, ["faint", "main"])):
        report = quantir.compare(model, quantized, x, sensitivity=sensitivity, check_compiled=False)
        assert [layer.name for layer in report.ranked()] == expected


def test_leaving_out_the_first_ranked_layer_restores_the_accuracy():
    model, x = mlp(), torch.randn(64, 32)
    model[0].bias[0], model[2].weight[:, 0] = 300.0, 0.0  # An outlier that stretches the range of layer 2.
    options = {"calibration": [x], "method": "minmax"}
    before = quantir.compare(model, quantir.quantize(model, **options), x, check_compiled=False)
    names = [layer.name for layer in before.main_offenders()]
    assert names == ["2"]
    after = quantir.compare(model, quantir.quantize(model, exclude=names, **options), x, check_compiled=False)
    assert [layer.name for layer in after.layers] == ["0", "4"]
    assert after.output_db > before.output_db + 20


def test_a_pt2e_graph_is_matched_across_its_folded_batch_norm():
    model, x = cnn(), torch.randn(4, 3, 8, 8)
    quantized = pt2e(model, x)
    code = quantized.code
    report = quantir.compare(model, quantized, (x,))
    assert [(layer.name, layer.op) for layer in report.layers] == [
        ("0", "conv2d"),
        ("3", "conv2d"),
        ("5", "linear"),
    ]
    assert all(layer.local_db > 25 and layer.compiled.matches for layer in report.layers)
    assert report.output_db == pytest.approx(decibels(model(x), quantized(x)))
    assert quantized.code == code

    (first, *_) = quantir.compare(model, quantized, (4 * x,), check_compiled=False).layers
    assert first.clipped == pytest.approx((4 * x).abs().gt(x.abs().max()).float().mean().item(), abs=0.1)


def test_torchao_subclasses():
    model, x = mlp(), torch.randn(32, 32)
    quantized = copy.deepcopy(model)
    quantize_(quantized, Int8DynamicActivationInt8WeightConfig())
    report = quantir.compare(model, quantized, x)
    assert len(report.layers) == 3
    assert all(layer.local_db > 30 and layer.compiled.matches for layer in report.layers)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_a_model_in_quantization_aware_training_keeps_its_state():
    model, x = mlp(), torch.randn(32, 32)
    training = copy.deepcopy(model)
    training.qconfig = ao.get_default_qat_qconfig("x86")
    ao.prepare_qat(training, inplace=True)(x)
    state = copy.deepcopy(training.state_dict())
    report = quantir.compare(model, training, 3 * x)
    assert report.layers[0].clipped > 0.05
    assert not report.mismatches()
    assert training.training
    torch.testing.assert_close(training.state_dict(), state, rtol=0, atol=0)


def test_a_layer_that_is_used_twice_has_one_row():
    shared = nn.Linear(32, 32)
    model, x = nn.Sequential(shared, nn.Tanh(), shared), torch.randn(8, 32)
    quantized = copy.deepcopy(model)
    quantized[0].weight.copy_((shared.weight * 300).round() / 300)
    report = quantir.compare(model, quantized, x, check_compiled=False)
    (layer,) = report.layers
    assert layer.clipped is None
    assert layer.output_db == pytest.approx(report.output_db, abs=0.1)


def test_batches_add_up():
    model, x = mlp(), torch.randn(6, 32)
    quantized = quantir.quantize(model, "int4")
    whole = quantir.compare(model, quantized, x, check_compiled=False)
    pieces = quantir.compare(model, quantized, data=x.numpy(), check_compiled=False)
    assert pieces.batches == 6
    assert pieces.output_db == pytest.approx(whole.output_db, abs=1e-3)
    assert [each.output_db for each in pieces.layers] == pytest.approx(
        [each.output_db for each in whole.layers], abs=1e-3
    )


def test_a_wrong_or_failed_compilation_is_reported(monkeypatch):
    def run_compiled(pair, layer, call):
        if layer.name == "4":
            raise quantir.UnsupportedError("no such op")
        return pair.simulate(layer, call).output * np.float32(1.001 if layer.name == "2" else 1)

    monkeypatch.setattr(TorchPair, "run_compiled", run_compiled)
    model = mlp()
    report = quantir.compare(model, quantir.quantize(model, "int4"), torch.randn(4, 32))
    assert [str(layer.compiled) for layer in report.layers] == ["matches", "DIFFERS", "fails"]
    assert "1 of 3 compiled layers match" in str(report)
    assert "4: no such op" in str(report)


def test_the_command_on_exported_programs(tmp_path, capsys):
    model, x = cnn(), torch.randn(2, 3, 8, 8)
    paths = [str(tmp_path / name) for name in ("float.pt2", "int8.pt2")]
    for module, path in zip((model, pt2e(model, x)), paths, strict=True):
        torch.export.save(torch.export.export(module, (x,)), path)
    assert main(["compare", *paths, "--no-compile", "--top", "2", "--html", str(tmp_path / "page.html")]) == 0
    assert "... and 1 more" in capsys.readouterr().out
    assert "int8.pt2 against float.pt2" in (tmp_path / "page.html").read_text()

    # The programs were exported with a positional argument and a batch of 2.
    np.savez(tmp_path / "named.npz", input=torch.randn(5, 3, 8, 8).numpy())
    assert main(["compare", *paths, "--no-compile", "--data", str(tmp_path / "named.npz")]) == 0
    assert "over 2 batches" in capsys.readouterr().out


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_the_command_on_checkpoints_and_text(model_type, tmp_path, capsys):
    tiny_model(model_type, num_hidden_layers=1).save_pretrained(tmp_path / "float")
    byte_tokenizer().save_pretrained(tmp_path / "float")
    quantir.quantize(tmp_path / "float", "int4", output=tmp_path / "int4")
    (tmp_path / "text.txt").write_text("All work and no play. " * 8)
    paths = [str(tmp_path / name) for name in ("float", "int4")]
    assert main(["compare", *paths, "--data", str(tmp_path / "text.txt"), "--no-compile", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert len(report["ranked"]) == {"llama": 7, "gpt2": 4}[model_type]
    assert all(15 < layer["local_db"] < 30 for layer in report["layers"])


@pytest.mark.parametrize(
    ("second", "args", "error", "message"),
    [
        (copy.deepcopy, torch.ones(1, 32), quantir.UsageError, "No layer of the second model"),
        (copy.deepcopy, (), quantir.UsageError, "need inputs"),
        (copy.deepcopy, torch.ones(1, 5), quantir.InputError, "does not run on these inputs"),
        (lambda _: nn.Linear(32, 3), torch.ones(1, 32), quantir.UsageError, "same shapes"),
        (lambda _: "model.onnx", torch.ones(1, 32), quantir.UsageError, "One model is ONNX"),
        (lambda _: 3, torch.ones(1, 32), quantir.UsageError, "not int"),
    ],
)
def test_what_cannot_be_compared(second, args, error, message):
    model = mlp()
    with pytest.raises(error, match=message):
        quantir.compare(model, second(model), args)
