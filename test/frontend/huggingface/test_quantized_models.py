"""Whole models as other tools quantize them, against transformers on the values that they stand for."""

import json

import numpy as np
import pytest
import torch
import transformers

import quantir
from quantir.api.sources import find_model
from test.checkpoint_writers import (
    Method,
    awq,
    bitsandbytes,
    dynamic_fp8,
    fp8,
    gptq,
    modelopt,
    reordered_groups,
    unrounded,
    write_compressed,
    write_model,
    write_mxfp4_experts,
)
from test.llm.helpers import byte_tokenizer, tiny_model
from test.quantizer.models import edit_config, edit_weights, token_ids

TEXT = token_ids(2, 9)
STEPS = (4, 1, 3, 1)
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
MIXTURES = {
    "mixtral": EXPERTS,
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
}
FP8_CACHE = {"type": "float", "num_bits": 8, "strategy": "tensor"}


def tiny(model_type="llama", **options):
    model = tiny_model(model_type, num_hidden_layers=1, **options)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_()
    return model


@torch.no_grad()
def logits(model, **options):
    return model(input_ids=TEXT, **options).logits


def assert_close(actual, wanted):
    torch.testing.assert_close(actual, wanted, rtol=0, atol=2e-4)


def assert_loads(folder, reference):
    loaded = quantir.load_checkpoint(folder)
    assert_close(logits(loaded), logits(reference))
    return loaded


def assert_decodes(folder, reference):
    decoder = quantir.LanguageModel(folder, tokenizer=byte_tokenizer()).decoder
    cache = decoder.new_cache()
    steps = [np.array(decoder.advance(cache, part.tolist())) for part in TEXT[0].split(STEPS)]
    assert_close(torch.tensor(np.stack(steps)), logits(reference)[0, np.cumsum(STEPS) - 1])


METHODS = {
    "gptq": lambda: gptq(group_size=16, order="shuffled"),
    "awq": awq,
    "weight_g_idx": lambda: reordered_groups(group_size=16),
    "nf4": lambda: bitsandbytes(nested=True),
    "block fp8": lambda: fp8((24, 16)),
    "ModelOpt FP8": lambda: modelopt("FP8"),
    "ModelOpt NVFP4": lambda: modelopt("NVFP4"),
}


@pytest.mark.parametrize("name", METHODS)
def test_a_model_loads_with_its_biases(name, tmp_path):
    assert_loads(tmp_path, write_model(tmp_path, tiny("qwen2"), METHODS[name]()))


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_a_model_decodes_and_compiles(name, tmp_path):
    reference = write_model(tmp_path, tiny("qwen2"), METHODS[name]())
    assert_decodes(tmp_path, reference)
    assert_close(quantir.compile(tmp_path)(input_ids=TEXT)["logits"], logits(reference))


def test_layers_may_differ_in_bits_or_stay_float_and_the_head_may_have_codes(tmp_path):
    dynamic = {
        r"-:.*\.up_proj": {},
        r"+:.*\.down_proj": {"bits": 8},
        "lm_head": {"bits": 2, "group_size": -1},
    }
    method, others = (
        gptq().setting(dynamic=dynamic, lm_head=True),
        {"down_proj": gptq(8), "lm_head": gptq(2, -1)},
    )
    loaded = assert_loads(tmp_path, write_model(tmp_path, tiny(), method, ("q_proj", "gate_proj"), **others))
    assert loaded.lm_head.narrow_weight.bits == 2


def test_layers_are_found_and_matched_under_their_stored_names(tmp_path):
    method = gptq().setting(dynamic={r"layers\.0\.mlp\.down": {"bits": 8}})
    reference = write_model(tmp_path, tiny(), method, down_proj=gptq(8))

    def edit(tensors):
        tensors["model.layers.0.mlp.up_proj.bias"] = torch.zeros(64)
        for name in list(tensors):
            tensors[name.removeprefix("model.")] = tensors.pop(name)

    edit_weights(tmp_path, edit)
    assert_loads(tmp_path, reference)


