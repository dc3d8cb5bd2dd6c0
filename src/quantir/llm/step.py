"""One step of a transformers language model, as a pure function that `torch.export` can trace.

    logits, new_entries = step(tokens, positions, cached_entries)

The model's own code computes the embeddings, the projections, the norms, the masks and the head. Only its
attention is replaced, so any decoder that keeps all its state there works.
"""

from __future__ import annotations

import copy
import inspect
import itertools
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from quantir.errors import UnsupportedError
from quantir.frontend.torch import export_model
from quantir.llm import interfaces
from quantir.llm.decoder import PREFILL_CHUNK
from quantir.llm.longrope import LongRope, switch_of
from quantir.torch_internals import FakeTensorMode


def refusal(model: Any, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"Quantir cannot generate with {type(model).__name__}: {reason}. Llama-style and GPT-2 models work."
    )


def sharing_copy(model: Any) -> Any:
    """A copy in eval mode that has the same weights, and a configuration of its own."""
    shared = {id(tensor): tensor for tensor in itertools.chain(model.parameters(), model.buffers())}
    return copy.deepcopy(model, shared).eval()


def _check_architecture(model: Any) -> None:
    if not isinstance(model, transformers.GenerationMixin) or model.config.is_encoder_decoder:
        raise refusal(model, "it is not a decoder-only language model")
    if not model.is_backend_compatible():
        raise refusal(model, "it does not use transformers' attention interface")
    for module in model.modules():
        kinds = getattr(module, "rope_type", None)
        for kind in kinds.values() if isinstance(kinds, dict) else [kinds]:
            if kind == "dynamic" or (kind == "longrope" and not switch_of(model.config)):
                raise refusal(model, f"its `{kind}` rotary embedding changes with the length of the text")


class Step(torch.nn.Module):
    """Shares the weights of `model`, and leaves it unchanged."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        _check_architecture(model)
        self.model = sharing_copy(model)
        self.model.config._attn_implementation = interfaces.NAME
        self._switch = switch_of(model.config)
        for name, module in list(self.model.named_modules()):
            if self._switch and getattr(module, "rope_type", None) == "longrope":
                try:
                    self.model.set_submodule(name, LongRope(module, self._switch))
                except Exception as error:  # Some take other arguments, such as positions on several axes.
                    raise refusal(model, f"its `longrope` rotary embedding is unusual ({error})") from error
        self._taken = set(inspect.signature(model.forward).parameters)
        self._cache_name = "cache" if "cache" in self._taken else "past_key_values"

    def forward(
        self,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        cache: Sequence[torch.Tensor] | None,
        length: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """The logits that follow the last of `tokens`, and the entries that they add to the cache.

        Only LongRoPE needs the `length` of the whole text.
        """
        with interfaces.Past(positions, cache, length) as past:
            inputs = {
                self._cache_name: past,
                "position_ids": positions[None],
                "logits_to_keep": 1,
                "use_cache": True,
            }
            result = self.model(
                tokens[None], **{name: inputs[name] for name in inputs if name in self._taken}
            )
        return result.logits[0, -1].float(), past.new

    def export_prefill(self) -> torch.export.ExportedProgram:
        """The step for 2 to `PREFILL_CHUNK` tokens, after a past of any length."""
        return self._export(3, {0: torch.export.Dim("tokens", min=2, max=PREFILL_CHUNK)})

    def export_decode(self) -> torch.export.ExportedProgram:
        """The step for one token, whose matmuls are known to be matrix-vector products."""
        return self._export(1, None)

    def _export(self, count: int, dynamic: dict[int, Any] | None) -> torch.export.ExportedProgram:
        cache = self._example_cache(rows=5)
        past = [{0: torch.export.Dim("past", min=1)}] * len(cache)
        length = [torch.tensor([count])] if self._switch else []
        arguments = (torch.zeros(count, dtype=torch.int64), torch.arange(count), cache, *length)
        return export_model(self, arguments, {}, (dynamic, dynamic, past, *[None] * len(length)))

    def _example_cache(self, rows: int) -> list[torch.Tensor]:
        """A cache of zeros, with the shapes that the layers are seen to use."""
        try:
            with (
                torch.no_grad(),
                FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True),
            ):
                zero = torch.zeros(1, dtype=torch.int64)
                _, entries = self(zero, zero, None, zero + 1)
        except RuntimeError as error:
            raise refusal(self.model, f"it cannot be traced without its inputs' values ({error})") from error
        return [torch.zeros(rows, *entry.shape[1:], dtype=entry.dtype) for entry in entries]
