"""What a decoder remembers of a text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantir.llm.appending import AppendingCache
from quantir.llm.layout import Layout
from quantir.llm.text import shared_length
from quantir.runtime.tensors import numpy_dtype

_FIRST_CAPACITY = 64


class Pool:
    """The state of some texts, with room for `capacity` tokens each. Memory is taken as it is written."""

    def __init__(self, layout: Layout, texts: int, capacity: int, source: int) -> None:
        self.capacity = capacity
        self.arrays = [
            np.zeros(spec.shape_for(texts, capacity, source), numpy_dtype(spec.dtype))
            for spec in layout.state
        ]


class KeyValueCache:
    """The keys and values of `tokens`, and any recurrent state after them. `source` is an encoder's input.

    Texts that are decoded together lie in one pool. A pool never changes its size, and a call writes only to
    its own texts, so caches can be used from different threads whatever they have shared.
    """

    def __init__(self, layout: Layout, source: NDArray[Any] | None = None) -> None:
        self.layout, self.source = layout, source
        self.clear()

    def __setstate__(self, fields: dict[str, Any]) -> None:
        if "layout" not in fields:
            self.__class__ = AppendingCache  # type: ignore[assignment]
            return self.__setstate__(fields)
        vars(self).update(fields)

    @property
    def source_length(self) -> int:
        return self.layout.source_length or (0 if self.source is None else len(self.source))

    def clear(self) -> None:
        self.tokens: list[int] = []
        self.pool, self.place = Pool(self.layout, 1, _FIRST_CAPACITY, self.source_length), 0

    def rewind_to(self, tokens: Sequence[int]) -> int:
        """Keep what `tokens` begins with, and return how much that is.

        A recurrent state cannot go back, and keys that were rotated for one length do not suit a text on the
        other side of the limit. Then nothing is kept.
        """
        shared, held = shared_length(self.tokens, tokens), len(self.tokens)
        limit = self.layout.switch or self.layout.stretch
        if shared < held and (self.layout.has("fixed") or (limit and shared <= limit < held)):
            self.clear()
        del self.tokens[shared:]
        return len(self.tokens)

    def move_to(self, pool: Pool, place: int) -> None:
        for spec, old, new in zip(self.layout.state, self.pool.arrays, pool.arrays, strict=True):
            used: Any = np.s_[..., : len(self.tokens), :] if spec.span == "text" else ...
            new[place][used] = old[self.place][used]
        self.pool, self.place = pool, place


def pooled(caches: Sequence[KeyValueCache], length: int) -> tuple[list[NDArray[Any]], list[int]]:
    """State with room for `length` tokens in each of `caches`, and the place of each on its first axis."""
    first = caches[0]
    if length > first.pool.capacity or any(each.pool is not first.pool for each in caches):
        distinct = list({id(each): each for each in caches}.values())
        capacity = max(_FIRST_CAPACITY, 1 << (length - 1).bit_length())
        pool = Pool(first.layout, len(distinct), capacity, first.source_length)
        for place, each in enumerate(distinct):
            each.move_to(pool, place)
    low, high = min(each.place for each in caches), max(each.place for each in caches)
    return [array[low : high + 1] for array in first.pool.arrays], [each.place - low for each in caches]
