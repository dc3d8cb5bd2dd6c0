"""Guesses at a text's next tokens, for speculative decoding.

The model checks several guesses in one step, which reads its weights once. It keeps those that it would have
chosen anyway, so the text is the same with any drafter.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from quantir.llm.decoder import Decoder

_LONGEST_MATCH, _SHORTEST_MATCH = 4, 2


class Drafter(Protocol):
    def guess(self, tokens: Sequence[int], count: int) -> list[int]:
        """Up to `count` tokens that may follow. Each call's `tokens` extend those of the last."""


class NgramDrafter:
    """Finds where the last few tokens came up before, and guesses what followed them there."""

    def __init__(self) -> None:
        self._followers: dict[tuple[int, ...], int] = {}
        self._indexed = 0

    def guess(self, tokens: Sequence[int], count: int) -> list[int]:
        lengths = range(_LONGEST_MATCH, _SHORTEST_MATCH - 1, -1)
        for end in range(self._indexed, len(tokens)):
            self._followers |= {tuple(tokens[end - n : end]): end for n in lengths if n <= end}
        self._indexed = len(tokens)
        start = next(filter(None, (self._followers.get(tuple(tokens[-n:])) for n in lengths)), None)
        if start is None:
            return []
        return [tokens[start + at % (len(tokens) - start)] for at in range(count)]


class ModelDrafter:
    """Takes the likeliest tokens of a smaller model with the same tokenizer."""

    def __init__(self, decoder: Decoder, vocabulary_size: int, context_length: int | None) -> None:
        self._decoder, self._cache = decoder, decoder.new_cache()
        self._vocabulary_size, self._context_length = vocabulary_size, context_length

    def guess(self, tokens: Sequence[int], count: int) -> list[int]:
        """Two models of a family may pad their vocabularies differently. `vocabulary_size` is the smaller."""
        unread = list(tokens[self._cache.rewind_to(tokens[:-1]) :])
        if self._context_length:
            count = min(count, self._context_length - len(tokens))
        guesses: list[int] = []
        while len(guesses) < count and max(unread) < self._vocabulary_size:
            logits = self._decoder.advance(self._cache, unread)
            guesses += (unread := [int(logits[: self._vocabulary_size].argmax())])
        return guesses
