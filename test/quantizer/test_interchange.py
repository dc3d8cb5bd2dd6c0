"""What `quantize` writes loads in transformers, or `quantize` says that it will not."""

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import quantir
from test.llm.helpers import read_with_transformers, tiny_model
from test.quantizer.models import decibels, edit_weights, token_ids

TEXT = token_ids(1, 17)


def quantized(model, folder, scheme, **options):
    model.save_pretrained(folder / "float")
    return quantir.quantize(folder / "float", scheme, output=folder / "out", **options)


def remarks(caplog):
    messages = (record.getMessage() for record in caplog.records if record.name.startswith("quantir"))
    return [message for message in messages if message.startswith("transformers")]


def test_experts_that_transformers_unstacks_are_written_as_layers(tmp_path, caplog):
    model = tiny_model("llama4_text", intermediate_size_mlp=32, num_local_experts=2, initializer_range=0.1)
    folder = quantized(model, tmp_path, "int4")
    theirs = read_with_transformers(folder)(TEXT).logits
    torch.testing.assert_close(quantir.load_checkpoint(folder)(TEXT).logits, theirs, rtol=0, atol=1e-5)
    assert torch.cosine_similarity(theirs, model(TEXT).logits, dim=-1).median() > 0.8
    assert not remarks(caplog)


@pytest.mark.parametrize("scheme", ["int8-dynamic", "int4"])
def test_a_vision_model_loads_or_gets_a_warning(scheme, tmp_path, caplog):
    config = transformers.Dinov2Config(
        hidden_size=32, num_hidden_layers=1, num_attention_heads=2, image_size=28
    )
    folder = quantized(transformers.Dinov2Model(config).eval(), tmp_path, scheme)
    image = torch.randn(1, 3, 28, 28)
    ours = quantir.load_checkpoint(folder)(image)[0]
    if any("cannot load" in remark for remark in remarks(caplog)):
        with pytest.raises((AssertionError, AttributeError, RuntimeError, ValueError)):
            read_with_transformers(folder, transformers.Dinov2Model)
    else:
        assert decibels(ours, read_with_transformers(folder, transformers.Dinov2Model)(image)[0]) > 60


def test_activations_that_transformers_leaves_in_float_get_a_warning(tmp_path, caplog):
    quantized(tiny_model("gpt2", num_hidden_layers=1), tmp_path, "int8-dynamic")
    assert ["leave the activations" in remark for remark in remarks(caplog)] == [True]


def test_a_module_from_elsewhere_gets_a_warning(tmp_path, caplog):
    quantir.quantize(nn.Sequential(nn.Linear(32, 4)), "int4", output=tmp_path / "out")
    assert ["cannot load" in remark for remark in remarks(caplog)] == [True]


def test_the_base_model_of_a_partly_quantized_checkpoint_loads(tmp_path):
    halves = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{half}_{key}": value for half in ("encoder", "decoder") for key, value in halves.items()}
    tokens = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2, "decoder_start_token_id": 2}
    config = transformers.WhisperConfig(
        vocab_size=96, d_model=32, num_mel_bins=16, max_source_positions=20, **sizes, **tokens
    )
    folder = quantized(
        transformers.WhisperForConditionalGeneration(config), tmp_path, "int4", exclude="encoder"
    )
    inputs = {"input_features": torch.randn(1, 16, 40), "decoder_input_ids": TEXT}
    theirs = read_with_transformers(folder, transformers.AutoModel)(**inputs)[0]
    torch.testing.assert_close(quantir.load_checkpoint(folder).model(**inputs)[0], theirs, rtol=0, atol=1e-5)


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text"])
def test_an_int8_head_makes_a_tied_model_smaller(model_type, tmp_path, caplog):
    model = tiny_model(
        model_type, tie_word_embeddings=True, vocab_size=2048, initializer_range=0.1
    ).bfloat16()
    plain = quantized(model, tmp_path / "plain", "int4")
    narrow = quantized(model, tmp_path / "narrow", "int4", head="int8")
    before, after = ((each / "model.safetensors").stat().st_size for each in (plain, narrow))
    assert after < before
    theirs = read_with_transformers(narrow)(TEXT).logits
    torch.testing.assert_close(quantir.load_checkpoint(narrow)(TEXT).logits, theirs, rtol=0, atol=1e-5)
    assert 25 < decibels(theirs, quantir.load_checkpoint(plain)(TEXT).logits) < 60
    assert not remarks(caplog)


@pytest.mark.parametrize("stored_twice", [False, True])
def test_an_embedding_that_is_tied_to_an_int8_head_is_stored_once(stored_twice, tmp_path):
    tiny_model("llama", tie_word_embeddings=True, num_hidden_layers=1).save_pretrained(tmp_path / "float")
    if stored_twice:
        head, table = "lm_head.weight", "model.embed_tokens.weight"
        edit_weights(tmp_path / "float", lambda tensors: tensors.update({head: tensors[table].clone()}))
    folder = quantir.quantize(tmp_path / "float", "int4", head="int8", output=tmp_path / "out")
    tables = [each for each in load_file(folder / "model.safetensors").values() if each.shape == (257, 32)]
    assert [each.dtype for each in tables] == [torch.int8]
    loaded = quantir.load_checkpoint(folder)
    assert loaded.lm_head.narrow_weight.codes.is_set_to(loaded.model.embed_tokens.narrow_weight.codes)
    theirs = read_with_transformers(folder)(TEXT).logits
    torch.testing.assert_close(loaded(TEXT).logits, theirs, rtol=0, atol=1e-4)
