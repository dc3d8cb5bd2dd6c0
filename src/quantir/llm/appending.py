"""Runs the decoders of pickles from the time of format 1, whose steps append rows to their caches.

`Decoder` and `KeyValueCache` turn into these classes when they are unpickled without a layout.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantir.api.compiled import Compiled
from quantir.errors import InputError
from quantir.llm.layout import PREFILL_CHUNK, Layout
from quantir.llm.text import shared_length
from quantir.runtime.signature import Tree, Update
from quantir.runtime.state import GrowingTensor
from quantir.runtime.tensors import numpy_dtype


class AppendingCache:
    """Each tensor is [position, head, channel], and begins with a blank row."""

    def __init__(self, blanks: Sequence[NDArray[Any]]) -> None:
        self.__setstate__({"tokens": [], "_arrays": blanks})

    def __setstate__(self, fields: dict[str, Any]) -> None:
        self.tokens: list[int] = fields["tokens"]
        self.is_long: bool = fields.get("is_long", False)
        self._tensors = fields.get("_tensors") or [GrowingTensor(array) for array in fields["_arrays"]]

    def state(self, room: int) -> list[GrowingTensor]:
        for tensor in self._tensors:
            tensor.length = len(self.tokens) + 1
            tensor.reserve(room)
        return self._tensors

    def rewind_to(self, tokens: Sequence[int]) -> int:
        del self.tokens[shared_length(self.tokens, tokens) :]
        return len(self.tokens)


class AppendingDecoder:
    layout = Layout(())
    encode = None

    def __setstate__(self, fields: dict[str, Any]) -> None:
        self.prefill, self.decode = _appending(fields["prefill"]), _appending(fields["decode"])
        self.switch: int | None = fields.get("switch")

    def new_cache(self) -> AppendingCache:
        entries: Any = self.decode.signature.outputs[1:]
        return AppendingCache([np.zeros(entry.shape, numpy_dtype(entry.dtype)) for entry in entries])

    def advance(self, cache: AppendingCache, tokens: Sequence[int]) -> NDArray[Any]:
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

    def advance_together(self, caches: Sequence[AppendingCache], tokens: Sequence[int]) -> NDArray[Any]:
        return np.stack([self.advance(cache, [token]) for cache, token in zip(caches, tokens, strict=True)])


def _appending(step: Compiled) -> Compiled:
    """From `logits, entries = step(tokens, positions, cache)` to a step that appends the entries itself."""
    updates = tuple(Update(at + 1, at, appends=True) for at in range(1, len(step.signature.outputs)))
    signature = replace(step.signature, updates=updates, results=Tree("tensor"))
    return Compiled(step.program, signature, step.threads)
