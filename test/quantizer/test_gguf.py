"""Writing GGUF. The oracles are transformers on the checkpoint, the `gguf` package and llama.cpp."""

import json

import gguf
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from compressed_tensors.compressors import unpack_from_int32
from safetensors.torch import load_file
from tokenizers import normalizers, pre_tokenizers, processors

import quantir
from quantir.errors import UnsupportedError, UsageError
from quantir.frontend.huggingface.gguf import load_config, load_tokenizer
from quantir.frontend.huggingface.gguf.architectures import ARCHITECTURES
from quantir.frontend.huggingface.gguf.pre_tokenizers import PRE_TOKENIZERS
from quantir.frontend.huggingface.gguf.tokenizer import read_tokenizer
from quantir.quantizer.gguf import check_gguf, write_gguf
from quantir.quantizer.gguf.targets import TARGETS
from quantir.quantizer.gguf.vocabulary import tokenizer_metadata
from quantir.quantizer.recipe import Recipe
from test.gguf_files import SIZES, TOKENS, assert_close, learned_merges, logits, tiny
from test.quantizer.models import decibels, edit_weights

TEXT = "The theory, then: they're 2024's three  thieves.\n    return the_other(12345) caf\u00e9 \U0001f999"
TEMPLATE = "{% for message in messages %}<s>{{ message.content }}<end>{% endfor %}"
SPECIAL = {"pad_token": "<pad>", "eos_token": "</s>", "bos_token": "<s>"}

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1, 1.5, 2, 3], "long_factor": [4, 5, 6, 7]}
MINISTRAL = {"original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.5, "beta_fast": 2.0}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 4, "num_hidden_layers": 2}
GEMMA3 = {
    "layer_types": ["full_attention", "sliding_attention"],
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
QWEN_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
MIXTRAL = {"num_local_experts": 11, "num_experts_per_tok": 11, "intermediate_size": 32}

# The model's type, its settings, and options of `quantize`.
MODELS = {
    "llama3": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}, {"head": "int8"}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}, {"symmetric": False, "group_size": 64}),
    "untied": ("llama", {"tie_word_embeddings": True}, {"head": "int4", "exclude": "q_proj"}),
    "mistral": ("mistral", {"head_dim": 32, "sliding_window": 32}, {"scheme": "int8-dynamic"}),
    "mixtral": ("mixtral", MIXTRAL, {}),
    "mixtral-int8": ("mixtral", MIXTRAL, {"scheme": "int8-dynamic"}),
    "mixtral-float": ("mixtral", MIXTRAL, {"exclude": "experts"}),
    "ministral3": (
        "ministral3",
        {"head_dim": 16, "rope_parameters": YARN | MINISTRAL | {"mscale": 1.0, "mscale_all_dim": 1.0}},
        {},
    ),
    "qwen2": ("qwen2", {"rope_parameters": YARN}, {"head": "int8"}),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}, {}),
    "qwen3_moe": ("qwen3_moe", QWEN_MOE, {"symmetric": False}),
    "gemma": ("gemma", {"head_dim": 32}, {"head": "int8"}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}, {}),
    "gemma3": ("gemma3_text", GEMMA | GEMMA3, {"head": "int4"}),
    "phi": ("phi", {}, {"head": "int8"}),
    "phi3": (
        "phi3",
        {"rope_parameters": LONGROPE, "partial_rotary_factor": 0.5, "original_max_position_embeddings": 256},
        {},
    ),
}


def byte_level(words=None, **options):
    words = words or pre_tokenizers.ByteLevel(add_prefix_space=False)
    spelled = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(TEXT)[0][0]
    rules = _byte_pairs(sorted(pre_tokenizers.ByteLevel.alphabet()), spelled, **options)
    rules.pre_tokenizer, rules.decoder = words, tokenizers.decoders.ByteLevel()
    return rules


def sentence_piece(prefix="\u2581"):
    spelled = TEXT[:-2].replace(" ", "\u2581")
    alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), *sorted(set(spelled))]
    rules = _byte_pairs(alphabet, spelled, byte_fallback=True)
    rules.normalizer = normalizers.Sequence([normalizers.Prepend(prefix), normalizers.Replace(" ", "\u2581")])
    rules.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 2)])
    return rules


