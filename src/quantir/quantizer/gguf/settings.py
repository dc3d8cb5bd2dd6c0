"""From a transformers configuration to the keys of a GGUF architecture.

An architecture gets only the keys that llama.cpp reads for it. So a setting that llama.cpp would not apply
is missing when the keys are read back, and the model is refused.
"""

import copy
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers

from quantir.errors import Error, InvalidModelError, UnsupportedError
from quantir.frontend.huggingface.gguf.architectures import Description, describe
from quantir.frontend.huggingface.gguf.container import Contents, StoredTensor
from quantir.quantizer.gguf.rotary import rope_of, rotates_alike, translate_rotary
from quantir.quantizer.gguf.targets import ARCHITECTURE_OF_TYPE, COMMON, TARGETS

# Settings that are for training, that only lead to others, or that the rotation or the tokenizer covers.
_NOT_COMPARED = re.compile(
    r"_.*|.*(_dropout|_pdrop|_token_id)|.*router_.*|initializer_range|pretraining_tp|use_cache"
    r"|use_sliding_window|max_window_layers|rope_parameters|original_max_position_embeddings"
)


@dataclass(frozen=True)
class Settings:
    """`metadata` is in the types of the reader's `Contents`."""

    architecture: str
    config: Any
    metadata: dict[str, Any]
    rotary_factors: dict[str, torch.Tensor]


def translate(raw: Mapping[str, Any]) -> Settings:
    """`raw` is the contents of config.json."""
    config = _configuration(raw)
    name = ARCHITECTURE_OF_TYPE[config.model_type]
    keys, factors = translate_rotary(config)
    values = rope_of(config) | {
        "slides": [each == "sliding_attention" for each in getattr(config, "layer_types", None) or ()],
        "local_rope_theta": rope_of(config, "sliding_attention")["rope_theta"],
    }
    for key, (setting, kind) in {**COMMON, **TARGETS[name].keys}.items():
        if (value := values.get(setting, getattr(config, setting, None))) is not None:
            keys[key] = np.array(value) if kind is list else kind(value)
    metadata = {"general.architecture": name} | {f"{name}.{key}": value for key, value in keys.items()}
    settings = Settings(name, config, metadata, factors)
    _compare(config, _read_back(settings))
    return settings


def _configuration(raw: Mapping[str, Any]) -> Any:
    if (model_type := raw.get("model_type")) not in ARCHITECTURE_OF_TYPE:
        supported = ", ".join(ARCHITECTURE_OF_TYPE)
        raise UnsupportedError(f"Its `model_type` is {model_type!r}, and the supported ones are {supported}.")
    if not (named := (raw.get("architectures") or ["bare model"])[0]).endswith("ForCausalLM"):
        raise UnsupportedError(f"It is a {named}, and only a causal language model is supported.")
    try:
        config = transformers.CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(dict(raw)))
    except Exception as error:  # A configuration's faults surface as any type.
        raise InvalidModelError(f"transformers cannot configure it: {error}") from error
    config.head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return config


def _read_back(settings: Settings) -> Description:
    """The reader holds the sizes against the tensors, so it gets some that have shapes and no data."""
    config, tied = settings.config, TARGETS[settings.architecture].tied
    experts = [config.num_local_experts] if hasattr(config, "num_local_experts") else []
    rows = max(config.intermediate_size, config.num_attention_heads * config.head_dim)
    shapes = {
        f"blk.{n}.weight": (*experts, rows, config.hidden_size) for n in range(config.num_hidden_layers)
    }
    shapes["token_embd.weight"] = (config.vocab_size, config.hidden_size)
    if not (config.tie_word_embeddings if tied is None else tied):
        shapes["output.weight"] = shapes["token_embd.weight"]
    shapes |= {name: tuple(factors.shape) for name, factors in settings.rotary_factors.items()}
    data: dict[str, Any] = settings.rotary_factors
    tensors = {name: StoredTensor(name, "F32", shape, data.get(name, b"")) for name, shape in shapes.items()}
    try:
        return describe(Contents(settings.metadata, tensors))
    except Error as error:
        raise UnsupportedError(f"`{settings.architecture}` cannot hold its settings: {error}") from error


def _compare(config: Any, read_back: Description) -> None:
    own = type(config)().to_dict().keys() - transformers.PreTrainedConfig().to_dict().keys()
    free = {"attention_bias", "mlp_bias"} if TARGETS[read_back.name].biases else set()
    for name in sorted((own | {"head_dim", "layer_types"}) - free):
        if not _NOT_COMPARED.fullmatch(name) and _meaning(config, name) != _meaning(read_back.config, name):
            raise UnsupportedError(
                f"Its `{name}` is {getattr(config, name)!r:.80}, and llama.cpp's `{read_back.name}` "
                f"would compute with {getattr(read_back.config, name, None)!r:.80}."
            )
    if not rotates_alike(config, read_back):
        raise UnsupportedError(
            f"llama.cpp's `{read_back.name}` does not apply all of its `rope_parameters`, "
            f"which are {config.rope_parameters!r:.300}."
        )


def _meaning(config: Any, name: str) -> Any:
    value = getattr(config, name, None) or None
    if name == "layer_types" and set(value or ()) == {"full_attention"}:
        return None
    return "gelu_pytorch_tanh" if value == "gelu_new" else value