@pytest.mark.parametrize("method", [gptq, bitsandbytes])
def test_gpt2_is_stored_as_if_its_layers_were_linear(method, tmp_path):
    def encode(weight):
        stored, values, round_input = method().encode(weight.T.contiguous())
        return stored, values.T, round_input

    assert_loads(
        tmp_path, write_model(tmp_path, tiny("gpt2"), Method(method().config, encode), ("c_attn", "c_fc"))
    )


def test_a_config_may_lie_under_text_config(tmp_path):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        text_config=tiny().config.to_dict(), vision_config=vision | {"image_size": 28, "patch_size": 14}
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    ignore = ("lm_head", "re:.*vision_tower.*", "re:.*projector.*")
    reference = write_compressed(tmp_path, model, "MXFP4A16", ignore=ignore)
    saved = json.loads((tmp_path / "config.json").read_text())
    moved = saved["text_config"] | {"quantization_config": saved["quantization_config"]}
    edit_config(tmp_path, quantization_config=None, text_config=moved)
    assert_loads(tmp_path, reference)


def test_a_folder_as_auto_gptq_saved_it_loads_and_counts_as_quantized(tmp_path):
    reference = write_model(tmp_path, tiny(), gptq())
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-32g.safetensors")
    edit_config(tmp_path, quantization_config=None)
    (tmp_path / "quantize_config.json").write_text(json.dumps(gptq().config))
    assert_loads(tmp_path, reference)
    assert find_model(tmp_path) == ("checkpoint", tmp_path)
    with pytest.raises(quantir.UsageError, match="quantized already"):
        quantir.quantize(tmp_path, "int4")


@pytest.mark.slow
def test_the_disk_cache_sees_a_change_in_a_config_of_its_own(tmp_path):
    reference = write_model(tmp_path, tiny(), gptq())
    (path := tmp_path / "quantize_config.json").write_text("{}")
    assert_decodes(tmp_path, reference)
    path.write_text('{"checkpoint_format": "marlin"}')
    with pytest.raises(quantir.UnsupportedError, match="marlin"):
        assert_decodes(tmp_path, reference)


# Keys and values

CACHES = {
    "fp8": FP8_CACHE,
    "int8 for each head": {"type": "int", "num_bits": 8, "strategy": "attn_head"},
    "fp8 for each token": FP8_CACHE | {"strategy": "token", "dynamic": True},
}


@pytest.mark.parametrize("name", CACHES)
def test_a_kv_cache_scheme_rounds_keys_and_values(name, tmp_path):
    reference = write_compressed(tmp_path, tiny(), {"weights": {"strategy": "channel"}}, CACHES[name])
    loaded = assert_loads(tmp_path, reference)
    assert_close(logits(loaded, use_cache=False), logits(reference))
    loaded.model.layers[0].self_attn.cache_quantizer.enabled = False
    assert (logits(loaded) - logits(reference)).abs().max() > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("name", CACHES)
def test_a_kv_cache_scheme_decodes_and_compiles(name, tmp_path):
    reference = write_compressed(tmp_path, tiny(), {"weights": {"strategy": "channel"}}, CACHES[name])
    assert_decodes(tmp_path, reference)
    assert_close(quantir.compile(tmp_path)(input_ids=TEXT)["logits"], logits(reference))


@pytest.mark.slow
def test_dynamic_integer_keys_and_values_compile_to_the_bits_of_the_library(tmp_path):
    """A token's peak falls on a tie, where the last bit of a projection decides. So both get one input."""
    scheme = {"type": "int", "num_bits": 4, "strategy": "token", "dynamic": True}
    theirs = write_compressed(tmp_path, tiny(), "UNQUANTIZED", scheme).model.layers[0].self_attn
    ours = quantir.load_checkpoint(tmp_path).model.layers[0].self_attn.cache_quantizer
    pair = tuple(torch.randn(2, 2, 2, 500, 8))
    torch.testing.assert_close(quantir.compile(ours, pair)(*pair), theirs.kv_cache(*pair), rtol=0, atol=0)


