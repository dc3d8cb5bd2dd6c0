"""Quantizing experts that transformers stacks in one tensor."""

import pytest
import torch
from safetensors.torch import load_file

import quantir
from quantir.frontend.huggingface.mixtures import StackedExperts
from test.frontend.huggingface.test_mixtures import MIXTURES, TEXT, assert_close, experts_of, mixture, routed
from test.llm.helpers import read_with_transformers, tiny_model
from test.quantizer.models import decibels, token_ids
from test.quantizer.test_interchange import quantized, remarks

DATA = token_ids(3, 8)


def small(name, **options):
    return mixture(name, initializer_range=0.1, **options)


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.mark.parametrize("name", MIXTURES)
def test_every_mode_gives_the_same_experts(name, tmp_path, caplog):
    model = small(name)
    whole = quantized(model, tmp_path, "int4", calibration=DATA)
    parts = quantir.quantize(model, "int4", calibration=DATA, layerwise=True, output=tmp_path / "parts")
    assert weights(whole) == weights(parts)
    loaded, in_memory = quantir.load_checkpoint(whole), quantir.quantize(model, "int4", calibration=DATA)
    assert isinstance(experts_of(loaded), StackedExperts)
    assert torch.equal(experts_of(loaded)(*routed(9)), experts_of(in_memory)(*routed(9)))
    assert 10 < decibels(experts_of(loaded)(*routed(9)), experts_of(model)(*routed(9))) < 60
    if name in ("granitemoe", "gpt_oss"):  # transformers reads these only as stacks of floats.
        assert "cannot load" in remarks(caplog)[0]
    else:
        assert_close(loaded(TEXT).logits, read_with_transformers(whole)(TEXT).logits)
        assert not remarks(caplog)


@pytest.mark.parametrize("options", [{"head": "int8"}, {"symmetric": False}])
def test_transformers_reads_the_same_experts_or_quantize_warns(options, tmp_path, caplog):
    folder = quantized(small("mixtral"), tmp_path, "int4", **options)
    assert bool(remarks(caplog)) == ("symmetric" in options)
    if not remarks(caplog):
        assert_close(
            quantir.load_checkpoint(folder)(TEXT).logits, read_with_transformers(folder)(TEXT).logits
        )


def test_transformers_reads_the_weights_of_8_bit_experts(tmp_path, caplog):
    folder = quantized(small("qwen3_moe"), tmp_path, "int8-dynamic")
    ours = experts_of(quantir.load_checkpoint(folder))
    for layer in ours.expert.layers.values():
        layer.input_quantizer = None
    assert_close(ours(*routed(9)), experts_of(read_with_transformers(folder))(*routed(9)))
    assert ["experts' activations" in remark for remark in remarks(caplog)] == [True]


@pytest.mark.parametrize("scheme", ["int4", "int8"])
def test_an_expert_that_no_token_chose_is_quantized_too(scheme):
    model, inputs = small("mixtral"), routed(9)
    experts = experts_of(quantir.quantize(model, scheme, calibration=DATA[:1, :1]))
    assert isinstance(experts, StackedExperts)
    assert experts.expert.layers.down_proj.narrow_weight.codes.dtype == torch.int8
    assert decibels(experts(*inputs), experts_of(model)(*inputs)) > 3
    if scheme == "int8":  # Each expert has a scale of its own for its inputs.
        assert len(experts.expert.layers.down_proj.input_quantizer.scale.unique()) > 1
        compiled = quantir.compile(experts, inputs, cache=False)
        assert all(each.integer for each in compiled.report())
        assert decibels(compiled(*inputs), experts(*inputs)) > 50


def test_excluded_experts_stay_as_transformers_stores_them(tmp_path, caplog):
    folder = quantized(small("gpt_oss"), tmp_path, "int4", exclude="experts")
    assert_close(quantir.load_checkpoint(folder)(TEXT).logits, read_with_transformers(folder)(TEXT).logits)
    assert not [record for record in caplog.records if record.name.startswith("quantir")]


def test_a_router_that_is_a_linear_layer_stays_float(tmp_path):
    layout = {
        "expert_layer_period": 1,
        "expert_layer_offset": 0,
        "attn_layer_period": 1,
        "attn_layer_offset": 0,
    }
    model = tiny_model("jamba", num_hidden_layers=1, num_experts=4, **layout)
    stored = load_file(quantized(model, tmp_path, "int4") / "model.safetensors")
    assert stored["model.layers.0.feed_forward.router.weight"].dtype == torch.float32
    assert "model.layers.0.feed_forward.experts.3.down_proj.weight_packed" in stored
