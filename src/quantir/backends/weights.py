"""The one block of weights that all entry points of a program share."""

from __future__ import annotations

import contextlib
import mmap
from typing import Any

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from quantir.runtime.program import ALIGNMENT
from quantir.runtime.side_by_side import map_side_by_side


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class WeightStore:
    """Weights lie in order of first use, so that a run streams through them. Equal ones are stored once."""

    def __init__(self) -> None:
        self._distinct: dict[bytes, tuple[int, NDArray[np.uint8]]] = {}
        self._size = 0

    def add(self, array: NDArray[Any]) -> int:
        """Return its offset in the block."""
        raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        digest = blake3(raw.data).digest()
        if digest not in self._distinct:
            self._distinct[digest] = self._size, raw
            self._size += aligned(raw.size)
        return self._distinct[digest][0]

    def block(self) -> NDArray[np.uint8]:
        pages = mmap.mmap(-1, max(self._size, 1), access=mmap.ACCESS_COPY)
        with contextlib.suppress(AttributeError, OSError):  # Not every system has huge pages.
            pages.madvise(mmap.MADV_HUGEPAGE)
        block = np.frombuffer(pages, np.uint8)[: self._size]
        pairs = [(block[offset : offset + raw.size], raw) for offset, raw in self._distinct.values()]
        map_side_by_side(lambda pair: np.copyto(*pair), pairs)
        return block
