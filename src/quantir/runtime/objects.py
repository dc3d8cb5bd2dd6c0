"""The code of a CPU program: relocatable objects in a Unix `ar` archive, as in a static library."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence

_MAGIC = b"!<arch>\n"
_HEADER_BYTES, _SIZE_FIELD = 60, slice(48, 58)
_SECTION, _SYMBOL = struct.Struct("<4xI16xQQI20x"), struct.Struct("<IB11xQ")
_SYMBOL_TABLE, _GLOBAL_FUNCTION = 2, 0x12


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


def function_sizes(code: bytes) -> Iterator[tuple[str, int]]:
    """The name and bytes of each global function that a 64-bit little-endian ELF object defines."""
    (start,), (count,) = struct.unpack_from("<Q", code, 0x28), struct.unpack_from("<H", code, 0x3C)
    sections = list(_SECTION.iter_unpack(code[start : start + count * _SECTION.size]))
    for kind, offset, size, names in sections:
        symbols = _SYMBOL.iter_unpack(code[offset : offset + size]) if kind == _SYMBOL_TABLE else ()
        for name, info, length in symbols:
            if info == _GLOBAL_FUNCTION:
                first = sections[names][1] + name
                yield code[first : code.index(0, first)].decode(), length
