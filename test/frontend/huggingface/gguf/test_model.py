import copy
import pickle

import numpy as np
import pytest
import torch

import quantir
from quantir.frontend.ggml_layouts import LAYOUTS
from quantir.frontend.huggingface import load_checkpoint
from test.gguf_files import TOKENS, Type, assert_close, convert, logits, tiny, write, write_model


def rope(kind, **options):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 50000.0, **options}}


def yarn(**options):
    return rope("yarn", factor=64.0, original_max_position_embeddings=8, **options)


def longrope(switch):
    factors = {"short_factor": np.linspace(1, 2, 6).tolist(), "long_factor": np.linspace(3, 20, 6).tolist()}
    return rope("longrope", partial_rotary_factor=0.75, **factors) | {
        "original_max_position_embeddings": switch
    }


LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 4}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16, "num_hidden_layers": 2}
NARROW = {"hidden_size": 32, "intermediate_size": 32, "initializer_range": 0.05}
FAMILIES = {
    "llama": ("llama", {"num_hidden_layers": 2}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama 3": ("llama", rope("llama3", **LLAMA3) | {"tie_word_embeddings": True}),
    "llama, linear": ("llama", rope("linear", factor=4.0)),
    "llama, yarn": ("llama", yarn()),
    "mistral": ("mistral", {"head_dim": 32, "num_attention_heads": 6, "sliding_window": None}),
    "ministral 3": (
        "ministral3",
        yarn(mscale=1.0, mscale_all_dim=1.0, beta_fast=8.0, llama_4_scaling_beta=0.5) | {"head_dim": 16},
    ),
    "mixtral": ("mixtral", EXPERTS),
    "qwen3 with experts": ("qwen3_moe", EXPERTS | {"moe_intermediate_size": 32, "norm_topk_prob": True}),
    "qwen2": ("qwen2", rope("default") | {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 32, "rms_norm_eps": 1e-3}),
    "qwen3, yarn": ("qwen3", yarn() | {"head_dim": 32}),
    "gemma": ("gemma", {"head_dim": 32, "num_key_value_heads": 1}),
    "gemma2": (
        "gemma2",
        GEMMA | {"num_hidden_layers": 2, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "gemma2 27B": ("gemma2", GEMMA | NARROW | {"num_hidden_layers": 46, "query_pre_attn_scalar": 8}),
    "gemma3": ("gemma3_text", GEMMA | {"num_hidden_layers": 7, "rope_parameters": GEMMA3_ROPE}),
    "gemma3 27B": ("gemma3_text", GEMMA | NARROW | {"num_hidden_layers": 62, "query_pre_attn_scalar": 8}),
    "phi2": ("phi", {"num_key_value_heads": 4, "partial_rotary_factor": 0.5}),
    "phi3": ("phi3", {"original_max_position_embeddings": 512}),
    "phi3, short": ("phi3", longrope(256) | {"tie_word_embeddings": True}),
    "phi3, long": ("phi3", longrope(8)),
}
# llama.cpp leaves these settings out, and the model's own code applies them.
BEYOND_LLAMA_CPP = {
    "phi3 with a window": ("phi3", {"sliding_window": 4}),
    "yarn's options": ("qwen2", yarn(attention_factor=0.8, beta_fast=2.0, beta_slow=0.01)),
}


def family(name):
    model_type, options = (FAMILIES | BEYOND_LLAMA_CPP)[name]
    return tiny(model_type, **copy.deepcopy(options))


def float_matrices(model):
    tensors = [each for each in model.state_dict().items() if not each[0].endswith(("scale", ".gate.weight"))]
    return [name for name, tensor in tensors if tensor.dim() == 2 and tensor.dtype == torch.float32]


@pytest.mark.parametrize("name", FAMILIES | BEYOND_LLAMA_CPP)
def test_each_family_computes_what_transformers_does(tmp_path, name):
    model = family(name)
    loaded = load_checkpoint(write_model(tmp_path, model, "Q8_0"))
    assert_close(logits(loaded), logits(model))
    assert not float_matrices(loaded)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_computes_what_llama_cpp_does(tmp_path, name):
    llama_cpp = pytest.importorskip("llama_cpp")
    path = write_model(tmp_path, family(name))
    theirs = llama_cpp.Llama(
        str(path), n_ctx=256, n_threads=1, logits_all=True, type_k=0, type_v=0, verbose=False
    )
    theirs.eval(TOKENS)
    # Its GELU is a table of float16, so each layer that has one may add a rounding of 2**-11.
    loaded = load_checkpoint(path)
    roundings = loaded.config.num_hidden_layers + 4 if name.startswith(("gemma", "phi2")) else 0
    assert_close(logits(loaded), theirs.scores[: len(TOKENS)], 2e-5 + roundings * 2**-11)


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", *LAYOUTS])
def test_each_tensor_type_is_loaded_narrow(tmp_path, kind):
    model = tiny(hidden_size=256, initializer_range=0.06, tie_word_embeddings=True)
    loaded = load_checkpoint(write_model(tmp_path, model, kind))
    assert_close(logits(loaded), logits(model))
    if kind == "F32":
        assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    else:
        assert loaded.lm_head.narrow_weight is loaded.model.embed_tokens.narrow_weight
        assert not float_matrices(loaded)


def test_nvfp4_takes_the_scale_of_the_whole_weight(tmp_path):
    metadata, tensors = convert(model := tiny(), "NVFP4")
    tensors["blk.0.attn_q.scale"] = tensors["blk.0.attn_q.input_scale"] = np.float32([0.3]), Type.F32
    model.model.layers[0].self_attn.q_proj.weight *= 0.3
    assert_close(logits(load_checkpoint(write(tmp_path / "m.gguf", metadata, tensors))), logits(model))


@pytest.mark.parametrize("name", ["phi2", "llama with biases"])
def test_fused_queries_keys_and_values_are_taken_apart(tmp_path, name):
    metadata, tensors = convert(model := family(name), "Q4_1")
    for kind in ("weight", "bias"):
        parts, types = zip(*(tensors.pop(f"blk.0.attn_{letter}.{kind}") for letter in "qkv"), strict=True)
        tensors[f"blk.0.attn_qkv.{kind}"] = np.concatenate(parts), types[0]
    assert_close(logits(load_checkpoint(write(tmp_path / "m.gguf", metadata, tensors))), logits(model))


@pytest.mark.parametrize(
    ("model_type", "options", "keys"),
    [
        ("mistral", {"sliding_window": 4}, {"llama.attention.sliding_window": 4}),
        ("llama", {}, {"llama.attention.head_count_kv": [2], "llama.expert_count": 0, "someone.note": "x"}),
        ("llama", {}, {"llama.rope.scaling.type": "none", "llama.rope.scaling.factor": 4.0}),
        (
            "llama",
            rope("linear", factor=4.0),
            {
                "llama.rope.scaling.type": None,
                "llama.rope.scaling.factor": None,
                "llama.rope.scale_linear": 4.0,
            },
        ),
        *(
            (
                "gemma3_text",
                GEMMA | {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]},
                {"gemma3.attention.sliding_window_pattern": pattern},
            )
            for pattern in (2, [True, False])
        ),
    ],
)
def test_keys_that_other_converters_write_are_applied(tmp_path, model_type, options, keys):
    metadata, tensors = convert(model := tiny(model_type, **options))
    assert_close(logits(load_checkpoint(write(tmp_path / "m.gguf", metadata | keys, tensors))), logits(model))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"llama.logit_scale": 0.5}, quantir.UnsupportedError, "`llama.logit_scale`, which Quantir does not"),
        ({"llama.rope.scaling.yarn_beta_fast": 4.0}, quantir.UnsupportedError, "yarn_beta_fast"),
        ({"prism.hadamard.version": 1}, quantir.UnsupportedError, "prism.hadamard"),
        ({"llama.attention.causal": False}, quantir.UnsupportedError, "causal` is False"),
        ({"llama.rope.scaling.type": "new"}, quantir.UnsupportedError, "type` is 'new'"),
        ({"llama.rope.dimension_count": 8}, quantir.UnsupportedError, "dimension_count` is 8"),
        ({"llama.feed_forward_length": [256, 128]}, quantir.UnsupportedError, "differs between layers"),
        ({"llama.expert_count": 8}, quantir.InvalidModelError, "expert_count` is 8"),
        ({"general.architecture": "mamba"}, quantir.UnsupportedError, "'mamba'. Quantir supports 'llama'"),
        ({"general.type": "adapter"}, quantir.UnsupportedError, "'adapter'"),
        ({"llama.block_count": 2**31}, quantir.InvalidModelError, "block_count` is 2147483648"),
        ({"llama.attention.key_length": 2**31}, quantir.InvalidModelError, "key_length` is 2147483648"),
        ({"llama.attention.head_count": 0}, quantir.InvalidModelError, "above zero"),
        ({"llama.rope.freq_base": "high"}, quantir.InvalidModelError, "should be of type float"),
        ({"llama.context_length": None}, quantir.InvalidModelError, "no `llama.context_length`"),
        (
            {"llama.feed_forward_length": 128},
            quantir.InvalidModelError,
            r"gate.weight` has the shape \[256, 64",
        ),
        ({"blk.0.ffn_up.weight": None}, quantir.InvalidModelError, "no `blk.0.ffn_up.weight`"),
        ({"blk.0.attn_q_norm.weight": (np.ones(16, "f"), Type.F32)}, quantir.UnsupportedError, "attn_q_norm"),
        (
            {"blk.0.ffn_down.weight": (np.zeros((64, 66), np.uint8), Type.IQ2_XXS)},
            quantir.UnsupportedError,
            "`blk.0.ffn_down.weight` has the type IQ2_XXS",
        ),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(tmp_path, changes, error, message):
    metadata, tensors = convert(tiny())
    for key, value in changes.items():
        (tensors if key.startswith("blk.") else metadata)[key] = value
    path = write(tmp_path / "m.gguf", metadata, {name: each for name, each in tensors.items() if each})
    with pytest.raises(error, match=f"m.gguf: .*{message}"):
        load_checkpoint(path)


