"""Compiled models of each kind against transformers."""

import json

import numpy as np
import pytest
import soundfile
import torch
import transformers

import quantir
from e2e_tests.speech_models import recording
from quantir.cli.main import main
from test.llm.helpers import ARCHITECTURES, byte_tokenizer, tiny_model

TOKENS = np.random.default_rng(0).integers(0, 256, 200)
DYNAMIC_ROPE = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
LONG_ROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.2, 1.5, 2.0],
    "long_factor": [3.0, 5.0, 9.0, 20.0],
}


def compiled(model, **options):
    return quantir.LanguageModel(model, tokenizer=byte_tokenizer(), cache=False, **options)


def assert_generates_like_transformers(ours, model, prompts, count=12):
    generations = ours.stream_batch(prompts, max_new_tokens=count)
    for prompt, generation in zip(prompts, generations, strict=True):
        tokens = torch.tensor([ours.tokenizer.encode(prompt)])
        output = model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count)
        list(generation)
        assert generation.tokens == output[0, len(prompt) :].tolist()
        assert len(set(generation.tokens)) > 2


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


@pytest.mark.parametrize(
    "model_type",
    [
        "lfm2",
        "mamba2",
        *slow("bloom", "gemma2", "gemma4_text", "gpt2", "gpt_oss", "gptj", "llama4_text", "mamba"),
        *slow("deepseek_v3", "mistral", "mixtral", "qwen3", "qwen3_5_text"),
    ],
)
def test_logits_alone_and_together(model_type):
    model = tiny_model(model_type, **ARCHITECTURES[model_type])
    decoder, expected = compiled(model).decoder, model(torch.tensor(TOKENS[None]), use_cache=False).logits[0]
    caches, alone = [decoder.new_cache() for _ in range(3)], {}
    for start, end in [(0, 1), (1, 9), (9, 10), (10, 150), (150, 151)]:
        alone[end] = decoder.advance(caches[0], TOKENS[start:end])
        np.testing.assert_allclose(alone[end], expected[end - 1], atol=2e-3)
    assert decoder.prefill
    for start, end in [(0, 1), (1, 9)]:
        decoder.advance(caches[1], TOKENS[start:end])
    together = decoder.advance_together(caches[1:], TOKENS[[9, 0]])
    np.testing.assert_array_equal(together, [alone[10], alone[1]])

    # A state cannot go back to the tokens that a text shares with the next.
    assert caches[0].rewind_to([*TOKENS[:5], 256]) == (0 if decoder.layout.has("fixed") else 5)
    logits = decoder.advance(caches[0], TOKENS[len(caches[0].tokens) : 8])
    np.testing.assert_allclose(logits, expected[7], atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"rope_parameters": DYNAMIC_ROPE, "max_position_embeddings": 10}),
        ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 10}),
    ],
)
def test_rotary_embeddings_that_go_by_the_length_of_the_text(model_type, options):
    model = tiny_model(model_type, **options)
    ours = compiled(model, draft="ngram")
    assert_generates_like_transformers(ours, model, ["A text that is long", "Short"])
    assert_generates_like_transformers(ours, model, ["Shorts"])


def test_a_model_with_a_state_takes_no_draft():
    with pytest.raises(quantir.UnsupportedError, match="cannot go back"):
        compiled(tiny_model("mamba", num_hidden_layers=1, state_size=4), draft="ngram")


@pytest.mark.parametrize("model_type", ["t5", *slow("bart", "m2m_100")])
def test_an_encoder_and_a_decoder(model_type):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    layers = {"num_hidden_layers": 3, "num_decoder_layers": 3, "decoder_layers": 3}
    sizes["decoder_attention_heads"] = 4
    tokens = {"decoder_start_token_id": 0, "pad_token_id": 0, "forced_eos_token_id": 256}
    options = sizes | layers | tokens | {"init_std": 0.5, "initializer_factor": 2.0}
    model = tiny_model(model_type, transformers.AutoModelForSeq2SeqLM, **options)
    decoder = compiled(model).decoder
    for source in (TOKENS[100:101], TOKENS[100:125]):
        inputs = {"input_ids": source, "decoder_input_ids": TOKENS[:12]}
        expected = model(**{name: torch.tensor(x[None]) for name, x in inputs.items()}).logits[0]
        cache = decoder.new_cache(source)
        logits = [decoder.advance(cache, [token]) for token in TOKENS[:12]]
        np.testing.assert_allclose(logits, expected, atol=2e-4 * expected.abs().max())


@pytest.mark.slow
def test_t5_translates():
    model = quantir.LanguageModel("google-t5/t5-small", cache=False)
    assert model.generate("translate English to German: The house is wonderful.") == "Das Haus ist wunderbar."


@pytest.mark.slow
def test_whisper_transcribes_a_file_with_the_tokens_of_transformers(tmp_path, capsys, monkeypatch):
    import soxr

    name, sentence = "openai/whisper-tiny", recording(22050)
    monkeypatch.setenv("QUANTIR_CACHE_DIR", str(tmp_path / "cache"))
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    reference = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    for repeats, rate in [(1, 16000), (1, 44100), (12, 16000)]:
        sound = soxr.resample(np.tile(sentence, repeats), 22050, rate)
        soundfile.write(tmp_path / "speech.wav", np.stack([sound, sound], 1), rate, "FLOAT")
        assert main(["transcribe", name, str(tmp_path / "speech.wav"), "--json"]) == 0
        ours = json.loads(capsys.readouterr().out)
        options = {"truncation": False, "padding": "longest"} if repeats > 1 else {}
        heard = soxr.resample(sound, rate, 16000) if rate != 16000 else sound
        features = extractor(heard, sampling_rate=16000, return_tensors="pt", **options).input_features
        assert ours["tokens"] == reference.generate(features, return_timestamps=repeats > 1)[0].tolist()
        assert (ours["language"], "small boat" in ours["text"]) == ("en", True)

    (tmp_path / "speech.wav").write_text("not a sound")
    model = quantir.LanguageModel(name)
    with pytest.raises(quantir.InputError, match="not a sound file"):
        model.transcribe(tmp_path / "speech.wav")
    with pytest.raises(quantir.UsageError, match="`language` is 'english'"):
        model.transcribe(sentence, language="english")
    with pytest.raises(quantir.UsageError, match="takes sound"):
        model.generate("Hello")
