"""LongRoPE, which rotates all positions by other frequencies once the text is longer than a *switch*.

A step sees only a part of the text, so it is told the length of the whole. When a text crosses the switch,
the decoder reads it again.
"""

from __future__ import annotations

import copy
from typing import Any

import torch

from quantir.llm import interfaces


def switch_of(config: Any) -> int | None:
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


class LongRope(torch.nn.Module):
    """Stands for a rotary embedding that would go by the largest position of each step."""

    def __init__(self, rotary: torch.nn.Module, switch: int) -> None:
        super().__init__()
        self.short, self.long, self.switch = _fixed_at(rotary, 0), _fixed_at(rotary, switch), switch

    def forward(self, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, ...]:
        is_long = interfaces.current_past().length > self.switch
        pairs = zip(self.long(*args, **kwargs), self.short(*args, **kwargs), strict=True)
        return tuple(torch.where(is_long, long, short) for long, short in pairs)


def _fixed_at(rotary: torch.nn.Module, position: int) -> torch.nn.Module:
    """A copy that has chosen its frequencies for this position, and chooses no more."""
    fixed = copy.deepcopy(rotary)
    fixed(torch.zeros(1), torch.tensor([[position]]))
    vars(fixed).update(rope_type="default")
    return fixed
