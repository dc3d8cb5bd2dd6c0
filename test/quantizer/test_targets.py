"""Asking for an accuracy or a size, and being told what a run cost."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import quantir
from quantir.cli.main import main
from quantir.frontend.huggingface.layers import QuantizedEmbedding
from test.llm.helpers import read_with_transformers
from test.quantizer.models import (
    GraphBuilder,
    decibels,
    language_model,
    onnx_cnn,
    run_onnx,
    samples_for,
    token_ids,
)

pytestmark = pytest.mark.usefixtures("seeded_and_without_gradients")


class Fragile(nn.Module):
    """The middle layer's rows differ in size by a factor of 300, which no static scale can serve."""

    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = (nn.Linear(32, 32, bias=False) for _ in range(3))

    def forward(self, x):
        sizes = torch.logspace(0, 2.5, x.shape[1])[:, None]
        return self.last(self.middle(self.first(x).tanh() * sizes).div(sizes).tanh())


def fragile():
    data, unseen = torch.randn(2, 8, 16, 32)
    return Fragile().eval(), data, unseen


def summarized(*args, **keywords):
    summaries = []
    return quantir.quantize(*args, **keywords, report=summaries.append), summaries[0]


def test_every_run_with_data_reports_its_error_and_warns_of_a_large_one(caplog, capsys):
    model, data, unseen = fragile()
    quantized, summary = summarized(model, calibration=data, validation=[unseen])
    assert summary.snr == pytest.approx(decibels(quantized(unseen), model(unseen)), abs=0.01)
    assert f"a large error: the signal-to-noise ratio is {summary.snr:.1f} dB" in caplog.text
    caplog.clear()
    quantir.quantize(model, "int8-dynamic", calibration=data.repeat(2, 1, 1))
    assert "dB, on 1 held-out batch" in capsys.readouterr().err
    assert not caplog.text


def test_held_out_samples_are_kept_from_calibration():
    model, data, _ = fragile()
    data = data.repeat(2, 1, 1)[:10]
    data[-1] *= 1000
    quantized, summary = summarized(model, calibration=data)
    assert quantized.first.input_quantizer.scale < 0.1
    assert summary.is_held_out


def test_only_the_layer_that_needs_it_is_raised():
    model, data, unseen = fragile()
    quantized, summary = summarized(model, calibration=data, min_snr=30)
    assert summary.precisions == {"first": "int8", "middle": "int8-dynamic", "last": "int8"}
    assert decibels(quantized(unseen), model(unseen)) > 30
    assert "int8-dynamic: middle" in str(summary)


def test_a_raised_layer_is_fitted_as_for_dynamic_scales():
    model, data = nn.Sequential(nn.Linear(32, 32)), torch.randn(8, 16, 32)
    data[:, 0, 3] = 100  # Only a static scale makes the other tokens pay for this one.
    static, dynamic, raised = (
        quantir.quantize(model, calibration=data, validation=data[:2], **each)[0].narrow_weight.codes
        for each in ({}, {"scheme": "int8-dynamic"}, {"min_snr": 46})
    )
    assert torch.equal(raised, dynamic)
    assert not torch.equal(raised, static)


def test_16_bit_activations_run_on_integer_kernels():
    model, data, unseen = fragile()
    quantized, summary = summarized(model, calibration=data, min_snr=42)
    assert "int8 with 16-bit activations" in summary.precisions.values()
    compiled = quantir.compile(quantized, (unseen,))
    assert decibels(compiled(unseen), model(unseen)) > 42
    integer = sum(each.integer for each in compiled.report().contractions)
    assert integer == sum(each != "float" for each in summary.precisions.values())


