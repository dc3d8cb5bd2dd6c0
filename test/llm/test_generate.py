"""Compiled models against transformers, which reads the same checkpoints."""

import io
import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import quantir
from quantir.cli.main import main
from quantir.llm.decoder import PREFILL_CHUNK
from quantir.llm.tracing.exporting import Exported
from test.llm.helpers import TEMPLATE, byte_tokenizer, read_with_transformers, tiny_model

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
    # 18,432 codes of 4 bits, a padded head of 16 bits that is the embedding too, and some scales and norms.
    weights = 18_432 // 2 + 2 * 32 * 272
    assert weights <= prefill.program.weights.size < weights + 18_432 // 4


def test_a_decoder_and_its_cache_survive_pickling(model):
    cache = model.decoder.new_cache()
    model.decoder.advance(cache, [1, 2, 3])
    decoder, copy = pickle.loads(pickle.dumps((model.decoder, cache)))
    assert decoder.prefill.program is decoder.decode.program
    np.testing.assert_array_equal(decoder.advance(copy, [4]), model.decoder.advance(cache, [4]))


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


@pytest.mark.parametrize("threads", [1, 3])
def test_texts_decoded_together_have_the_bits_of_each_alone(model, threads, monkeypatch):
    decoder, random = model.decoder, np.random.default_rng(0)
    prompts = [random.integers(0, 256, length) for length in (1, 300, 62, *range(2, 18))]
    tokens = random.integers(0, 256, (3, len(prompts)))
    alone, together = ([decoder.new_cache() for _ in prompts] for _ in range(2))
    for cache, prompt in zip(alone + together, prompts * 2, strict=True):
        decoder.advance(cache, prompt)
    wanted = [[decoder.advance(cache, [x]) for cache, x in zip(alone, row, strict=True)] for row in tokens]
    monkeypatch.setattr(decoder.decode, "threads", threads)
    for row, logits, kept in zip(tokens, wanted, (np.s_[:], np.s_[::-1], np.s_[1::3]), strict=True):
        np.testing.assert_array_equal(decoder.advance_together(together[kept], row[kept]), logits[kept])


@pytest.mark.parametrize("options", [{}, {"temperature": 1.5, "seed": 3, "stop": ["e", "a", "0"]}])
def test_a_batch_gives_the_text_of_each_prompt(model, options):
    prompts = ["x" * 310, *(PROMPT[:length] for length in range(1, 20))]
    options |= {"max_new_tokens": 12}
    wanted = [model.generate(prompt, **options) for prompt in prompts]
    assert model.generate_batch(prompts, **options) == wanted
    first, second = model.stream_batch(["one", "two"], max_new_tokens=4)
    list(first)
    assert len(second.tokens) == 4


@pytest.mark.parametrize(
    ("draft", "options"), [("ngram", {}), ("itself", {}), ("itself", {"temperature": 0.5, "seed": 1})]
)
def test_guessing_ahead_leaves_the_text_unchanged(model, checkpoint, cache_folder, draft, options):
    draft = checkpoint if draft == "itself" else draft
    guessing = quantir.LanguageModel(checkpoint, draft=draft, cache=cache_folder)
    # The prompt holds the model's own words, and the text ends with the context.
    prompt = (PROMPT + model.generate(PROMPT, chat=False, max_new_tokens=8)) * 3
    wanted, actual = (
        each.stream(prompt, chat=False, max_new_tokens=400, **options) for each in (model, guessing)
    )
    assert list(actual) == list(wanted)
    assert (actual.tokens, actual.finish_reason) == (wanted.tokens, wanted.finish_reason)
    assert 0 < actual.accepted_tokens <= actual.guessed_tokens


def test_rounded_activations_and_a_narrow_cache_stay_near_the_answer(model, checkpoint):
    fast = quantir.LanguageModel(checkpoint, activations="int8", kv_cache="float16", cache=False).decoder
    assert sum(each.integer for each in fast.decode.report()) == 7
    assert {spec.dtype for spec in fast.layout.state} == {"float16"}
    caches = [each.new_cache() for each in (fast, model.decoder)]
    for tokens in (list(range(40)), [7]):
        actual, wanted = (
            each.advance(x, tokens) for each, x in zip((fast, model.decoder), caches, strict=True)
        )
        assert 0 < np.linalg.norm(actual - wanted) < 0.1 * np.linalg.norm(wanted)
    with pytest.raises(quantir.InputError, match="another model"):
        fast.advance(caches[1], [1])
    with pytest.raises(quantir.UsageError, match="has none"):
        quantir.LanguageModel(tiny_model("llama"), tokenizer=byte_tokenizer(), activations="int8")
    with pytest.raises(quantir.UsageError, match="Choose from: float32"):
        quantir.LanguageModel(checkpoint, kv_cache="int4")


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

    exported = Exported({}, model.decoder.layout, model.settings, [model.decoder.prefill.signature])
    monkeypatch.setattr("quantir.llm.tracing.exporting.export", lambda *_: exported)
    monkeypatch.setattr("quantir.api.lowering.build_entry_points", build_and_change)
    quantir.LanguageModel(copy, tokenizer=model.tokenizer, cache=tmp_path / "cache")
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


def test_a_later_start_imports_neither_torch_nor_transformers(model, checkpoint, cache_folder):
    program = """
import sys
import quantir
model = quantir.LanguageModel(sys.argv[1], cache=sys.argv[2])
slow = {"huggingface_hub", "ml_dtypes", "torch", "torch_mlir", "transformers"}
print(ascii(model.generate(sys.argv[3], max_new_tokens=6)), slow & sys.modules.keys())
"""
    command = [sys.executable, "-c", program, checkpoint, cache_folder, PROMPT]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed == f"{model.generate(PROMPT, max_new_tokens=6)!a} set()\n"


@pytest.fixture
def command(model, checkpoint, cache_folder, monkeypatch, capsys):
    def run(*options, typed=""):
        monkeypatch.setenv("QUANTIR_CACHE_DIR", str(cache_folder))
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        assert main(["generate", str(checkpoint), *options]) == 0
        return capsys.readouterr()

    return run


def test_a_chat_keeps_its_conversation_and_its_cache(model, command):
    first = model.generate("Hi", max_new_tokens=3)
    turns = [("user", "Hi"), ("assistant", first), ("user", "More")]
    second = model.generate([{"role": role, "content": text} for role, text in turns], max_new_tokens=3)
    out, err = command("-n", "3", typed=f"Hi\n\n{'x' * 400}\nMore\n/new\nHi\n")
    assert out == f"{first}\n{second}\n{first}\n"
    assert "context holds 320. Type /new" in err
    assert err.count("read 1 tokens") == 1


def test_the_command_says_when_the_context_is_full(command):
    _, err = command("-p", "x" * 319, "--no-chat", "--quiet")
    assert "context of 320 tokens is full" in err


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
