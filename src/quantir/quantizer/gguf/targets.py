"""The keys that llama.cpp reads for each architecture, and the transformers setting that each holds."""

from collections.abc import Mapping
from dataclasses import dataclass

from quantir.frontend.huggingface.gguf.architectures import ARCHITECTURES

Keys = Mapping[str, tuple[str, type]]
"""For each key, the name of a setting or of a rotary parameter, and the type in the file."""


@dataclass(frozen=True)
class Target:
    """`keys` are those beyond `COMMON`. With `biases`, any linear layer may have one.

    `tied` says whether the head is the embedding, where llama.cpp leaves no choice. With `ignores_window`,
    the file has the sliding window, and only other readers apply it.
    """

    keys: Keys
    other_model_types: tuple[str, ...] = ()
    biases: bool = False
    tied: bool | None = None
    ignores_window: bool = False


COMMON: Keys = {
    "block_count": ("num_hidden_layers", int),
    "context_length": ("max_position_embeddings", int),
    "embedding_length": ("hidden_size", int),
    "feed_forward_length": ("intermediate_size", int),
    "vocab_size": ("vocab_size", int),
    "attention.head_count": ("num_attention_heads", int),
    "attention.head_count_kv": ("num_key_value_heads", int),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps", float),
    "rope.freq_base": ("rope_theta", float),
}
_HEAD: Keys = dict.fromkeys(("attention.key_length", "attention.value_length"), ("head_dim", int))
_WINDOW: Keys = {"attention.sliding_window": ("sliding_window", int)}
_EXPERTS: Keys = {
    "expert_count": ("num_local_experts", int),
    "expert_used_count": ("num_experts_per_tok", int),
}
_MISTRAL3: Keys = {
    "attention.temperature_scale": ("llama_4_scaling_beta", float),
    "rope.scaling.yarn_beta_fast": ("beta_fast", float),
    "rope.scaling.yarn_beta_slow": ("beta_slow", float),
    "rope.scaling.yarn_log_multiplier": ("mscale_all_dim", float),
}
_GEMMA: Keys = {
    **_HEAD,
    **_WINDOW,
    "attention.sliding_window_pattern": ("slides", list),
    "final_logit_softcapping": ("final_logit_softcapping", float),
}

TARGETS = {
    "llama": Target(
        {**_HEAD, **_WINDOW, **_EXPERTS}, ("mistral", "mixtral"), biases=True, ignores_window=True
    ),
    "mistral3": Target({**_HEAD, **_WINDOW, **_MISTRAL3}, ignores_window=True),
    "qwen2": Target({}),
    "qwen3": Target(_HEAD),
    "qwen3moe": Target({**_HEAD, **_EXPERTS, "expert_feed_forward_length": ("moe_intermediate_size", int)}),
    "gemma": Target(_HEAD, tied=True),
    "gemma2": Target({**_GEMMA, "attn_logit_softcapping": ("attn_logit_softcapping", float)}, tied=True),
    "gemma3": Target({**_GEMMA, "rope.freq_base_swa": ("local_rope_theta", float)}),
    "phi2": Target({"attention.layer_norm_epsilon": ("layer_norm_eps", float)}, tied=False),
    "phi3": Target(_WINDOW, ignores_window=True),
}
"""By `general.architecture`, as the reader's `ARCHITECTURES` is."""

ARCHITECTURE_OF_TYPE = {
    model_type: name
    for name, target in TARGETS.items()
    for model_type in (ARCHITECTURES[name].model_type, *target.other_model_types)
}