def test_a_metric_is_met_by_the_model_that_is_returned():
    model, data, unseen = fragile()

    def metric(candidate):
        return -float((candidate(unseen) - model(unseen)).abs().max())

    quantized, summary = summarized(model, calibration=data, metric=metric, min_metric=-0.02)
    assert metric(quantized) == summary.score >= -0.02 > metric(quantir.quantize(model, calibration=data))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"min_snr": 90}, r"cannot be met by a quantized model.* 2 in float.* dB"),
        ({"max_bytes": 1000}, "cannot be met: the smallest model"),
        ({"min_snr": float("nan")}, "finite number"),
        ({"min_metric": 1}, "go together"),
        ({"metric": 1, "min_metric": 1}, "must be a function"),
        ({"min_snr": 30, "scheme": "int4", "calibration": None}, "needs calibration data"),
        ({"embeddings": "int8"}, "no embedding"),
    ],
)
def test_a_target_that_cannot_be_met_is_explained(keywords, message, tmp_path):
    model, data, _ = fragile()
    with pytest.raises(quantir.Error, match=message):
        quantir.quantize(model, **{"calibration": data} | keywords, output=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("scheme", "least"), [("int8", 43), pytest.param("int4", 35, marks=pytest.mark.slow)]
)
def test_transformers_reads_a_checkpoint_of_mixed_precisions(scheme, least, tmp_path):
    model, unseen = language_model("llama", num_hidden_layers=1), token_ids(seed=2)
    output, summary = summarized(
        model, scheme, calibration=token_ids(8), min_snr=least, output=tmp_path / "q"
    )
    assert len(set(summary.precisions.values())) > 1
    theirs = read_with_transformers(output, type(model))(unseen).logits
    torch.testing.assert_close(quantir.load_checkpoint(output)(unseen).logits, theirs, rtol=0, atol=1e-5)
    assert decibels(theirs, model(unseen).logits) > least - 0.5


@pytest.mark.slow
def test_a_larger_budget_buys_accuracy_and_is_kept_to(tmp_path):
    model, found = language_model("llama"), []
    for budget in (140_000, 170_000, 250_000):
        output, summary = summarized(
            model, "int4", calibration=token_ids(), max_bytes=budget, output=tmp_path / str(budget)
        )
        assert sum(path.stat().st_size for path in output.iterdir()) <= budget
        found.append(summary.snr)
    assert found[0] < found[1] < found[2]


@pytest.mark.parametrize("layerwise", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_command_meets_a_target_for_onnx(layerwise, tmp_path, capsys):
    model = onnx_cnn()
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    np.save(tmp_path / "data.npy", samples_for(model, 24))
    arguments = [tmp_path / "m.onnx", "-o", tmp_path / "q.onnx", "--calibration", tmp_path / "data.npy"]
    flags = [
        "--scheme",
        "int8",
        "--min-snr",
        "48",
        "--json",
        *["--layerwise", "--block-bytes", "1"] * layerwise,
    ]
    assert main(["quantize", *map(str, arguments), *flags]) == 0
    printed, unseen = json.loads(capsys.readouterr().out), samples_for(model, 32, seed=2)
    assert printed["snr"] > 48
    assert set(printed["precisions"].values()) not in ({"int8"}, {"float"})
    assert decibels(run_onnx(tmp_path / "q.onnx", unseen), run_onnx(model, unseen)) > 47


def test_embeddings_take_a_quarter_of_the_room_if_asked(tmp_path):
    model, ids = language_model("llama", num_hidden_layers=1, tie_word_embeddings=False), token_ids()
    in_memory = quantir.quantize(model, "int4", embeddings="int8")
    output = quantir.quantize(model, "int4", embeddings="int8", output=tmp_path / "out")
    assert isinstance(in_memory.model.embed_tokens, QuantizedEmbedding)
    assert decibels(in_memory.model.embed_tokens(ids), model.model.embed_tokens(ids)) > 40
    theirs = read_with_transformers(output, type(model))(ids).logits
    for ours in (in_memory, quantir.load_checkpoint(output)):
        torch.testing.assert_close(ours(ids).logits, theirs, rtol=0, atol=1e-5)

    g = GraphBuilder()
    rows = g("Gather", g.weight(4096, 64), g("ArgMax", "x", axis=1, keepdims=0))
    graph = g.model(["batch", 64], g("MatMul", rows, g.weight(64, 8)), ["batch", 8])
    x = samples_for(graph, 32)
    quantized = quantir.quantize(graph, calibration=[x], embeddings="int8")
    assert quantized.ByteSize() < 0.3 * graph.ByteSize()
    assert decibels(run_onnx(quantized, x), run_onnx(graph, x)) > 35