@pytest.mark.parametrize("source", ["gguf", "bfloat16", "int8"])
def test_an_embedding_with_its_own_forward_stays_narrow_and_pickles(tmp_path, source):
    model = family("gemma").bfloat16().float()
    if source == "gguf":
        write_model(tmp_path, model, "Q4_0")
    else:
        copy.deepcopy(model).bfloat16().save_pretrained(tmp_path)
    loaded = (
        quantir.quantize(model, "int4", group_size=32, head="int8")
        if source == "int8"
        else load_checkpoint(tmp_path)
    )
    embedding = pickle.loads(pickle.dumps(copy.deepcopy(loaded))).model.embed_tokens
    assert not float_matrices(embedding)
    ids = torch.tensor([TOKENS])
    assert torch.equal(embedding(ids), embedding.weight[ids] * model.model.embed_tokens.embed_scale)
    assert_close(embedding.weight.numpy(), model.model.embed_tokens.weight.numpy(), 0.01)


@pytest.mark.slow
def test_a_file_compiles_for_texts_of_any_length(tmp_path):
    compiled = quantir.compile(write_model(tmp_path, model := family("gemma2"), "Q4_0"))
    assert_close(np.asarray(compiled(input_ids=np.array([TOKENS]))["logits"][0]), logits(model))
