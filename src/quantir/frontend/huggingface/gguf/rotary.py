"""The rotary embedding of a GGUF file, which is described partly by keys and partly by tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from quantir.errors import InvalidModelError, UnsupportedError
from quantir.frontend.huggingface.gguf.container import StoredTensor
from quantir.frontend.huggingface.gguf.metadata import Metadata
from quantir.frontend.huggingface.gguf.weights import read_floats

DIVISORS, SHORT, LONG = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
# transformers' name for each of YaRN's options, and its type.
_YARN = {
    "yarn_attn_factor": ("attention_factor", float),
    "yarn_beta_fast": ("beta_fast", float),
    "yarn_beta_slow": ("beta_slow", float),
    "yarn_log_multiplier": ("mscale_all_dim", float),
    "yarn_truncate": ("truncate", bool),
}


@dataclass(frozen=True)
class Rotary:
    """transformers' `rope_parameters`, and the `divisors` of the frequencies, which it has no setting for.

    That is how Llama 3's scaling is stored. `tensors` names all that were read.
    """

    parameters: dict[str, Any]
    divisors: torch.Tensor | None = None
    tensors: tuple[str, ...] = ()


def read_rotary(
    keys: Metadata, sizes: Mapping[str, Any], tensors: Mapping[str, StoredTensor], may_be_partial: bool
) -> Rotary:
    head_size = sizes["head_dim"]
    width = keys.positive("rope.dimension_count", int, head_size)
    if width > head_size or width % 2:
        raise keys.invalid("rope.dimension_count", f"even, and at most the head's size of {head_size}")
    parameters: dict[str, Any] = {"rope_theta": keys.positive("rope.freq_base", float, 10000.0)}
    if not may_be_partial:
        keys.only("rope.dimension_count", head_size)
    else:  # transformers multiplies and truncates, so the half keeps the product from falling short.
        is_exact = int(head_size * (width / head_size)) == width
        parameters["partial_rotary_factor"] = (width if is_exact else width + 0.5) / head_size

    def factors(name: str) -> torch.Tensor:
        if name not in tensors:
            raise InvalidModelError(f"The file has no `{name}`, which LongRoPE needs.")
        values = read_floats(tensors[name], (width // 2,)).float()
        if not (values > 0).all():
            raise InvalidModelError(f"`{name}` should hold positive factors.")
        return values

    keys.ignore("rope.scaling.finetuned")
    original = keys.positive("rope.scaling.original_context_length", int, sizes["max_position_embeddings"])
    kind = keys.only("rope.scaling.type", "linear", "none", "yarn", "longrope")
    factor = keys.scalar("rope.scaling.factor", float, keys.scalar("rope.scale_linear", float, 0.0)) or 1.0
    if kind == "none":
        factor = 1.0
    if kind == "longrope" or SHORT in tensors or LONG in tensors:
        if factor != 1:
            raise UnsupportedError(f"It has both LongRoPE and a scaling factor of {factor}.")
        parameters |= {
            "rope_type": "longrope",
            "short_factor": factors(SHORT).tolist(),
            "long_factor": factors(LONG).tolist(),
            "factor": max(1.0, sizes["max_position_embeddings"] / original),
            "attention_factor": keys.positive("rope.scaling.attn_factor", float, 1.0),
            "original_max_position_embeddings": original,
        }
        return Rotary(parameters, None, (SHORT, LONG))

    keys.only("rope.scaling.attn_factor", 1.0)
    if kind == "yarn":
        keys.only("rope.scaling.yarn_ext_factor", 1.0)
        parameters |= {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}
        for key, (option, type_) in _YARN.items():
            if keys.has(f"rope.scaling.{key}"):
                parameters[option] = keys.scalar(f"rope.scaling.{key}", type_)
        if "mscale_all_dim" in parameters:
            parameters["mscale"] = 1.0
    else:
        parameters |= {"rope_type": "default"} if factor == 1 else {"rope_type": "linear", "factor": factor}
    return Rotary(parameters, factors(DIVISORS), (DIVISORS,)) if DIVISORS in tensors else Rotary(parameters)
