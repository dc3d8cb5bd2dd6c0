"""Reads a short text in steps and whole, and refuses a model for which the two differ.

A model can carry information between tokens in ways that no interface shows, such as by shifting its
activations or by numbering its positions itself. Only running it tells.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from quantir.errors import UnsupportedError
from quantir.frontend.huggingface.activations import CacheQuantizer
from quantir.frontend.huggingface.layers import QuantizedLayer
from quantir.llm.tracing.step import Step, example_source, set_attention, sharing_copy

_STEPS = (4, 3, 1)
_FAR = 100_003
"""A length of the past at which any model that goes by that length computes something else."""


class _SmallHead(nn.Module):
    """Stands for a quantized head, which eager mode takes seconds to widen. Its logits repeat."""

    weight: Tensor

    def __init__(self, head: Any) -> None:
        super().__init__()
        self.out_features = head.out_features
        self.register_buffer("weight", head.narrow_weight(torch.arange(min(64, head.out_features))))

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x.float(), self.weight)[..., torch.arange(self.out_features) % 64].to(
            x.dtype
        )


def quick_copy(model: Any) -> Any:
    """A copy whose layers are the model's, for runs in eager mode."""
    model = sharing_copy(model)
    head = model.get_output_embeddings()
    for name, module in list(model.named_modules()):
        if module is head and isinstance(head, QuantizedLayer):
            model.set_submodule(name, _SmallHead(head))
    return model


class Trial:
    def __init__(self, model: Any) -> None:
        model = quick_copy(model)
        for layer in model.modules():
            if isinstance(layer, QuantizedLayer):  # Rounding would turn a last bit into a whole step.
                vars(layer).update(input_quantizer=None, output_quantizer=None)
            if isinstance(layer, CacheQuantizer):
                layer.enabled = False
        self._model, self.step, self._source = model, Step(model), example_source(model)
        self.step.find_state()
        set_attention(model, "eager")  # The others may leave out features, or need a GPU.
        self._tokens = (11 + 7 * torch.arange(sum(_STEPS))) % model.config.get_text_config().vocab_size
        if self._source is None:
            inputs = {"input_ids": self._tokens[None]}
        else:
            inputs = {model.main_input_name: self._source, "decoder_input_ids": self._tokens[None]}
        self._wanted = model(**inputs, use_cache=False).logits[0].float()

    def takes_runs(self) -> bool:
        """Whether a step can read several tokens. If it cannot read one either, the model is refused."""
        if not self.step.sites:
            raise UnsupportedError("it keeps nothing in its cache, as when it also attends to later tokens")
        for steps in [_STEPS] * (self._source is None) + [(1, 1, 1, 1)]:
            if self._agree(self._read(steps, self._empty_state(), 0), torch.tensor(steps).cumsum(0) - 1):
                return steps == _STEPS
        raise UnsupportedError(
            "it attends to later tokens, or its logits depend on earlier ones through more than its cache"
        )

    def takes_rows(self) -> bool:
        """Whether texts of different lengths can share a step. Some models ask the cache for its length."""
        if self._source is not None:
            return False
        state, starts = self._empty_state(), torch.tensor([2, 1])
        for text, start in enumerate(starts.tolist()):
            self._read([1] * start, state, text)
        rows = self.step.rows_of(torch.stack([torch.arange(2), starts, starts + 1]), 1, torch.arange(3))
        named = dict(zip(self.step.sites, state, strict=True))
        try:
            logits = self.step.run(self._tokens[starts, None], replace(rows, earlier=_FAR), named, None)
        except (RuntimeError, IndexError, ValueError):  # Shapes or positions that hold for one text only.
            return False
        return self._agree(logits, starts)

    def _empty_state(self) -> list[Tensor]:
        return self.step.empty_state(texts=2, capacity=len(self._tokens))

    def _read(self, steps: Sequence[int], state: list[Tensor], text: int) -> Tensor:
        results, start = [], 0
        for count in steps:
            end, source = start + count, None if start else self._source
            rows = torch.tensor([[text], [start], [sum(steps)]])
            logits, written = self.step(self._tokens[None, start:end], rows, torch.arange(end), state, source)
            for at, tensor in zip(self.step.written(encodes=source is not None), written, strict=True):
                state[at] = tensor
            results.append(logits[0])
            start = end
        return torch.stack(results)

    def _agree(self, actual: Tensor, positions: Tensor) -> bool:
        """In half of the digits, in whichever type the model computes."""
        wanted = self._wanted[positions]
        finite, tolerance = wanted.isfinite(), 3 * torch.finfo(self._model.dtype).eps ** 0.5
        return bool((actual - wanted)[finite].norm() <= tolerance * wanted[finite].norm())