@pytest.mark.parametrize("scaled", [False, True])
def test_modelopt_keeps_the_scales_of_the_cache_with_the_projections(scaled, tmp_path):
    reference = write_compressed(tmp_path, tiny(), "UNQUANTIZED", FP8_CACHE)
    attention = reference.model.layers[0].self_attn

    def edit(tensors):
        for side in "kv":
            scale = tensors.pop(f"model.layers.0.self_attn.{side}_scale").reshape(())
            if scaled:
                tensors[f"model.layers.0.self_attn.{side}_proj.{side}_scale"] = scale
            else:
                getattr(attention, f"{side}_scale").fill_(1)

    edit_weights(tmp_path, edit)
    edit_config(tmp_path, quantization_config=None)
    summary = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(summary))
    assert_loads(tmp_path, reference)


# Experts


@pytest.mark.parametrize("method", ["gptq", "weight_g_idx", "nf4"])
@pytest.mark.parametrize("name", MIXTURES)
def test_experts_are_read_as_a_layer_each(name, method, tmp_path):
    loaded = assert_loads(tmp_path, write_model(tmp_path, tiny(name, **MIXTURES[name]), METHODS[method]()))
    assert not list(loaded.model.layers[0].mlp.experts.parameters())


def test_experts_that_stay_float_stay_stacked(tmp_path):
    assert_loads(tmp_path, write_model(tmp_path, tiny("mixtral", **EXPERTS), awq(), ("_proj",)))


def test_the_experts_of_gpt_oss_are_read_from_stacks_of_mxfp4(tmp_path):
    write_mxfp4_experts(tmp_path, model := tiny("gpt_oss", **EXPERTS))
    assert not list(assert_loads(tmp_path, model).model.layers[0].mlp.experts.parameters())
    key = "model.layers.0.mlp.experts.down_proj_scales"
    edit_weights(tmp_path, lambda tensors: tensors.update({key: tensors[key][1:]}))
    with pytest.raises(quantir.InvalidModelError, match=key):
        quantir.load_checkpoint(tmp_path)


def round_the_inputs_of_experts(model, round_input):
    """transformers' stacked experts have no layers to hook, so this runs each token through its own."""
    stacked = model.model.layers[0].mlp.experts

    def forward(x, numbers, weights):
        gate, up = (stacked.gate_up_proj[numbers] @ round_input(x)[:, None, :, None])[..., 0].chunk(2, -1)
        hidden = round_input(stacked.act_fn(gate) * up)
        return ((stacked.down_proj[numbers] @ hidden[..., None])[..., 0] * weights[..., None]).sum(1)

    stacked.forward = forward
    return model


def test_experts_round_their_inputs(tmp_path):
    reference = write_model(tmp_path, tiny("qwen3_moe", **MIXTURES["qwen3_moe"]), fp8((16, 16)))
    assert_loads(tmp_path, round_the_inputs_of_experts(reference, dynamic_fp8(16)))


@pytest.mark.slow
@pytest.mark.parametrize(("method", "round_input"), [(gptq(), unrounded), (fp8((16, 16)), dynamic_fp8(16))])
def test_experts_decode_and_compile(method, round_input, tmp_path):
    reference = round_the_inputs_of_experts(
        write_model(tmp_path, tiny("mixtral", **EXPERTS), method), round_input
    )
    assert_close(quantir.compile(tmp_path)(input_ids=TEXT)["logits"], logits(reference))
    assert_decodes(tmp_path, reference)


@pytest.mark.slow
def test_gpt_oss_compiles(tmp_path):
    write_mxfp4_experts(tmp_path, model := tiny("gpt_oss", **EXPERTS))
    assert_close(quantir.compile(tmp_path)(input_ids=TEXT)["logits"], logits(model))
