"""Ops that draw random numbers. Quantir's stream is not eager mode's, so their distributions are compared."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ...compare import Mismatch
from ...framework import Allowance

DRAWS = 1000
_RANKS = 120
"""How far an element's rank among the draws may differ. By chance it does once in a million elements."""
_MOST_ELEMENTS = 256


class Draws(TorchDispatchMode):
    """Notices an op that draws random numbers, even if its caller restores the generator afterwards."""

    seen = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = torch.get_rng_state()
        result = op(*args, **(kwargs or {}))
        self.seen |= not torch.equal(before, torch.get_rng_state())
        return result


class Reseeding(TorchDispatchMode):
    """Gives each op a new seed, since OpInfo sets the same one ahead of every call."""

    def __init__(self) -> None:
        super().__init__()
        self._seeds = itertools.count()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        torch.default_generator.manual_seed(next(self._seeds))
        return op(*args, **(kwargs or {}))


def _ordered(draws: Sequence[Tensor]) -> Tensor:
    """The draws of some evenly spaced elements, each column in ascending order."""
    step = 1 + draws[0].numel() // _MOST_ELEMENTS
    table = torch.stack([draw.reshape(-1)[::step] for draw in draws]).double()
    return table.masked_fill(table.isnan(), torch.inf).sort(0).values


def compare_distributions(
    ours: Sequence[Sequence[Tensor]], theirs: Sequence[Sequence[Tensor]], allowance: Allowance
) -> None:
    """Kolmogorov and Smirnov's test of each element, given the results of `DRAWS` calls on each side."""
    for index, pair in enumerate(zip(zip(*ours, strict=True), zip(*theirs, strict=True), strict=True)):
        a, b = map(_ordered, pair)
        largest = b.nan_to_num(posinf=0, neginf=0).abs().numpy().max(initial=0)
        for low, high in ((a[:-_RANKS], b[_RANKS:]), (b[:-_RANKS], a[_RANKS:])):
            slack = allowance.absolute + allowance.relative * largest + allowance.proportional * high.abs()
            if low.shape != high.shape or (low > high + slack.nan_to_num(posinf=0)).any():
                raise Mismatch(f"result {index} does not have the distribution that it has in eager mode")
