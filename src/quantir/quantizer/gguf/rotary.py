"""A model's rotary embedding as GGUF has it, partly in keys and partly in tensors."""

from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from quantir.errors import UnsupportedError
from quantir.frontend.huggingface.gguf.architectures import Description
from quantir.frontend.huggingface.gguf.rotary import DIVISORS, LONG, SHORT

_KINDS = ("default", "linear", "yarn", "llama3", "longrope")


def rope_of(config: Any, layer_type: str = "full_attention") -> dict[str, Any]:
    """Gemma 3 has parameters for each type of layer."""
    return dict(config.rope_parameters.get(layer_type, config.rope_parameters))


def translate_rotary(config: Any) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """The keys, without the architecture's prefix, and the tensors of factors."""
    rope = rope_of(config)
    if (kind := rope["rope_type"]) not in _KINDS:
        raise UnsupportedError(f"Its `rope_type` is {kind!r}, and GGUF has {', '.join(_KINDS)}.")
    frequencies, attention_factor = _rotation(config)
    keys: dict[str, Any] = {"rope.dimension_count": 2 * len(frequencies)}
    if kind == "llama3":
        return keys, {DIVISORS: _unscaled(config, rope) / frequencies}
    if original := rope.get("original_max_position_embeddings"):
        keys["rope.scaling.original_context_length"] = int(original)
    if kind == "longrope":
        keys |= {"rope.scaling.type": kind, "rope.scaling.attn_factor": float(attention_factor)}
        factors = {SHORT: rope["short_factor"], LONG: rope["long_factor"]}
        return keys, {name: torch.tensor(each, dtype=torch.float32) for name, each in factors.items()}
    if kind != "default":
        factor = rope["factor"] or config.max_position_embeddings / original
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": float(factor)}
    return keys, {}


def rotates_alike(config: Any, read_back: Description) -> bool:
    """Parameters have many spellings, so this compares the frequencies and the factor that they lead to."""
    divisors = 1 if read_back.rotary.divisors is None else read_back.rotary.divisors
    for layer_type in {"full_attention", *(getattr(config, "layer_types", None) or ())}:
        ours, our_factor = _rotation(config, layer_type)
        theirs, their_factor = _rotation(read_back.config, layer_type)
        if not torch.allclose(ours, theirs / divisors, atol=0) or abs(our_factor - their_factor) > 1e-6:
            return False
    return True


def _rotation(config: Any, layer_type: str = "full_attention") -> tuple[torch.Tensor, float]:
    rope = rope_of(config, layer_type)
    if rope["rope_type"] == "default":
        return _unscaled(config, rope), 1.0
    own_type = layer_type if layer_type in config.rope_parameters else None
    frequencies, factor = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, layer_type=own_type)
    return frequencies, factor


def _unscaled(config: Any, rope: dict[str, Any]) -> torch.Tensor:
    width = int(config.head_dim * rope.get("partial_rotary_factor", 1))
    return 1 / torch.pow(float(rope["rope_theta"]), torch.arange(0, width, 2, dtype=torch.float32) / width)
