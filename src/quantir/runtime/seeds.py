"""The seed that each call of a model with random ops is given."""

from __future__ import annotations

import itertools
import operator
import os

import numpy as np
from numpy.typing import NDArray

from quantir.errors import UsageError


def check_seed(seed: int | None) -> int | None:
    """`seed` as an int64. Like `torch.manual_seed`, it takes any 64 bits, signed or not."""
    if seed is None:
        return None
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or not -(2**63) <= int(seed) < 2**64:
        raise UsageError(f"`seed` is {seed!r}. It must be an integer of at most 64 bits, or None.")
    return (operator.index(seed) + 2**63) % 2**64 - 2**63


class Seeds:
    """Numbers the calls, from any thread.

    Without a seed, each call takes one from the operating system, so that forked processes differ too.
    """

    def __init__(self, seed: int | None = None, calls: int = 0) -> None:
        self.seed = check_seed(seed)
        self._calls, self._numbers = calls, itertools.count(calls)

    def draw(self) -> NDArray[np.int64]:
        """The value of the input `signature.SEED` for the next call."""
        number = next(self._numbers)
        self._calls = number + 1
        seed = int.from_bytes(os.urandom(8), signed=True) if self.seed is None else self.seed
        return np.array([seed, number], np.int64)

    def __reduce__(self) -> tuple[type[Seeds], tuple[int | None, int]]:
        return Seeds, (self.seed, self._calls)
