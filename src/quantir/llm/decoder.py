"""A language model's two entry points, and the cache of keys and values that is their state."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from quantir.api.compiled import Compiled
from quantir.arithmetic import Array, numpy_dtype
from quantir.errors import InputError
from quantir.runtime.signature import Signature, Tree, Update
from quantir.runtime.state import GrowingTensor

# A prompt is read this many tokens at a time, which bounds the memory of the activations.
PREFILL_CHUNK = 256


def with_cache_as_state(step: Signature) -> Signature:
    """From `logits, entries = step(tokens, positions, cache)` to a step that appends the entries itself."""
    updates = tuple(Update(output + 1, output, appends=True) for output in range(1, len(step.outputs)))
    return replace(step, updates=updates, results=Tree("tensor"))


class KeyValueCache:
    """The keys and values of `tokens`: a tensor of [position, head, channel] for each of both, in each layer.

    The first row is the blank that `attention` expects.
    """

    is_long = False
    """Whether the keys were rotated for a text that is past the decoder's `switch`."""

    def __init__(self, blanks: Sequence[Array]) -> None:
        self.tokens: list[int] = []
        self._tensors = [GrowingTensor(blank) for blank in blanks]

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """A pickle from the time of format 1 holds plain arrays."""
        self.tokens, self.is_long = fields["tokens"], fields.get("is_long", False)
        self._tensors = fields.get("_tensors") or [GrowingTensor(array) for array in fields["_arrays"]]

    def state(self, room: int) -> list[GrowingTensor]:
        """The rows of `tokens`, with room for so many more."""
        for tensor in self._tensors:
            tensor.length = len(self.tokens) + 1
            tensor.reserve(room)
        return self._tensors

    def rewind_to(self, tokens: Sequence[int]) -> int:
        """Keep what `tokens` begins with, and return how much that is."""
        pairs = enumerate(zip(self.tokens, tokens, strict=False))
        shared = next((at for at, (old, new) in pairs if old != new), min(len(self.tokens), len(tokens)))
        del self.tokens[shared:]
        return shared


@dataclass(frozen=True)
class Decoder:
    """`prefill` takes 2 to `PREFILL_CHUNK` tokens, and `decode` one. Each is compiled once, for any past.

    They are entry points of one program, so the weights are held once. With LongRoPE, a text of more than
    `switch` tokens has other keys from its start.
    """

    prefill: Compiled
    decode: Compiled
    switch: int | None = None

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """In a pickle of format 1, the steps return their entries."""
        for name, step in fields.items():
            if isinstance(step, Compiled) and not step.signature.updates:
                step = Compiled(step.program, with_cache_as_state(step.signature), step.threads)
            vars(self)[name] = step

    def new_cache(self) -> KeyValueCache:
        _logits, *entries = self.decode.signature.outputs
        # The entry that decoding adds has the shape of a blank row, and no symbolic size.
        blanks = [np.zeros(cast(tuple[int, ...], entry.shape), numpy_dtype(entry.dtype)) for entry in entries]
        return KeyValueCache(blanks)

    def advance(self, cache: KeyValueCache, tokens: Sequence[int]) -> NDArray[np.float32]:
        """Add `tokens` to the text in `cache`, and return the logits of the token that follows them."""
        if not len(tokens):
            raise InputError("A step needs at least one token.")
        length = []
        if self.switch:
            whole = [*cache.tokens, *tokens]
            length = [np.array([len(whole)], np.int64)]
            if cache.is_long != (len(whole) > self.switch):
                tokens, cache.tokens, cache.is_long = whole, [], not cache.is_long
        for start in range(0, len(tokens), PREFILL_CHUNK):
            chunk = np.array(tokens[start : start + PREFILL_CHUNK], np.int64)
            positions = np.arange(len(cache.tokens), len(cache.tokens) + len(chunk), dtype=np.int64)
            step = self.decode if len(chunk) == 1 else self.prefill
            logits = step(chunk, positions, cache.state(room=len(chunk)), *length)
            cache.tokens += chunk.tolist()
        return np.asarray(logits)