def _byte_pairs(alphabet, text, **options):
    merges = learned_merges(text, 20)
    vocabulary = {
        token: index for index, token in enumerate([*SPECIAL.values(), "<end>", *alphabet, *merges])
    }
    return tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, list(merges.values()), **options))


def save_tokenizer(folder, rules=None):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=rules or byte_level(), **SPECIAL)
    tokenizer.add_tokens(["<end>"], special_tokens=True)
    tokenizer.add_tokens(["<think>"])
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return tokenizer


def quantized(folder, model, scheme="int4", rules=None, exclude=(), **options):
    source, output = folder / "float", folder / "quantized"
    model.save_pretrained(source)
    save_tokenizer(source, rules)
    check_gguf(json.loads((source / "config.json").read_text()), source, Recipe(scheme, False, **options))
    return quantir.quantize(source, scheme, output=output, exclude=exclude, **options)


def written(checkpoint):
    write_gguf(checkpoint, path := checkpoint.with_suffix(".gguf"))
    return path


def expanded(checkpoint):
    """Each weight as float32, by the compressed-tensors package's unpacking."""
    stored = load_file(checkpoint / "model.safetensors")
    weights = {name: each.float() for name, each in stored.items() if ".weight_" not in name}
    for name in (key.removesuffix("_scale") for key in stored if key.endswith(".weight_scale")):
        scale, zero_point = stored[f"{name}_scale"].float(), torch.zeros(1, 1)
        if (packed := stored.get(f"{name}_packed")) is not None:
            shape = torch.Size(stored[f"{name}_shape"])
            weights[name] = unpack_from_int32(packed, 32 * packed.shape[1] // shape[1], shape).float()
        if f"{name}_zero_point" in stored:
            zero_point = unpack_from_int32(stored[f"{name}_zero_point"], 4, scale.shape, packed_dim=0)
        if name in weights:
            groups = weights[name].unflatten(1, (scale.shape[1], -1))
            weights[name] = ((groups - zero_point[..., None]) * scale[..., None]).flatten(1)
    return weights


def reference(checkpoint):
    """transformers' model with the checkpoint's weights, and with its activations in float."""
    config = transformers.AutoConfig.from_pretrained(checkpoint)
    del config.quantization_config
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
        None, config=config, state_dict=expanded(checkpoint), dtype=torch.float32, attn_implementation="eager"
    )


def case(name, folder):
    model_type, settings, options = MODELS[name]
    model = tiny(model_type, **json.loads(json.dumps(settings))).bfloat16()
    checkpoint = quantized(folder, model, **options)
    return written(checkpoint), logits(reference(checkpoint))


def config_of(model_type="llama", **settings):
    return SIZES | {"model_type": model_type, "architectures": ["AnyForCausalLM"]} | settings


def test_every_architecture_that_is_read_is_written():
    assert TARGETS.keys() == ARCHITECTURES.keys()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "llama3")) for name in MODELS]
)
def test_the_file_computes_what_the_checkpoint_does(name, tmp_path):
    path, wanted = case(name, tmp_path)
    # The offsets of Q4_1 are rounded to float16.
    allowance = 2e-5 if MODELS[name][2].get("symmetric", True) else 5e-3
    assert_close(logits(quantir.load_checkpoint(path)), wanted, allowance)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_computes_what_the_checkpoint_does(name, tmp_path):
    llama_cpp = pytest.importorskip("llama_cpp")
    path, wanted = case(name, tmp_path)
    model = llama_cpp.Llama(
        str(path), n_ctx=64, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False
    )
    model.eval(TOKENS)
    assert decibels(model.scores[: len(TOKENS)], wanted) > 30  # llama.cpp rounds activations to 8 bits.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "options", "kind", "allowance"),
    [
        ("bfloat16", {}, "Q4_0", 0),
        ("float16", {"group_size": 64}, "Q4_0", 0),
        ("bfloat16", {"scheme": "int8-dynamic"}, "Q8_0", 0),
        ("bfloat16", {"symmetric": False}, "Q4_1", 2**-11),
        ("float32", {}, "Q4_0", 2**-11),
    ],
)
def test_weights_keep_their_values(dtype, options, kind, allowance, tmp_path):
    checkpoint = quantized(tmp_path, tiny("qwen2").to(getattr(torch, dtype)), **options)
    reader, names = gguf.GGUFReader(written(checkpoint)), gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, 1)
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    assert reader.fields["general.file_type"].contents() == gguf.LlamaFileType[f"MOSTLY_{kind}"]
    for name, wanted in expanded(checkpoint).items():
        tensor = tensors.pop(names.get_name(name, try_suffixes=(".weight", ".bias")))
        floats = "F32" if wanted.dim() == 1 else {"bfloat16": "BF16", "float16": "F16"}.get(dtype, "F32")
        assert tensor.tensor_type.name == (kind if name.endswith("proj.weight") else floats)
        error = np.abs(gguf.dequantize(tensor.data, tensor.tensor_type) - wanted.numpy()).max()
        assert error <= allowance * wanted.abs().max() * name.endswith("proj.weight")
    assert not tensors


