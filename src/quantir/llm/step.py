"""One step of a transformers language model, as a pure function that `torch.export` can trace.

    logits, new_entries = step(tokens, positions, cached_entries)

The model's own code computes the embeddings, the projections, the norms and the head. Only its attention is
replaced, through transformers' attention interface, so any decoder that keeps all its state there works.
"""

from __future__ import annotations

import copy
import inspect
import itertools
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch._subclasses import FakeTensorMode

from quantir.errors import UnsupportedError
from quantir.frontend.torch import export_model
from quantir.llm.attention import attend
from quantir.llm.decoder import PREFILL_CHUNK

_IMPLEMENTATION = "quantir"
_LAYER_TYPES = {"full_attention", "sliding_attention"}


@dataclass
class _Entries:
    """Keys and values, alternating, in the order of the layers. Without `old` ones the past is empty."""

    old: Sequence[torch.Tensor] | None
    new: list[torch.Tensor] = field(default_factory=list)


_entries: ContextVar[_Entries] = ContextVar("entries")


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """transformers' attention interface: [1, head, position, channel] to [1, position, head, channel]."""
    for name, operand in {"attention_mask": attention_mask, **options}.items():
        if isinstance(operand, torch.Tensor) and name not in ("position_ids", "cache_position"):
            raise UnsupportedError(
                f"{type(module).__name__} adds `{name}` to its attention, which is not supported."
            )
    if not getattr(module, "is_causal", True):
        raise UnsupportedError(
            f"{type(module).__name__} also attends to later tokens, so it cannot use a cache."
        )
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    entries = _entries.get()
    index = len(entries.new)
    old_keys, old_values = (key[:1], value[:1]) if entries.old is None else entries.old[index : index + 2]
    entries.new += [key, value]
    output = attend(
        query,
        (key, value),
        (old_keys, old_values),
        scale=query.shape[-1] ** -0.5 if scaling is None else scaling,
        window=options.get("sliding_window", _configured_window(module, index // 2)),
        softcap=softcap,
    )
    return output.unsqueeze(0), None


def _configured_window(module: Any, layer: int) -> int | None:
    """The window of a model that leaves it to the mask, and does not tell its attention function."""
    layer_types = getattr(module.config, "layer_types", None)
    slides = layer_types is None or layer_types[layer] == "sliding_attention"
    return (getattr(module.config, "sliding_window", None) or None) if slides else None


def _check_architecture(model: Any) -> None:
    name = type(model).__name__
    if not isinstance(model, transformers.GenerationMixin) or model.config.is_encoder_decoder:
        raise UnsupportedError(f"{name} is not a decoder-only language model, such as Llama or GPT-2.")
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    reason = None
    if other_layers := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
        reason = f"it has layers of type {', '.join(sorted(other_layers))}"
    elif not model.is_backend_compatible():
        reason = "it does not use transformers' attention interface"
    elif "position_ids" not in inspect.signature(model.forward).parameters:
        reason = "it takes no `position_ids`"
    elif rope.get("rope_type") in ("dynamic", "longrope"):
        reason = f"its `{rope['rope_type']}` rotary embedding changes with the length of the text"
    if reason:
        raise UnsupportedError(
            f"Quantir cannot generate with {name}: {reason}. Llama-style and GPT-2 models work."
        )


class Step(torch.nn.Module):
    """Shares the weights of `model`, and leaves it unchanged."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        _check_architecture(model)
        shared = {id(tensor): tensor for tensor in itertools.chain(model.parameters(), model.buffers())}
        self.model = copy.deepcopy(model, shared).eval()
        transformers.AttentionInterface.register(_IMPLEMENTATION, _attention)
        self.model.config._attn_implementation = _IMPLEMENTATION

    def forward(
        self, tokens: torch.Tensor, positions: torch.Tensor, cache: Sequence[torch.Tensor] | None
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """The logits that follow the last of `tokens`, and the entries that they add to the cache."""
        entries = _Entries(cache)
        previous = _entries.set(entries)
        try:
            result = self.model(tokens[None], position_ids=positions[None], use_cache=False, logits_to_keep=1)
        finally:
            _entries.reset(previous)
        return result.logits[0, -1].float(), entries.new

    def export_prefill(self) -> torch.export.ExportedProgram:
        """The step for 2 to `PREFILL_CHUNK` tokens, after a past of any length."""
        return self._export(3, {0: torch.export.Dim("tokens", min=2, max=PREFILL_CHUNK)})

    def export_decode(self) -> torch.export.ExportedProgram:
        """The step for one token, whose matmuls are known to be matrix-vector products."""
        return self._export(1, None)

    def _export(self, count: int, dynamic: dict[int, Any] | None) -> torch.export.ExportedProgram:
        cache = self._example_cache(rows=5)
        past = [{0: torch.export.Dim("past", min=1)}] * len(cache)
        arguments = (torch.zeros(count, dtype=torch.int64), torch.arange(count), cache)
        return export_model(self, arguments, {}, (dynamic, dynamic, past))

    def _example_cache(self, rows: int) -> list[torch.Tensor]:
        """A cache of zeros, with the shapes that the layers are seen to use."""
        name = type(self.model).__name__
        try:
            with torch.no_grad(), FakeTensorMode(allow_non_fake_inputs=True):
                _, entries = self(torch.zeros(1, dtype=torch.int64), torch.zeros(1, dtype=torch.int64), None)
        except RuntimeError as error:
            raise UnsupportedError(f"{name} cannot be traced without its inputs' values: {error}") from error
        layers = self.model.config.get_text_config().num_hidden_layers
        if len(entries) < 2 * layers:
            raise UnsupportedError(
                f"Quantir cannot generate with {name}: only {len(entries) // 2} of its {layers} layers "
                "attend, and the state of the others is not cached."
            )
        return [torch.zeros(rows, *entry.shape[1:], dtype=entry.dtype) for entry in entries]
