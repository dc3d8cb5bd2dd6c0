"""From the metadata of a GGUF file to the transformers configuration that computes the same.

A key that the file leaves out has llama.cpp's default, which is not always transformers'.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import gguf
import transformers

from quantir.errors import InvalidModelError, UnsupportedError
from quantir.frontend.huggingface.gguf.container import Contents, StoredTensor
from quantir.frontend.huggingface.gguf.metadata import Metadata
from quantir.frontend.huggingface.gguf.rotary import Rotary, read_rotary
from quantir.frontend.huggingface.gguf.tokenizer import end_tokens

Settings = dict[str, Any]

MOST_LAYERS = 512


def _rms_norm(keys: Metadata, _common: Settings) -> Settings:
    return {"rms_norm_eps": keys.scalar("attention.layer_norm_rms_epsilon", float)}


def _windowed(keys: Metadata, common: Settings) -> Settings:
    window = keys.scalar("attention.sliding_window", int, 0)
    return _rms_norm(keys, common) | {"sliding_window": window or None}


def _llama(keys: Metadata, common: Settings) -> Settings:
    """Mistral is Llama with a window, and without the rule that the heads divide the hidden size."""
    settings = _windowed(keys, common)
    if "num_local_experts" in common:
        return settings | {"model_type": "mixtral"}
    is_mistral = settings["sliding_window"] or common["hidden_size"] % common["num_attention_heads"]
    return settings | ({"model_type": "mistral"} if is_mistral else {})


def _mistral3(keys: Metadata, common: Settings) -> Settings:
    """It scales its queries by how many original contexts lie before them."""
    original = keys.positive("rope.scaling.original_context_length", int, common["max_position_embeddings"])
    scaling = {
        "llama_4_scaling_beta": keys.scalar("attention.temperature_scale", float, 0.0),
        "original_max_position_embeddings": original,
    }
    return _windowed(keys, common) | {"rope_parameters": common["rope_parameters"] | scaling}


def _qwen3_moe(keys: Metadata, common: Settings) -> Settings:
    if "num_local_experts" not in common:
        raise keys.invalid("expert_count", "at least 1")
    share = common["intermediate_size"] // common["num_experts_per_tok"]
    width = keys.positive("expert_feed_forward_length", int, share)
    return _rms_norm(keys, common) | {"moe_intermediate_size": width, "norm_topk_prob": True}


def _gemma(
    keys: Metadata, common: Settings, window: int, period: int, final_cap: float, layers_of_27b: int
) -> Settings:
    """Layers have a window but for the last of each `period`. No key holds the scale of the queries."""
    layers, key = common["num_hidden_layers"], "attention.sliding_window_pattern"
    window = keys.scalar("attention.sliding_window", int, window)
    if isinstance(keys.value(key, period), int):
        period = keys.scalar(key, int, period)
        slides = [not period or (layer + 1) % period for layer in range(layers)]
    else:
        slides = keys.numbers(key, layers)
    share = common["hidden_size"] // common["num_attention_heads"]
    return _rms_norm(keys, common) | {
        "sliding_window": window or common["max_position_embeddings"],
        "layer_types": ["sliding_attention" if window and each else "full_attention" for each in slides],
        "query_pre_attn_scalar": share if layers == layers_of_27b else common["head_dim"],
        "final_logit_softcapping": keys.scalar("final_logit_softcapping", float, final_cap) or None,
    }


def _gemma2(keys: Metadata, common: Settings) -> Settings:
    keys.only("rope.freq_base_swa", common["rope_parameters"]["rope_theta"])
    cap = keys.scalar("attn_logit_softcapping", float, 50.0)
    # transformers' default attention leaves the cap out.
    capped = {"attn_logit_softcapping": cap or None, "attn_implementation": "eager"}
    return _gemma(keys, common, window=4096, period=2, final_cap=30.0, layers_of_27b=46) | capped


def _gemma3(keys: Metadata, common: Settings) -> Settings:
    """The layers with a window have rotary frequencies of their own, which are never scaled."""
    local = {"rope_type": "default", "rope_theta": keys.positive("rope.freq_base_swa", float, 10000.0)}
    rope = {"rope_parameters": {"full_attention": common["rope_parameters"], "sliding_attention": local}}
    return _gemma(keys, common, window=0, period=6, final_cap=0.0, layers_of_27b=62) | rope


def _phi2(keys: Metadata, _common: Settings) -> Settings:
    return {"layer_norm_eps": keys.scalar("attention.layer_norm_epsilon", float)}


def _phi3(keys: Metadata, common: Settings) -> Settings:
    original = common["rope_parameters"].get("original_max_position_embeddings")
    return _windowed(keys, common) | {
        "original_max_position_embeddings": original or common["max_position_embeddings"]
    }


@dataclass(frozen=True)
class Architecture:
    """A transformers `model_type`, the `settings` that are particular to it, and what its converter does.

    If `interleaved`, the two halves of each query and key head are stored as alternating rows. Each norm's
    weight is stored plus `norm_shift`. With `rotary_factors`, tensors may divide the rotary frequencies, and
    with `partial_rotary`, the rotation may leave out a part of each head. With `experts`, it may have some.
    """

    model_type: str
    settings: Callable[[Metadata, Settings], Settings] = _rms_norm
    interleaved: bool = False
    norm_shift: float = 0
    rotary_factors: bool = False
    partial_rotary: bool = False
    experts: bool = False


ARCHITECTURES = {
    "llama": Architecture("llama", _llama, interleaved=True, rotary_factors=True, experts=True),
    "mistral3": Architecture("ministral3", _mistral3, interleaved=True, rotary_factors=True),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe", _qwen3_moe, experts=True),
    "gemma": Architecture("gemma", norm_shift=1),
    "gemma2": Architecture("gemma2", _gemma2, norm_shift=1),
    "gemma3": Architecture("gemma3_text", _gemma3, norm_shift=1),
    "phi2": Architecture("phi", _phi2, partial_rotary=True),
    "phi3": Architecture("phi3", _phi3, rotary_factors=True, partial_rotary=True),
}
"""By `general.architecture`."""


def tensor_names(architecture: str, layers: int) -> Any:
    """The `gguf` package's map from the names that transformers has for layers to those in a file."""
    member = next(each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    return gguf.get_tensor_name_map(member, layers)


@dataclass(frozen=True)
class Description:
    name: str
    config: Any
    rotary: Rotary


def describe(contents: Contents) -> Description:
    general = Metadata(contents.metadata, "general")
    general.only("type", "model")
    name = general.scalar("architecture", str)
    advice = "It may change the result, so the file is refused."
    with Metadata(contents.metadata, "prism", advice):  # Weights with a Hadamard transform folded in.
        pass
    with Metadata(contents.metadata, name, advice) as keys:
        architecture = ARCHITECTURES[general.only("architecture", *ARCHITECTURES)]
        keys.only("attention.causal", True)
        keys.only("pooling_type", 0)
        keys.only("tensor_data_layout", "reference", "Meta AI original pth")

        settings = _sizes(keys, contents.tensors)
        if architecture.experts and keys.scalar("expert_count", int, 0):
            settings |= _expert_counts(keys, contents.tensors)
        else:
            keys.only("expert_count", 0)
            keys.only("expert_used_count", 0)
        factors = contents.tensors if architecture.rotary_factors else {}
        rotary = read_rotary(keys, settings, factors, architecture.partial_rotary)
        settings["rope_parameters"] = rotary.parameters
        settings = {"model_type": architecture.model_type} | settings | architecture.settings(keys, settings)
    tokens = {
        "bos_token_id": None,
        "pad_token_id": None,
        "eos_token_id": end_tokens(contents.metadata) or None,
    }
    try:
        config = transformers.AutoConfig.for_model(**settings, **tokens)
    except Exception as error:  # A configuration's faults surface as any type.
        raise UnsupportedError(f"transformers cannot configure this model: {error}") from error
    return Description(name, config, rotary)


def _expert_counts(keys: Metadata, tensors: Mapping[str, StoredTensor]) -> Settings:
    stored = max((each.shape[0] for each in tensors.values() if len(each.shape) == 3), default=0)
    if keys.positive("expert_count", int) != stored:
        raise keys.invalid("expert_count", f"{stored}, by the stacked tensors in the file")
    if (used := keys.positive("expert_used_count", int)) > stored:
        raise keys.invalid("expert_used_count", f"at most the {stored} experts")
    return {"num_local_experts": stored, "num_experts_per_tok": used}


def _sizes(keys: Metadata, tensors: Mapping[str, StoredTensor]) -> Settings:
    """Each size is held against the tensors, so that no model is built that is larger than its file."""
    if not (embedding := tensors.get("token_embd.weight")) or len(embedding.shape) != 2:
        raise InvalidModelError("The file has no matrix `token_embd.weight`.")
    vocabulary, hidden = embedding.shape
    rows = max(math.prod(each.shape[:-1]) for each in tensors.values() if each.shape[1:][-1:] == (hidden,))

    def size(key: str, most: int, default: int | None = None) -> int:
        if (value := keys.positive(key, int, default)) > most:
            raise keys.invalid(key, f"at most {most}, by the tensors in the file")
        return value

    def agree(key: str, value: int, source: str) -> None:
        if keys.scalar(key, int, value) != value:
            raise keys.invalid(key, f"{value}, as {source} is")

    agree("embedding_length", hidden, "the width of `token_embd.weight`")
    agree("vocab_size", vocabulary, "the height of `token_embd.weight`")
    heads = size("attention.head_count", rows)
    head_size = size("attention.key_length", rows // heads, hidden // heads)
    keys.only("attention.value_length", head_size)
    if heads % (key_heads := size("attention.head_count_kv", heads, heads)):
        raise keys.invalid("attention.head_count_kv", f"a divisor of the {heads} heads")
    layers = len({name.split(".")[1] for name in tensors if name.startswith("blk.")})
    return {
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": size("feed_forward_length", rows),
        "num_hidden_layers": size("block_count", min(layers, MOST_LAYERS)),
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": head_size,
        "max_position_embeddings": keys.positive("context_length", int),
        "tie_word_embeddings": "output.weight" not in tensors,
    }
