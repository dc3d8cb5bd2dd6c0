"""Choosing the next token from logits, with the meanings that transformers gives to the options."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from quantir.errors import InvalidModelError, UsageError


@dataclass(frozen=True)
class Sampling:
    """How to choose each token. A `temperature` of 0 takes the likeliest one.

    Otherwise the logits are divided by it, and the draw is among the `top_k` likeliest tokens, and of those
    the fewest whose probabilities add up to `top_p`. `repetition_penalty` counts against every token in the
    text so far, and `seed` makes the draws repeatable.
    """

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, valid, expected in (
            ("temperature", 0 <= self.temperature < math.inf, "0 or more"),
            ("top_k", self.top_k is None or self.top_k >= 1, "1 or more"),
            ("top_p", 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("repetition_penalty", 0 < self.repetition_penalty < math.inf, "above 0"),
            ("seed", self.seed is None or self.seed >= 0, "0 or more"),
        ):
            if not valid:
                raise UsageError(f"`{name}` must be {expected}, not {getattr(self, name)}.")
        if self.temperature == 0 and (self.top_k is not None or self.top_p < 1):
            raise UsageError("`top_k` and `top_p` limit a random draw: set a `temperature` above 0 as well.")

    def candidates(
        self, logits: NDArray[np.float32], history: Sequence[int]
    ) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        """The tokens that may come next, and their probabilities."""
        if self.repetition_penalty != 1:
            logits, seen = logits.copy(), logits[history]
            logits[history] = np.where(
                seen > 0, seen / self.repetition_penalty, seen * self.repetition_penalty
            )
        best = logits.argmax()
        if not np.isfinite(logits[best]):
            raise InvalidModelError(f"The model's logits hold {logits[best]}. Check its weights and scales.")
        if self.temperature == 0:
            return np.array([best]), np.ones(1)

        tokens = np.arange(len(logits))
        if self.top_k is not None and self.top_k < len(tokens):
            tokens = np.argpartition(logits, -self.top_k)[-self.top_k :]
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens] - logits[best]).astype(np.float64) / self.temperature)
        if self.top_p < 1:
            # Tokens this unlikely add up to less than 1 - top_p, so only the others need sorting.
            total = weights.sum()
            (likely,) = np.nonzero(weights >= (1 - self.top_p) * total / (len(weights) + 1))
            order = likely[np.argsort(-weights[likely])]
            kept = order[: np.searchsorted(weights[order].cumsum(), self.top_p * total) + 1]
            tokens, weights = tokens[kept], weights[kept]
        return tokens, weights / weights.sum()

    def choose(self, logits: NDArray[np.float32], history: Sequence[int], random: np.random.Generator) -> int:
        tokens, probabilities = self.candidates(logits, history)
        return int(tokens[0] if len(tokens) == 1 else random.choice(tokens, p=probabilities))
