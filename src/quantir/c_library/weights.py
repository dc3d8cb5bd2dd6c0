"""The weights file of a library, as runtime/library/weights.c reads it."""

from __future__ import annotations

import struct
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

_MAGIC = b"\x89QWEIGHT"
_HEADER, _WEIGHTS_START = struct.Struct("<8sQQ"), 4096
_WORD, _ODD, _CHUNK_WORDS = 8, np.uint64(0x9E3779B97F4A7C15), 1 << 14


class WeightsFile:
    """The packed weights, and behind them whatever is added."""

    def __init__(self, weights: NDArray[np.uint8]) -> None:
        whole = weights.size - weights.size % _WORD
        self._parts = [weights[:whole].view("<u8")]
        self.size = whole
        self.add(weights[whole:].tobytes())

    def add(self, data: bytes) -> int:
        """Returns the offset of `data` from the start of the weights."""
        offset, words = self.size, np.frombuffer(data + bytes(-len(data) % _WORD), "<u8")
        self._parts.append(words)
        self.size += words.nbytes
        return offset

    def checksum(self) -> int:
        """Each word goes through a bijection of its own position, so a change to any one changes the sum."""
        total = position = 0
        for part in self._parts:
            for start in range(0, part.size, _CHUNK_WORDS):
                words = part[start : start + _CHUNK_WORDS]
                mixed = (words ^ np.arange(position, position + words.size, dtype=np.uint64) * _ODD) * _ODD
                total += int((mixed ^ mixed >> np.uint64(29)).sum())
                position += words.size
        return total % 2**64

    def contents(self, checksum: int) -> Iterator[bytes | memoryview]:
        yield _HEADER.pack(_MAGIC, self.size, checksum).ljust(_WEIGHTS_START, b"\0")
        yield from (part.data for part in self._parts)
