"""Reads a short text in steps and whole, and refuses a model for which the two differ.

A model can carry information between tokens in ways that no interface shows, such as by shifting its
activations or by numbering its positions itself. Only running it tells.
"""

from __future__ import annotations

from typing import Any

import torch

from quantir.errors import UnsupportedError
from quantir.frontend.huggingface.activations import CacheQuantizer
from quantir.frontend.huggingface.layers import QuantizedLayer
from quantir.llm.step import Step, refusal, sharing_copy

_STEPS = (4, 3, 1)


@torch.no_grad()
def check_step(model: Any) -> None:
    model = sharing_copy(model)
    for layer in model.modules():
        if isinstance(layer, QuantizedLayer):  # Rounding would turn a last bit into a whole step.
            vars(layer).update(input_quantizer=None, output_quantizer=None)
        if isinstance(layer, CacheQuantizer):
            layer.enabled = False
    positions = torch.arange(sum(_STEPS))
    tokens = (11 + 7 * positions) % model.config.get_text_config().vocab_size
    step = Step(model)
    model.config._attn_implementation = "eager"  # The others may leave out features, or need a GPU.
    try:
        actual = _read_in_steps(step, tokens, positions)
        wanted = model(tokens[None], use_cache=False).logits[0, torch.tensor(_STEPS).cumsum(0) - 1].float()
    except UnsupportedError as error:
        raise refusal(model, str(error)) from error
    except Exception as error:  # A model fails in its own way on a cache or a mask that it does not expect.
        raise refusal(
            model, f"it fails on Quantir's cache and masks ({type(error).__name__}: {error})"
        ) from error
    # Half of the digits, in whichever type the model computes.
    tolerance = 3 * torch.finfo(model.dtype).eps ** 0.5
    finite = wanted.isfinite()
    if not (actual - wanted)[finite].norm() <= tolerance * wanted[finite].norm():
        raise refusal(model, "its logits depend on earlier tokens through more than its attention")


def _read_in_steps(step: Step, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    cache: list[torch.Tensor] | None = None
    results = []
    for part in positions.split(list(_STEPS)):
        logits, entries = step(tokens[part], part, cache, torch.tensor([len(tokens)]))
        if not entries:
            raise UnsupportedError("none of its layers attends")
        cache = [
            torch.cat(pair) for pair in zip(cache or [each[:1] for each in entries], entries, strict=True)
        ]
        results.append(logits)
    return torch.stack(results)
