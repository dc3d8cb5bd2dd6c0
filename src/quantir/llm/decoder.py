"""The compiled halves of a language model, and the cache of keys and values that they share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import NDArray

from quantir.api.compiled import Compiled
from quantir.arithmetic import Array, numpy_dtype
from quantir.errors import InputError

# A prompt is read this many tokens at a time, which bounds the memory of the attention scores.
PREFILL_CHUNK = 256


class KeyValueCache:
    """The keys and values of `tokens`: an array of [position, head, channel] for each of both, in each layer.

    The first row is the blank that `attention` expects. The arrays double when they are full.
    """

    def __init__(self, blanks: Sequence[Array]) -> None:
        self.tokens: list[int] = []
        self._arrays = list(blanks)

    def entries(self) -> list[Array]:
        """Views of the rows in use."""
        rows = len(self.tokens) + 1
        return [array[:rows] for array in self._arrays]

    def append(self, tokens: Sequence[int], entries: Sequence[Array]) -> None:
        start, end = len(self.tokens) + 1, len(self.tokens) + 1 + len(tokens)
        for index, (array, entry) in enumerate(zip(self._arrays, entries, strict=True)):
            if end > len(array):
                grown = np.empty((2 * end, *array.shape[1:]), array.dtype)
                grown[:start] = array[:start]
                self._arrays[index] = array = grown
            array[start:end] = entry
        self.tokens += tokens

    def rewind_to(self, tokens: Sequence[int]) -> int:
        """Keep what `tokens` begins with, and return how much that is."""
        pairs = enumerate(zip(self.tokens, tokens, strict=False))
        shared = next((at for at, (old, new) in pairs if old != new), min(len(self.tokens), len(tokens)))
        del self.tokens[shared:]
        return shared


@dataclass(frozen=True)
class Decoder:
    """`prefill` takes 2 to `PREFILL_CHUNK` tokens, and `decode` one. Each is compiled once, for any past."""

    prefill: Compiled
    decode: Compiled

    def new_cache(self) -> KeyValueCache:
        _logits, *entries = self.decode.signature.outputs
        # The entry that decoding adds has the shape of a blank row, and no symbolic size.
        blanks = [np.zeros(cast(tuple[int, ...], entry.shape), numpy_dtype(entry.dtype)) for entry in entries]
        return KeyValueCache(blanks)

    def advance(self, cache: KeyValueCache, tokens: Sequence[int]) -> NDArray[np.float32]:
        """Add `tokens` to the text in `cache`, and return the logits of the token that follows them."""
        if not len(tokens):
            raise InputError("A step needs at least one token.")
        for start in range(0, len(tokens), PREFILL_CHUNK):
            chunk = np.array(tokens[start : start + PREFILL_CHUNK], np.int64)
            positions = np.arange(len(cache.tokens), len(cache.tokens) + len(chunk), dtype=np.int64)
            step = self.decode if len(chunk) == 1 else self.prefill
            logits, entries = step(chunk, positions, cache.entries())
            cache.append(chunk.tolist(), entries)
        return np.asarray(logits)