@pytest.mark.slow
@pytest.mark.parametrize("factor", [1e-8, 1e8])
def test_scales_outside_float16_are_refused(factor, tmp_path):
    checkpoint = quantized(tmp_path, tiny())
    edit_weights(checkpoint, lambda tensors: tensors["model.layers.0.mlp.up_proj.weight_scale"].mul_(factor))
    with pytest.raises(UnsupportedError, match=r"blk.0.ffn_up.weight.*outside the range of float16"):
        written(checkpoint)


@pytest.mark.slow
def test_experts_of_two_types_are_refused(tmp_path):
    checkpoint = quantized(tmp_path, tiny("mixtral"), exclude="experts.1")
    with pytest.raises(UnsupportedError, match="Exclude all the experts"):
        written(checkpoint)


@pytest.mark.slow
def test_a_window_that_llama_cpp_ignores_is_written_with_a_warning(tmp_path, caplog):
    assert load_config(written(quantized(tmp_path, tiny("mistral", sliding_window=4)))).sliding_window == 4
    assert "differ after 4 tokens" in caplog.text


TOKENIZERS = {
    "bytes": byte_level,
    "llama3": lambda: byte_level(PRE_TOKENIZERS["llama3"].words(), ignore_merges=True),
    "pieces": sentence_piece,
    "pieces-without-prefix": lambda: sentence_piece(""),
}


@pytest.mark.slow
@pytest.mark.parametrize("reader", ["quantir", "llama_cpp"])
@pytest.mark.parametrize("name", TOKENIZERS)
def test_the_tokenizer_is_carried_over(name, reader, tmp_path):
    module = pytest.importorskip(reader)
    checkpoint = quantized(tmp_path, tiny(), rules=TOKENIZERS[name]())
    (checkpoint / "generation_config.json").write_text('{"eos_token_id": [1, 3]}')
    path, text = written(checkpoint), f"{TEXT}<end>"
    wanted = transformers.AutoTokenizer.from_pretrained(checkpoint).encode(text)
    if reader == "llama_cpp":
        assert (
            module.Llama(str(path), vocab_only=True, verbose=False).tokenize(text.encode(), special=True)
            == wanted
        )
    else:
        tokenizer = load_tokenizer(path)
        assert tokenizer.encode(text) == wanted
        assert tokenizer.decode(wanted, skip_special_tokens=True) == TEXT
        assert tokenizer.tokenize("<think>") == ["<think>"]
        assert tokenizer.chat_template == TEMPLATE
        assert load_config(path).eos_token_id == [1, 3]


def test_phi3s_special_tokens_swallow_white_space(tmp_path):
    tokenizer = save_tokenizer(tmp_path, sentence_piece())
    tokenizer.add_tokens(["<unk>", "<|endoftext|>", tokenizers.AddedToken("<|end|>", rstrip=True)], True)
    tokenizer.save_pretrained(tmp_path)
    read_back = read_tokenizer(tokenizer_metadata(tmp_path, transformers.Phi3Config(**SIZES)))
    assert read_back.tokenize("<|end|>\n") == ["<|end|>"]


