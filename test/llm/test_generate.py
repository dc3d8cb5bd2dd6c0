"""Compiled models against transformers, which reads the same checkpoints."""

import json
import pickle
import shutil

import numpy as np
import pytest
import torch

import quantir
from quantir.cli.main import main
from quantir.llm.decoder import PREFILL_CHUNK
from test.llm.helpers import ARCHITECTURES, TEMPLATE, byte_tokenizer, read_with_transformers, tiny_model

PROMPT = "The quick brown fox"


@pytest.fixture(scope="module")
def cache_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A Llama with int4 layers, and a bfloat16 head that is tied to its embedding."""
    source = tmp_path_factory.mktemp("float")
    tiny_model("llama", tie_word_embeddings=True).to(torch.bfloat16).save_pretrained(source)
    byte_tokenizer(TEMPLATE).save_pretrained(source)
    return quantir.quantize(source, "int4", output=tmp_path_factory.mktemp("int4") / "model")


@pytest.fixture(scope="module")
def model(checkpoint, cache_folder):
    return quantir.LanguageModel(checkpoint, cache=cache_folder)


@pytest.fixture(scope="module")
def reference(checkpoint):
    return read_with_transformers(checkpoint)


def assert_same_logits(model, reference, pieces):
    tokens = np.random.default_rng(0).integers(0, 256, sum(pieces))
    expected = reference(torch.tensor(tokens[None])).logits[0].numpy()
    cache = model.decoder.new_cache()
    for end, count in zip(np.cumsum(pieces), pieces, strict=True):
        logits = model.decoder.advance(cache, tokens[end - count : end])
        np.testing.assert_allclose(logits, expected[end - 1], atol=5e-4)
    for step in (model.decoder.prefill, model.decoder.decode):
        assert "fused-attention" in [each.kernel for each in step.report()]


@pytest.mark.parametrize(
    "pieces", [[1, 1, 1, 2], [7, 1, 1, 17, 1], [PREFILL_CHUNK + 1, 1], [PREFILL_CHUNK + 30]]
)
def test_logits_of_an_int4_llama(model, reference, pieces):
    assert_same_logits(model, reference, pieces)


def test_prefill_and_decode_hold_one_copy_of_the_weights(model):
    prefill, decode = model.decoder.prefill, model.decoder.decode
    assert prefill.program is decode.program is prefill.entry_point("decode").program
    assert [each.kernel for each in prefill.report()] != [each.kernel for each in decode.report()]
    # 18,432 codes of 4 bits, an embedding and a padded head of 16 bits, and a little for scales and norms.
    weights = 18_432 // 2 + 2 * 32 * (257 + 272)
    assert weights <= prefill.program.weights.size < weights + 18_432 // 4


def test_a_decoder_and_its_cache_survive_pickling(model):
    cache = model.decoder.new_cache()
    model.decoder.advance(cache, [1, 2, 3])
    decoder, copy = pickle.loads(pickle.dumps((model.decoder, cache)))
    assert decoder.prefill.program is decoder.decode.program
    np.testing.assert_array_equal(decoder.advance(copy, [4]), model.decoder.advance(cache, [4]))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["gemma2", "gemma4_text", "gpt2", "mistral", "qwen3"])
def test_logits_of_other_families(model_type):
    other = tiny_model(model_type, **ARCHITECTURES[model_type])
    assert_same_logits(
        quantir.LanguageModel(other, tokenizer=byte_tokenizer(), cache=False), other, [9, 1, 1, 3]
    )


@pytest.mark.slow
def test_logits_of_a_model_whose_embedding_shares_the_codes_of_its_head(tmp_path):
    source = tiny_model("llama", num_hidden_layers=1, tie_word_embeddings=True, sliding_window=4)
    folder = quantir.quantize(source, "int4", head="int8", output=tmp_path / "out")
    model = quantir.LanguageModel(folder, tokenizer=byte_tokenizer(), cache=False)
    assert_same_logits(model, read_with_transformers(folder), [9, 1, 1, 3])


@pytest.mark.parametrize("penalty", [1.0, 1.5])
def test_greedy_text_is_that_of_transformers(model, reference, penalty):
    generation = model.stream(PROMPT, max_new_tokens=20, repetition_penalty=penalty)
    text = "".join(generation)
    prompt = torch.tensor([model.tokenizer.encode(f"[user]{PROMPT}>")])
    expected = reference.generate(prompt, max_new_tokens=20, repetition_penalty=penalty)[0, prompt.shape[1] :]
    assert generation.tokens == expected.tolist()
    assert text == generation.text == model.tokenizer.decode(expected, skip_special_tokens=True)


def test_a_seed_repeats_the_draws(model):
    first, again, other = (
        model.generate(PROMPT, max_new_tokens=12, temperature=2, seed=n) for n in (1, 1, 2)
    )
    assert first == again != other


def test_a_shared_beginning_is_read_once(model):
    model.generate("something else", max_new_tokens=1, chat=False)
    expected = model.generate(PROMPT + " jumps", max_new_tokens=8, chat=False)
    model.generate(PROMPT + " sleeps", max_new_tokens=8, chat=False)
    generation = model.stream(PROMPT + " jumps", max_new_tokens=8, chat=False)
    assert "".join(generation) == expected
    assert generation.reused_tokens == len(PROMPT) + 1


def test_streams_that_overlap_keep_their_own_caches(model):
    expected = [model.generate(prompt, max_new_tokens=12) for prompt in ("one", "two")]
    streams = [model.stream(prompt, max_new_tokens=12) for prompt in ("one", "two")]
    while any([next(stream, None) for stream in streams]):  # noqa: C419 (both streams take a turn)
        pass
    assert [stream.text for stream in streams] == expected


def test_each_way_of_finishing(model, monkeypatch):
    def finish(prompt=PROMPT, **options):
        generation = model.stream(prompt, chat=False, **options)
        list(generation)
        return generation

    monkeypatch.setattr(model, "end_tokens", set())
    whole = finish(max_new_tokens=10)
    assert (whole.finish_reason, len(whole.tokens)) == ("length", 10)
    assert finish(max_new_tokens=0).text == ""

    stopped = finish(stop=whole.text[3:5])
    assert (stopped.finish_reason, stopped.text) == ("stop", whole.text.partition(whole.text[3:5])[0])

    full = finish("x" * (model.context_length - 2))
    assert (full.finish_reason, len(full.tokens)) == ("context", 3)
    with pytest.raises(quantir.InputError, match="321 tokens, and the model's context holds 320"):
        finish("x" * 321)

    monkeypatch.setattr(model, "end_tokens", {whole.tokens[0]})
    ended = finish()
    assert (ended.finish_reason, ended.text) == ("end", "")


@pytest.mark.parametrize("change", [lambda folder: (folder / "config.json").write_text("{}"), shutil.rmtree])
def test_a_checkpoint_that_changes_meanwhile_is_not_cached(change, model, checkpoint, tmp_path, monkeypatch):
    copy = shutil.copytree(checkpoint, tmp_path / "model")

    def build_and_change(*_):
        change(copy)
        return model.decoder.decode.program

    monkeypatch.setattr("quantir.llm.compiling._export", lambda *_: {})
    monkeypatch.setattr("quantir.api.lowering.build_entry_points", build_and_change)
    quantir.LanguageModel(copy, cache=tmp_path / "cache")
    assert not list((tmp_path / "cache").iterdir())


def test_the_function_and_the_command_reuse_the_compiled_model(
    model, checkpoint, cache_folder, monkeypatch, capsys
):
    expected = model.generate(PROMPT, max_new_tokens=6)
    monkeypatch.setenv("QUANTIR_CACHE_DIR", str(cache_folder))
    monkeypatch.delenv("QUANTIR_CACHE_MB", raising=False)
    assert quantir.generate(checkpoint, PROMPT, max_new_tokens=6) == expected

    assert main(["generate", str(checkpoint), "--prompt", PROMPT, "-n", "6"]) == 0
    out, err = capsys.readouterr()
    assert out == expected + "\n"
    assert "in the cache" in err
    assert "tokens/s" in err

    assert main(["generate", str(checkpoint), "--prompt", PROMPT, "-n", "6", "--json", "--quiet"]) == 0
    assert json.loads(capsys.readouterr().out)["text"] == expected


def test_what_is_missing_is_named(tmp_path):
    with pytest.raises(quantir.InvalidModelError, match=r"no config\.json"):
        quantir.generate(tmp_path, PROMPT)
    tiny_model("llama").save_pretrained(tmp_path)
    with pytest.raises(quantir.UsageError, match="no tokenizer"):
        quantir.generate(tmp_path, PROMPT)
    with pytest.raises(quantir.UsageError, match="not Linear"):
        quantir.generate(torch.nn.Linear(1, 1), PROMPT)


@pytest.mark.slow
def test_a_real_model_goes_from_the_hub_to_an_answer(tmp_path):
    folder = quantir.quantize(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "int4", output=tmp_path / "smol", layerwise=True
    )
    model = quantir.LanguageModel(folder, cache=False)
    assert "Paris" in model.generate("What is the capital of France?", max_new_tokens=20)
    assert_same_logits(model, read_with_transformers(folder), [20, 1, 1])
