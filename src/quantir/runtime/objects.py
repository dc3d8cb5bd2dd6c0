"""The code of a CPU program: relocatable objects in a Unix `ar` archive, as in a static library."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

_MAGIC = b"!<arch>\n"
_HEADER_BYTES, _SIZE_FIELD = 60, slice(48, 58)


def join_objects(objects: Sequence[bytes]) -> bytes:
    parts = [_MAGIC]
    for number, code in enumerate(objects):
        header = f"{f'{number}.o/':16}{0:<12}{0:<6}{0:<6}{644:<8}{len(code):<10}`\n"
        parts += [header.encode(), code, b"\n" * (len(code) % 2)]
    return b"".join(parts)


def split_objects(code: bytes) -> Iterator[bytes]:
    """Format 1 has a single object, with no archive round it."""
    if not code.startswith(_MAGIC):
        yield code
        return
    start = len(_MAGIC)
    while header := code[start : start + _HEADER_BYTES]:
        size = int(header[_SIZE_FIELD])
        yield code[start + _HEADER_BYTES : start + _HEADER_BYTES + size]
        start += _HEADER_BYTES + size + size % 2