def test_each_pre_tokenizer_is_told_from_the_others(tmp_path):
    for row in dict.fromkeys(PRE_TOKENIZERS.values()):
        save_tokenizer(tmp_path, byte_level(row.words(), ignore_merges=row.whole_words))
        metadata = tokenizer_metadata(tmp_path, transformers.LlamaConfig(**SIZES))
        assert PRE_TOKENIZERS[metadata["tokenizer.ggml.pre"]] == row


@pytest.mark.parametrize(
    ("part", "value", "message"),
    [
        ("pre_tokenizer", pre_tokenizers.Whitespace(), "for its pre-tokenizer, Whitespace"),
        ("normalizer", normalizers.NFKC(), "other tokens.*NFKC"),
        ("model", tokenizers.models.WordLevel({"a": 0}, "a"), "tokenizer is WordLevel"),
        ("post_processor", processors.TemplateProcessing("<end> $A", None, [("<end>", 3)]), "can add only"),
    ],
)
def test_other_tokenizers_are_refused(part, value, message, tmp_path):
    setattr(rules := byte_level(), part, value)
    save_tokenizer(tmp_path, rules)
    with pytest.raises(UnsupportedError, match=message):
        check_gguf(config_of(), tmp_path, Recipe("int4", False))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "`model_type` is None"),
        (config_of("gpt2"), "`model_type` is 'gpt2'"),
        (config_of(architectures=["LlamaModel"]), "It is a LlamaModel"),
        (config_of(hidden_act="relu"), "`hidden_act` is 'relu'.*would compute with 'silu'"),
        (config_of(rope_scaling={"type": "dynamic", "factor": 2.0}), "`rope_type` is 'dynamic'"),
        (config_of(rope_parameters=YARN | {"attention_factor": 2.0}), "`rope_parameters`"),
        (config_of("qwen2", rope_parameters=LLAMA3), "`rope_parameters`"),
        (config_of("qwen2", head_dim=32), "`qwen2` cannot hold"),
        (config_of("qwen2", use_sliding_window=True, max_window_layers=0), "`layer_types`"),
        (config_of("qwen3", attention_bias=True), "`attention_bias`"),
        (config_of("qwen3_moe", **QWEN_MOE | {"norm_topk_prob": False}), "`norm_topk_prob`"),
        (config_of("gemma", tie_word_embeddings=False), "`tie_word_embeddings`"),
        (config_of("gemma2", **GEMMA | {"final_logit_softcapping": None}), "`final_logit_softcapping`"),
        (config_of("gemma3_text", **GEMMA | {"query_pre_attn_scalar": 7}), "`query_pre_attn_scalar`"),
        (config_of("phi", qk_layernorm=True), "`qk_layernorm`"),
    ],
)
def test_settings_that_would_be_lost_are_refused(config, message):
    with pytest.raises(UnsupportedError, match=message):
        check_gguf(config, None, Recipe("int4", False))


@pytest.mark.parametrize(
    ("config", "recipe", "message"),
    [
        (config_of(), Recipe("int8", True), "scales for activations"),
        (config_of(), Recipe("int4", False, group_size=16), "multiple of 32"),
        (config_of("gemma"), Recipe("int4", False, head="int4"), "int8 or float head"),
        (config_of(intermediate_size=48), Recipe("int8-dynamic", False), "48 inputs"),
        (config_of(), Recipe("int4", False), "no tokenizer"),
    ],
)
def test_requests_that_cannot_be_met_are_refused(config, recipe, message, tmp_path):
    with pytest.raises((UsageError, UnsupportedError), match=message):
        check_gguf(config, tmp_path, recipe)


def test_quantize_writes_the_file_with_its_fitted_weights(tmp_path):
    model = tiny("llama", tie_word_embeddings=True)
    model.save_pretrained(source := tmp_path / "float")
    save_tokenizer(source)
    options = {"head": "int8", "calibration": [TEXT], "sequence_length": 16, "samples": 2}
    folder, path = (quantir.quantize(source, "int4", output=tmp_path / x, **options) for x in ("q", "q.gguf"))
    assert decibels(logits(quantir.load_checkpoint(path)), logits(reference(folder))) > 50
    assert sorted(each.name for each in tmp_path.iterdir()) == ["float", "q", "q.gguf"]
    with pytest.raises(UsageError, match="exists already"):
        quantir.quantize(source, "int4", output=path)
