"""Rotary embeddings whose frequencies depend on the length of the text.

transformers takes that length from the largest position in a call. A step sees only a part of each text, and
several texts at once, so it is told the length of each.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from quantir.errors import UnsupportedError
from quantir.llm.tracing.past import current_past
from quantir.torch_internals import with_tensors


def _lengths() -> Tensor:
    """[row, 1, 1]"""
    past = current_past()
    assert past is not None
    return past.rows.lengths[:, None, None]


class LongRope(nn.Module):
    """Takes other frequencies for all positions once the text is longer than `switch`."""

    def __init__(self, rotary: Any) -> None:
        super().__init__()
        self.switch: int = rotary.config.rope_parameters["original_max_position_embeddings"]
        self.short, self.long = _fixed_at(rotary, 0), _fixed_at(rotary, self.switch)

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        pairs = zip(self.long(*args, **kwargs), self.short(*args, **kwargs), strict=True)
        return tuple(torch.where(_lengths() > self.switch, long, short) for long, short in pairs)


class DynamicRope(nn.Module):
    """Lowers its frequencies with each step past `stretch` tokens. Earlier keys stay as they were rotated."""

    def __init__(self, rotary: Any) -> None:
        super().__init__()
        self.stretch: int = rotary.original_max_seq_len
        self.rotary: Any = _fixed_at(rotary, 0)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        frequencies, _ = ROPE_INIT_FUNCTIONS["dynamic"](self.rotary.config, seq_len=_lengths())
        if isinstance(frequencies.shape[0], int) and frequencies.shape[0] == 1:
            frequencies = frequencies.flatten()
        with with_tensors(self.rotary, {"inv_freq": frequencies}):
            return self.rotary(*args, **kwargs)


_STAND_INS = {"longrope": LongRope, "dynamic": DynamicRope}


def replace_rotaries(model: nn.Module) -> Iterator[nn.Module]:
    """Put a stand-in for each such embedding in `model`, and give the stand-ins."""
    for name, module in list(model.named_modules()):
        kinds = getattr(module, "rope_type", None)
        for kind in _STAND_INS.keys() & (kinds.values() if isinstance(kinds, dict) else {kinds}):
            try:
                stand_in = _STAND_INS[kind](module)
            except Exception as error:  # Some take other arguments, such as positions on several axes.
                raise UnsupportedError(f"its `{kind}` rotary embedding is unusual ({error})") from error
            model.set_submodule(name, stand_in)
            yield stand_in


def _fixed_at(rotary: nn.Module, position: int) -> nn.Module:
    """A copy that has chosen its frequencies for this position, and chooses no more."""
    fixed = copy.deepcopy(rotary)
    fixed(torch.zeros(1), torch.tensor([[position]]))
    vars(fixed).update(rope_type="default")
    return fixed
