"""A language model's entry points, on tokens and caches."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from quantir.api.compiled import Compiled
from quantir.errors import InputError
from quantir.llm.appending import AppendingDecoder
from quantir.llm.cache import KeyValueCache as KeyValueCache
from quantir.llm.cache import pooled
from quantir.llm.layout import PREFILL_CHUNK as PREFILL_CHUNK
from quantir.llm.layout import Layout

Logits = NDArray[np.float32]


@dataclass(frozen=True)
class Decoder:
    """Entry points of one program, which holds the weights once. Each works after a past of any length.

    `decode` takes single tokens. `prefill` takes a run of one text, as long as its signature allows. With an
    encoder, `encode` takes the source and the text's first token.
    """

    layout: Layout
    decode: Compiled
    prefill: Compiled | None = None
    encode: Compiled | None = None

    def __setstate__(self, fields: dict[str, Any]) -> None:
        if "layout" not in fields:
            object.__setattr__(self, "__class__", AppendingDecoder)
            return self.__setstate__(fields)
        vars(self).update(fields)

    def new_cache(self, source: ArrayLike | None = None) -> KeyValueCache:
        """An empty text. A model with an encoder needs its `source`: tokens, or the features of a sound."""
        if (source is None) != (self.encode is None):
            raise InputError(
                f"This model has {'an encoder, so' if self.encode else 'no encoder, and no'} "
                f"`source` is needed."
            )
        if source is not None:
            source = np.array(source, np.float32 if self.layout.source_length else np.int64, ndmin=1)
        return KeyValueCache(self.layout, source)

    def advance(self, cache: KeyValueCache, tokens: Sequence[int]) -> Logits:
        """Add `tokens` to the text in `cache`, and return the logits of the token that follows them."""
        if not len(tokens):
            raise InputError("A step needs at least one token.")
        unread, length = np.array(tokens, np.int64), len(cache.tokens) + len(tokens)
        if self._crosses_switch(len(cache.tokens), length):
            unread = np.array([*cache.tokens, *unread], np.int64)
            cache.clear()
        while len(unread):
            step, count = self._next_step(cache, len(unread))
            logits = self._run(step, [cache], unread[None, :count], [len(cache.tokens)], [length])
            unread = unread[count:]
        return logits[0]

    def advance_together(self, caches: Sequence[KeyValueCache], tokens: Sequence[int]) -> Logits:
        """Add a token to each cache, and return [token, logit], with the bits that `advance` gives for each.

        A cache that is named several times gets its tokens in that order.
        """
        if len(caches) != len(tokens) or not len(tokens):
            raise InputError(f"A step needs a token for each cache: found {len(tokens)} for {len(caches)}.")
        results, rows = [], self.layout.rows
        for start in range(0, len(tokens), rows):
            results += self._advance_rows(caches[start : start + rows], tokens[start : start + rows])
        return results[0] if len(results) == 1 else np.concatenate(results)

    def _advance_rows(self, caches: Sequence[KeyValueCache], tokens: Sequence[int]) -> list[Logits]:
        positions, added = [], Counter[int]()
        for cache in caches:
            positions.append(len(cache.tokens) + added[id(cache)])
            added[id(cache)] += 1
        in_order = len(added) < len(caches) and self.layout.has("fixed")
        if in_order or self.encode or any(self._crosses_switch(at, at + 1) for at in positions):
            return [self.advance(cache, [token])[None] for cache, token in zip(caches, tokens, strict=True)]
        column = np.array(tokens, np.int64)[:, None]
        return [self._run(self.decode, caches, column, positions, [at + 1 for at in positions])]

    def _crosses_switch(self, before: int, after: int) -> bool:
        return self.layout.switch is not None and 0 < before <= self.layout.switch < after

    def _next_step(self, cache: KeyValueCache, unread: int) -> tuple[Compiled, int]:
        """The entry point that reads on, and how many tokens it takes."""
        if self.encode and not cache.tokens:
            return self.encode, 1
        if self.prefill and unread > 1:
            fixed = self.prefill.signature.inputs[0].shape[1]
            if not isinstance(fixed, int):
                return self.prefill, min(unread, PREFILL_CHUNK)
            if unread >= fixed:
                return self.prefill, fixed
        return self.decode, 1

    def _run(
        self,
        step: Compiled,
        caches: Sequence[KeyValueCache],
        tokens: NDArray[np.int64],
        starts: Sequence[int],
        lengths: Sequence[int],
    ) -> Logits:
        """A row of `tokens` for each cache. `lengths` are those of the whole texts."""
        if any(cache.layout != self.layout for cache in caches):
            raise InputError("This cache is for another model. Take one from this decoder's `new_cache`.")
        end = max(starts) + tokens.shape[1]
        state, places = pooled(caches, end)
        source = caches[0].source
        sources = [source[None]] if source is not None and step is self.encode else []
        rows = np.array([places, starts, lengths], np.int64)
        logits: Logits = step(tokens, rows, np.arange(end, dtype=np.int64), state, *sources)
        for cache, row in zip(caches, tokens.tolist(), strict=True):
            cache.tokens += row
        return logits
