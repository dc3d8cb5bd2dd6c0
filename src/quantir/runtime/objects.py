"""The code of a CPU program: relocatable ELF objects in a Unix `ar` archive, as in a static library."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_MAGIC = b"!<arch>\n"
_HEADER_BYTES, _SIZE_FIELD = 60, slice(48, 58)

_ELF_MAGIC = b"\x7fELF\x02\x01"  # 64 bits, little-endian.
_MACHINES = {62: "x86_64", 183: "aarch64"}
_SECTION, _SYMBOL, _RELOCATION = map(struct.Struct, ("<IIQ8xQQIIQ8x", "<IBxHQQ", "<QIIq"))
_SYMBOL_TABLE, _RELOCATIONS = 2, 4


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


def architecture_of(code: bytes) -> str | None:
    """That of the first object, or None if Quantir has no such target."""
    first = next(split_objects(code), b"")
    return _MACHINES.get(int.from_bytes(first[18:20], "little")) if first.startswith(_ELF_MAGIC) else None


class Section(NamedTuple):
    name: int
    kind: int
    flags: int
    start: int
    size: int
    link: int
    info: int
    alignment: int


class Symbol(NamedTuple):
    """It lies `offset` bytes into the section numbered `section`, or in another object if that is 0."""

    name: bytes
    is_global: bool
    section: int
    offset: int
    size: int


class ElfObject:
    """A view of one object. If that is malformed, `ValueError`, `IndexError` or `struct.error` is raised."""

    def __init__(self, code: bytes) -> None:
        if not code.startswith(_ELF_MAGIC):
            raise ValueError("it is not a 64-bit little-endian ELF object")
        start, count, self._section_names = struct.unpack_from("<Q12xHH", code, 0x28)
        self._code = code
        self.sections = list(map(Section._make, _SECTION.iter_unpack(code[start:][: count * _SECTION.size])))
        self.symbols = [
            Symbol(self._string(table.link, name), info >> 4 != 0, *place)
            for table in self.sections
            if table.kind == _SYMBOL_TABLE
            for name, info, *place in _SYMBOL.iter_unpack(self.contents(table))
        ]

    def name(self, section: Section) -> bytes:
        return self._string(self._section_names, section.name)

    def contents(self, section: Section) -> bytes:
        return self._code[section.start : section.start + section.size]

    def relocations(self) -> Iterator[tuple[int, Iterator[tuple[int, int, int, int]]]]:
        """The number of a section, and the offset, type, symbol and addend of each place to patch in it."""
        for table in self.sections:
            if table.kind == _RELOCATIONS:
                yield table.info, _RELOCATION.iter_unpack(self.contents(table))

    def _string(self, table: int, offset: int) -> bytes:
        first = self.sections[table].start + offset
        return self._code[first : self._code.index(0, first)]
