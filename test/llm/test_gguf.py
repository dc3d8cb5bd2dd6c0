import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import quantir
from quantir.cli.main import main
from quantir.frontend.ggml_layouts import LAYOUTS
from test.gguf_files import (
    TOKENS,
    Token,
    assert_close,
    convert,
    in_namespace,
    logits,
    tiny,
    write,
    write_model,
)
from test.llm.helpers import TEMPLATE

# How many tokens each call reads: a prompt, single tokens, a second prompt on top of them, and one more.
STEPS = (9, 1, 1, 5, 1)
WIDE = {"hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.06}
LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
GEMMA = {"head_dim": 64, "query_pre_attn_scalar": 64, "sliding_window": 4, "num_hidden_layers": 2}
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def assert_decodes_like(decoder, model):
    cache, ends = decoder.new_cache(), np.cumsum(STEPS)
    steps = [
        np.array(decoder.advance(cache, TOKENS[end - n : end])) for n, end in zip(STEPS, ends, strict=True)
    ]
    assert_close(np.stack(steps), logits(model)[ends - 1])


@pytest.mark.slow
def test_a_mixture_of_experts_generates(tmp_path):
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
    model = tiny("qwen3_moe", **WIDE, **experts, head_dim=64, norm_topk_prob=True, num_hidden_layers=2)
    path = write_model(tmp_path, model, "Q4_K", ffn_down_exps="Q6_K")
    decoder = quantir.LanguageModel(path, cache=False).decoder
    assert_decodes_like(decoder, model)
    assert decoder.decode.program.weights.size < 1.2 * path.stat().st_size


def test_a_split_file_of_mixed_types_generates_and_is_cached_by_all_its_shards(tmp_path, capsys, monkeypatch):
    model = tiny(**WIDE, rope_parameters={"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3})
    metadata, tensors = convert(model, "Q4_K", attn_v="Q6_K", attn_k="Q8_0", ffn_up="F16", output="Q5_0")
    metadata |= {"tokenizer.chat_template": TEMPLATE, "tokenizer.ggml.eot_token_id": 0}
    write(tmp_path / "m.gguf", metadata, tensors, split_max_tensors=7)
    first, last = sorted(tmp_path.glob("*.gguf"))
    monkeypatch.setenv("QUANTIR_CACHE_DIR", str(tmp_path / "cache"))
    ours = quantir.LanguageModel(first)
    assert_decodes_like(ours.decoder, model)
    assert ours.end_tokens == {0, 1}

    def exported(*_):
        raise NotImplementedError

    monkeypatch.setattr("quantir.llm.tracing.exporting.export", exported)
    main(["generate", str(last), "--prompt", "ab", "-n", "4", "--json"])
    answer = json.loads(capsys.readouterr().out)
    assert ours.tokenizer.decode(answer["prompt_tokens"]) == "[user]ab>"
    wanted = model.generate(torch.tensor([answer["prompt_tokens"]]), max_new_tokens=4, do_sample=False)
    assert answer["prompt_tokens"] + answer["tokens"] == wanted[0].tolist()

    last.write_bytes(last.read_bytes()[:-1] + b"\x01")
    with pytest.raises(NotImplementedError):
        quantir.LanguageModel(first)


@pytest.mark.slow
def test_longrope_reads_a_text_again_when_it_crosses_the_switch(tmp_path):
    factors = {"short_factor": np.linspace(1, 2, 8).tolist(), "long_factor": np.linspace(3, 20, 8).tolist()}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    model = tiny("phi3", rope_parameters=rope, original_max_position_embeddings=280)
    decoder = quantir.LanguageModel(write_model(tmp_path, model)).decoder
    tokens, cache = (TOKENS * 20)[:300], decoder.new_cache()
    # A prompt whose first chunk is short of the switch, a shorter one, and then across it token by token.
    for length in (300, 279, 280, 281, 282):
        kept = cache.rewind_to(tokens[: length - 1])
        wanted = model(torch.tensor([tokens[:length]])).logits[0, -1].numpy()
        assert_close(decoder.advance(cache, tokens[kept:length]), wanted)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", *LAYOUTS])
def test_a_llama_decodes_in_each_tensor_type(tmp_path, kind):
    path = write_model(tmp_path, model := tiny(**WIDE), kind)
    assert_decodes_like(quantir.LanguageModel(path).decoder, model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {"head_dim": 128, "rms_norm_eps": 1e-3}),
        ("ministral3", {"head_dim": 64}),
        ("gemma", {"head_dim": 64}),
        ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0}),
        ("gemma3_text", GEMMA),
        ("phi", {"num_key_value_heads": 4}),
        ("phi3", {"sliding_window": 4}),
    ],
)
def test_each_family_decodes_with_another_tokenizer(tmp_path, model_type, options):
    metadata, tensors = convert(model := tiny(model_type, **WIDE | options), "Q4_K", token_embd="Q6_K")
    path = write(tmp_path / "m.gguf", metadata | {"tokenizer.ggml.pre": "unknown"}, tensors)
    assert_decodes_like(quantir.LanguageModel(path, tokenizer=transformers.ByT5Tokenizer()).decoder, model)


@pytest.mark.slow
def test_a_model_answers_with_the_tokenizer_and_template_in_its_file_from_the_hub(tmp_path):
    llama_cpp = pytest.importorskip("llama_cpp")
    from huggingface_hub import snapshot_download

    source = Path(snapshot_download(SMOLLM, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    described = json.loads((source / "tokenizer.json").read_text())
    vocabulary, special = described["model"]["vocab"], {token["id"] for token in described["added_tokens"]}
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    metadata, tensors = convert(model.requires_grad_(False), "F16")
    metadata |= {"tokenizer.chat_template": tokenizer.chat_template} | in_namespace(
        "tokenizer.ggml",
        pre="smollm",
        tokens=sorted(vocabulary, key=vocabulary.get),
        token_type=[Token.CONTROL if n in special else Token.NORMAL for n in range(len(vocabulary))],
        merges=[each if isinstance(each, str) else " ".join(each) for each in described["model"]["merges"]],
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    wide, path = write(tmp_path / "wide.gguf", metadata, tensors), tmp_path / "smollm.gguf"
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M
    assert llama_cpp.llama_model_quantize(bytes(wide), bytes(path), options) == 0
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, gguf_file=path.name, dtype=torch.float32
    )

    question = "In 2024, what's the capital of France?  Café answers only."
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}],
        add_generation_prompt=True,
        return_tensors="pt",
        return_dict=True,
    )
    prompt = inputs["input_ids"][0].tolist()
    answer = model.generate(**inputs, max_new_tokens=24, do_sample=False)[0, len(prompt) :]
    wanted = tokenizer.decode(answer, skip_special_tokens=True)
    assert "Paris" in wanted
    generation = quantir.LanguageModel(path).stream(question, max_new_tokens=24)
    assert generation.prompt_tokens == prompt
    assert "".join(generation) == wanted
