"""Hashing weights, on several threads. A start from the disk cache does little else."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path

from quantir import extras
from quantir.runtime.threads import resolve_threads

_CHUNK_BYTES = 4 << 20
_MOST_THREADS = 8  # More would wait for memory.


def digest_of(parts: Iterable[bytes | memoryview], threaded: bool = True) -> bytes:
    """The BLAKE3 of `parts`, one after another."""
    threads = min(resolve_threads(None), _MOST_THREADS) if threaded else 1
    # Running a saved model imports this module, and must not need blake3.
    digest = extras.require("blake3").blake3(max_threads=threads)
    for part in parts:
        digest.update(part)
    return bytes(digest.digest())


def file_digest(path: Path) -> bytes:
    """The file is read and not mapped, so that it never counts as this process's memory."""
    size = path.stat().st_size
    return digest_of(_chunks(path, min(size + 1, _CHUNK_BYTES)), threaded=size > _CHUNK_BYTES)


def _chunks(path: Path, size: int) -> Iterator[memoryview]:
    buffer = memoryview(bytearray(size))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(buffer):
            yield buffer[:count]
