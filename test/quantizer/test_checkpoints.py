"""Hugging Face models in, compressed-tensors out. transformers is the reader and the oracle."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

import quantir
from quantir.frontend.huggingface.layers import QuantizedLinear
from quantir.quantizer.pytorch import checkpoint
from test.llm.helpers import read_with_transformers
from test.quantizer.models import (
    LEAST_DECIBELS,
    SCHEMES,
    contents,
    decibels,
    edit_config,
    edit_weights,
    language_model,
    options,
    token_ids,
)

DATA = {"input_ids": token_ids()}


@torch.no_grad()
def logits(model):
    ids = DATA["input_ids"]
    return model(input_ids=ids, **{"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})[0]


def saved(model, folder, **keywords):
    model.save_pretrained(folder, **keywords)
    return folder


@pytest.mark.parametrize("scheme", SCHEMES)
def test_transformers_and_our_loader_compute_the_same_from_each_scheme(scheme, tmp_path):
    model = language_model("llama")
    source = saved(model.to(torch.bfloat16), tmp_path / "float")
    before = contents(source)
    output = quantir.quantize(source, output=tmp_path / "out", **options(scheme, DATA))

    theirs, ours = logits(read_with_transformers(output, type(model))), quantir.load_checkpoint(output)
    torch.testing.assert_close(logits(ours), theirs, rtol=0, atol=1e-6)
    assert LEAST_DECIBELS[scheme] < decibels(theirs, logits(model.float())) < 60
    assert ours.model.layers[1].mlp.down_proj.narrow_weight.codes.dtype.itemsize == 1
    assert contents(source) == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["float", "out"]


@pytest.mark.parametrize("name", ["gpt2", "bert", "gemma3", "t5", "albert", "mixtral"])
def test_other_architectures_are_the_same_layer_wise_and_load(name, tmp_path):
    model = language_model(name)
    source = saved(model, tmp_path / "float")
    whole = quantir.quantize(source, "int4", calibration=DATA, output=tmp_path / "whole")
    parts = quantir.quantize(source, "int4", calibration=DATA, output=tmp_path / "parts", layerwise=True)
    assert contents(whole) == contents(parts)
    theirs = logits(read_with_transformers(parts, type(model)))
    torch.testing.assert_close(logits(quantir.load_checkpoint(parts)), theirs, rtol=0, atol=1e-5)
    assert 10 < decibels(theirs, logits(model)) < 60


@pytest.mark.parametrize("scheme", SCHEMES)
def test_layer_wise_from_shards_equals_the_whole_model_in_memory(scheme, tmp_path):
    model = language_model("llama")
    source = saved(model, tmp_path / "float", max_shard_size="40KB")
    assert len(list(source.glob("*.safetensors"))) > 3
    parts = quantir.quantize(source, output=tmp_path / "parts", layerwise=True, **options(scheme, DATA))
    whole = quantir.quantize(model, output=tmp_path / "whole", **options(scheme, DATA))
    assert contents(parts)["model.safetensors"] == contents(whole)["model.safetensors"]
    in_memory = logits(quantir.quantize(model, **options(scheme, DATA)))
    assert torch.equal(in_memory, logits(read_with_transformers(whole, type(model))))


def test_minmax_scales_span_what_the_float_model_feeds_each_layer(tmp_path):
    model = language_model("llama")
    output = quantir.quantize(model, calibration=DATA, method="minmax", layerwise=True, output=tmp_path / "q")
    seen = []
    model.model.layers[1].mlp.down_proj.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    logits(model)
    stored = load_file(output / "model.safetensors")
    scale, zero_point = (
        stored[f"model.layers.1.mlp.down_proj.input_{key}"] for key in ("scale", "zero_point")
    )
    assert float(scale) == pytest.approx(float(seen[0].max() - seen[0].min()) / 255, rel=1e-5)
    assert round(float(seen[0].min() / scale + zero_point)) == -128


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("llama", {"symmetric": False, "group_size": 16}),
        ("llama", {"head": "int8"}),
        ("llama", {"head": "int4", "scheme": "int8-dynamic"}),
        ("bert", {"head": "int8"}),
        ("gpt2", {"symmetric": False}),
    ],
)
def test_weight_options(name, keywords, tmp_path):
    model = language_model(name)
    output = quantir.quantize(
        saved(model, tmp_path / "float"), output=tmp_path / "out", **{"scheme": "int4"} | keywords
    )
    theirs, ours = logits(read_with_transformers(output, type(model))), quantir.load_checkpoint(output)
    torch.testing.assert_close(logits(ours), theirs, rtol=0, atol=1e-5)
    assert decibels(theirs, logits(model)) > 14
    assert isinstance(ours.get_output_embeddings(), QuantizedLinear) == ("head" in keywords)


def test_a_head_that_transformers_could_not_read_is_refused(tmp_path):
    with pytest.raises(quantir.UnsupportedError, match="Leave the head in float"):
        quantir.quantize(language_model("gpt2"), "int4", head="int8", output=tmp_path / "out")


def test_exclusions_match_whole_components(tmp_path):
    model = language_model("llama", num_hidden_layers=11)
    output = quantir.quantize(model, "int4", exclude=["layers.1", "*.[kv]_proj"], output=tmp_path / "out")
    quantized = {key.removesuffix(".weight_packed") for key in load_file(output / "model.safetensors")}
    assert {"model.layers.10.mlp.up_proj", "model.layers.0.self_attn.q_proj"} <= quantized
    assert not {"model.layers.1.mlp.up_proj", "model.layers.0.self_attn.k_proj"} & quantized
    loaded = read_with_transformers(output, type(model))
    assert torch.equal(loaded.model.layers[1].mlp.up_proj.weight, model.model.layers[1].mlp.up_proj.weight)


def test_a_large_output_is_sharded(tmp_path, monkeypatch):
    model = language_model("llama")
    expected = logits(quantir.quantize(model, "int4"))
    monkeypatch.setattr(checkpoint, "SHARD_BYTES", 20_000)
    output = quantir.quantize(model, "int4", output=tmp_path / "out")
    assert len(list(output.glob("model-*.safetensors"))) > 2
    assert torch.equal(logits(read_with_transformers(output, type(model))), expected)
    assert torch.equal(logits(quantir.load_checkpoint(output)), expected)


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5", "mixtral"])
def test_a_16_bit_checkpoint_loads_narrow_and_computes_in_float32(name, tmp_path):
    model = language_model(name)
    source = saved(model.to(torch.bfloat16), tmp_path)
    ours = quantir.load_checkpoint(source)
    torch.testing.assert_close(
        logits(ours), logits(read_with_transformers(source, type(model))), rtol=0, atol=1e-5
    )
    assert ours.get_output_embeddings().narrow_weight.codes.dtype == torch.bfloat16


@pytest.mark.parametrize("preset", ["W8A16", "W4A16_ASYM", "FP8_DYNAMIC", "W8A8"])
def test_checkpoints_written_by_compressed_tensors_itself_load(preset, tmp_path):
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = language_model("llama", hidden_size=128, intermediate_size=256, num_hidden_layers=1)
    apply_quantization_config(
        model, QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    )
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            groups = module.weight.detach().unflatten(1, (module.weight_scale.shape[1], -1))
            parameters = calculate_qparams(*groups.aminmax(dim=-1), module.quantization_scheme.weights)
            module.weight_scale.data, module.weight_zero_point.data = parameters
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(saved(model, tmp_path))
    expected = logits(read_with_transformers(tmp_path, type(model)))
    torch.testing.assert_close(logits(quantir.load_checkpoint(tmp_path)), expected, rtol=0, atol=1e-6)


def shard_outside(folder):
    (folder / "model.safetensors").rename(folder.parent / "elsewhere")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"w": "../elsewhere"}}')


UP = "model.layers.1.mlp.up_proj.weight"
DAMAGE = {
    "no config.json": lambda folder: (folder / "config.json").unlink(),
    "cannot be read as JSON": lambda folder: (folder / "config.json").write_text("{"),
    "neither model.safetensors": lambda folder: (folder / "model.safetensors").unlink(),
    "not a readable safetensors": lambda folder: (path := folder / "model.safetensors").write_bytes(
        path.read_bytes()[:-9]
    ),
    "outside its folder": shard_outside,
    "runs no code from a checkpoint": lambda folder: edit_config(folder, model_type="homemade"),
    "config.json makes it": lambda folder: edit_config(folder, intermediate_size=128),
    "quantized already": lambda folder: edit_config(folder, quantization_config={"quant_method": "awq"}),
    f"has no `{UP}`": lambda folder: edit_weights(folder, lambda tensors: tensors.pop(UP)),
    "holds NaN": lambda folder: edit_weights(folder, lambda tensors: tensors[UP][3, 5].fill_(torch.nan)),
    "or infinite": lambda folder: edit_weights(folder, lambda tensors: tensors[UP][3, 5].fill_(torch.inf)),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_checkpoint_is_refused(message, tmp_path):
    source = saved(language_model("llama"), tmp_path / "float")
    DAMAGE[message](source)
    with pytest.raises(quantir.Error, match=message):
        quantir.quantize(source, "int4", output=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("message", "damage"),
    [
        (
            "method is 'hqq'",
            lambda out: edit_config(out, quantization_config={"quant_method": "hqq"}),
        ),
        ("do not tile", lambda out: edit_weights(out, lambda t: t.update({f"{UP}_scale": torch.ones(5, 2)}))),
        (
            "do not fit",
            lambda out: edit_weights(out, lambda t: t.update({f"{UP}_packed": t[f"{UP}_packed"][1:]})),
        ),
        (f"has no `{UP}_scale`", lambda out: edit_weights(out, lambda t: t.pop(f"{UP}_scale"))),
    ],
)
def test_the_loader_refuses_what_it_cannot_compute(message, damage, tmp_path):
    damage(quantir.quantize(language_model("llama"), "int4", output=tmp_path / "out"))
    with pytest.raises(quantir.Error, match=message):
        quantir.load_checkpoint(tmp_path / "out")


@pytest.mark.slow
def test_a_model_from_the_hub_still_knows_things(tmp_path):
    output = quantir.quantize(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "int4", layerwise=True, output=tmp_path / "out"
    )
    generate = transformers.pipeline("text-generation", str(output), dtype=torch.float32)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    assert (
        "Paris" in generate(question, max_new_tokens=12, do_sample=False)[0]["generated_text"][-1]["content"]
    )
