"""One step of a transformers language model, as a pure function that `torch.export` can trace.

    logits, new_state = step(tokens, rows, keys, state)

The model's own code computes everything but its attention, and keeps all that it remembers in `Past`.
"""

from __future__ import annotations

import copy
import inspect
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from quantir.llm.layout import Layout, StateSpec
from quantir.llm.tracing import interfaces
from quantir.llm.tracing.past import Past, PastWithSource, Rows, Site
from quantir.llm.tracing.recurrences import finding_mixers, scan_tokens_in
from quantir.llm.tracing.rotary import replace_rotaries

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")
_EXAMPLE_SOURCE = (5, 11, 7, 3, 13, 8)


def sharing_copy(model: Any) -> Any:
    """A copy in eval mode that has the same weights, and a configuration of its own."""
    shared = {id(tensor): tensor for tensor in itertools.chain(model.parameters(), model.buffers())}
    return copy.deepcopy(model, shared).eval()


def set_attention(model: Any, implementation: str) -> None:
    for module in model.modules():
        if isinstance(getattr(module, "config", None), transformers.PreTrainedConfig):
            module.config._attn_implementation = implementation


def example_source(model: Any) -> Tensor | None:
    """An input for the model's encoder, if it has one: a few tokens, or the spectrogram of a whole window."""
    config = model.config
    if not config.is_encoder_decoder:
        return None
    if model.main_input_name == "input_ids":
        return torch.tensor([_EXAMPLE_SOURCE])
    frames = torch.arange(config.num_mel_bins * 2 * config.max_source_positions)
    return frames.sin().reshape(1, config.num_mel_bins, -1)


class Step(torch.nn.Module):
    """Shares the weights of `model`, and leaves it unchanged. `sites` names the tensors of its state."""

    def __init__(self, model: Any, cache_dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.model, self._cache_dtype = sharing_copy(model), cache_dtype
        set_attention(self.model, interfaces.NAME)
        rotaries = list(replace_rotaries(self.model))
        self._limits = {
            name: getattr(each, name)
            for each in rotaries
            for name in ("switch", "stretch")
            if hasattr(each, name)
        }
        self._taken = set(inspect.signature(model.forward).parameters)
        self._cache_name = next((name for name in _CACHE_ARGUMENTS if name in self._taken), "cache")
        self._encoded_width, self._mixers = 0, dict[str, int]()
        self.sites: list[Site] = []
        self.layout = Layout(())
        self.takes_runs = True
        """Whether it is right for several tokens after a past."""

    def find_state(self) -> None:
        """Run a short text with no state, and set `sites` and `layout` to what the model asked for."""
        source = example_source(self.model)
        count = 3 if source is None else 1
        rows = self.rows_of(torch.tensor([[0], [0], [count]]), count, torch.arange(count))
        state: dict[Site, Tensor] = {}
        with finding_mixers(self.model) as self._mixers:
            self.run(torch.arange(count)[None], rows, state, source)
        scan_tokens_in(self.model, self._mixers)
        self.sites, specs = list(state), []
        for site, tensor in state.items():
            shape = tensor.shape[1:] if site.span == "fixed" else (*tensor.shape[1:3], tensor.shape[4])
            specs.append(StateSpec(site.span, str(tensor.dtype).removeprefix("torch."), tuple(shape)))
        is_audio = source is not None and source.is_floating_point()
        length = next((x.shape[3] for site, x in state.items() if is_audio and site.span == "source"), None)
        self.layout = Layout(tuple(specs), source_length=length, **self._limits)

    def take_state_of(self, other: Step, rows: int) -> None:
        """As `find_state`, from a step of the same layers that has found its own."""
        narrow = str(self._cache_dtype).removeprefix("torch.")
        specs = (spec if spec.span == "fixed" else replace(spec, dtype=narrow) for spec in other.layout.state)
        self.sites, self._encoded_width = other.sites, other._encoded_width
        self.layout = replace(other.layout, state=tuple(specs), rows=rows)
        scan_tokens_in(self.model, other._mixers)

    def empty_state(self, texts: int, capacity: int) -> list[Tensor]:
        source = self.layout.source_length or len(_EXAMPLE_SOURCE)
        return [
            torch.zeros(spec.shape_for(texts, capacity, source), dtype=getattr(torch, spec.dtype))
            for spec in self.layout.state
        ]

    def forward(
        self,
        tokens: Tensor,
        rows: Tensor,
        keys: Tensor,
        state: Sequence[Tensor],
        source: Tensor | None = None,
    ) -> tuple[Tensor, list[Tensor]]:
        """The logits that follow each row of `tokens`, and the tensors of `state` that the step writes.

        `rows` has three numbers for each: its text's place in the state, its first position, and the length
        of its whole text. `keys` counts from 0 to the last position. A step with a `source` encodes it.
        """
        named = dict(zip(self.sites, state, strict=True))
        logits = self.run(tokens, self.rows_of(rows, tokens.shape[1], keys), named, source)
        return logits, [named[self.sites[at]] for at in self.written(encodes=source is not None)]

    def written(self, *, encodes: bool) -> list[int]:
        return [at for at, site in enumerate(self.sites) if site.is_written(encodes)]

    @staticmethod
    def rows_of(rows: Tensor, count: int, keys: Tensor) -> Rows:
        texts, starts, lengths = rows.unbind()
        return Rows(texts, starts[:, None] + torch.arange(count), lengths, keys, keys.shape[0] - count)

    def run(self, tokens: Tensor, rows: Rows, state: dict[Site, Tensor], source: Tensor | None) -> Tensor:
        """The logits. The tensors of `state` are replaced by those after the step."""
        past = Past(rows, state, self._cache_dtype, encodes=source is not None)
        options = {"position_ids": rows.positions, "logits_to_keep": 1, "use_cache": True}
        inputs: dict[str, Any] = {name: options[name] for name in options.keys() & self._taken}
        with past.as_current():
            if self.model.config.is_encoder_decoder:
                encoded = self._encoded(source, state)
                inputs |= {"decoder_input_ids": tokens, "encoder_outputs": BaseModelOutput(encoded)}
                inputs[self._cache_name] = PastWithSource(past, encoded.dtype)
            else:
                inputs |= {"input_ids": tokens, self._cache_name: past}
            logits: Tensor = self.model(**inputs).logits
        return logits[:, -1].float()

    def _encoded(self, source: Tensor | None, state: dict[Site, Tensor]) -> Any:
        """Once the keys and values of the source are in the cache, only the shape of this is read."""
        if source is None:
            length = next(tensor.shape[3] for site, tensor in state.items() if site.span == "source")
            return torch.zeros(1, length, self._encoded_width, dtype=self.model.dtype)
        encoded = self.model.get_encoder()(
            source.to(self.model.dtype) if source.is_floating_point() else source
        )
        self._encoded_width = encoded[0].shape[-1]
        return encoded[0]
