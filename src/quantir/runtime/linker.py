"""Linking a program's objects into this process, which needs neither LLVM nor a system linker.

Generated code is position-independent and has no writable data. So it all goes into one mapping, where every
distance is short, behind which each symbol that it refers to gets a pointer and a jump through that pointer.
"""

from __future__ import annotations

import mmap
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from quantir.errors import UnavailableError
from quantir.runtime import _native
from quantir.runtime.objects import ElfObject, Section, architecture_of, split_objects

_WRITABLE, _ALLOCATED = 1, 2
_POINTER_BYTES, _JUMP_BYTES = 8, 8


@dataclass(frozen=True)
class _Relocation:
    """Puts `value(target, place)` into `fields` of the word at `place`. Each is its first bit and its width.

    The target is the symbol itself, its pointer, or the jump to it if it is in another library.
    """

    value: Callable[[int, int], int]
    fields: tuple[tuple[int, int], ...] = ((0, 32),)
    through: Literal["symbol", "pointer", "jump"] = "symbol"

    def apply(self, image: mmap.mmap, offset: int, value: int) -> None:
        size = 8 if self.fields == ((0, 64),) else 4
        word = int.from_bytes(image[offset : offset + size], "little")
        for first, width in self.fields:
            mask = (1 << width) - 1
            word, value = word & ~(mask << first) | (value & mask) << first, value >> width
        if value not in (0, -1):
            raise ValueError("a reference is out of range")
        image[offset : offset + size] = word.to_bytes(size, "little")


def _distance(target: int, place: int) -> int:
    return target - place


def _pages_apart(target: int, place: int) -> int:
    return (target >> 12) - (place >> 12)


def _within_page(shift: int, through: Literal["symbol", "pointer"] = "symbol") -> _Relocation:
    return _Relocation(lambda target, place: (target & 0xFFF) >> shift, ((10, 12),), through)


_ABSOLUTE = _Relocation(lambda target, place: target, ((0, 64),))
_ADRP = ((29, 2), (5, 19))


@dataclass(frozen=True)
class _Architecture:
    """`jump` goes to the address that lies just behind it. `relocations` go by the numbers of the ELF ABI."""

    jump: bytes
    relocations: Mapping[int, _Relocation]


_ARCHITECTURES = {
    "x86_64": _Architecture(
        bytes.fromhex("ff2502000000 cccc"),  # jmp [rip + 2]
        {
            1: _ABSOLUTE,
            2: _Relocation(_distance),  # PC32
            4: _Relocation(_distance, through="jump"),  # PLT32
            **dict.fromkeys((9, 41, 42), _Relocation(_distance, through="pointer")),  # GOTPCREL
        },
    ),
    "aarch64": _Architecture(
        bytes.fromhex("50000058 00021fd6"),  # ldr x16, . + 8; br x16
        {
            257: _ABSOLUTE,
            261: _Relocation(_distance),  # PREL32
            275: _Relocation(_pages_apart, _ADRP),  # ADR_PREL_PG_HI21
            **dict.fromkeys((277, 278), _within_page(0)),  # ADD_ABS_LO12, LDST8_ABS_LO12
            **{kind: _within_page(shift) for shift, kind in enumerate((284, 285, 286, 299), 1)},  # LDST16...
            **dict.fromkeys(  # JUMP26, CALL26
                (282, 283), _Relocation(lambda target, place: (target - place) >> 2, ((0, 26),), "jump")
            ),
            311: _Relocation(_pages_apart, _ADRP, "pointer"),  # ADR_GOT_PAGE
            312: _within_page(3, "pointer"),  # LD64_GOT_LO12_NC
        },
    ),
}


class LinkedCode:
    """Code that is ready to run, for as long as this object lives.

    `functions` has the address and the bytes of each global symbol that it defines.
    """

    def __init__(self, code: bytes) -> None:
        try:
            objects = list(map(ElfObject, split_objects(code)))
            self._architecture = _ARCHITECTURES[architecture_of(code) or "unknown"]
            starts = self._load(objects)
            self.functions = {
                symbol.name: (self._base + placed[symbol.section] + symbol.offset, symbol.size)
                for each, placed in zip(objects, starts, strict=True)
                for symbol in each.symbols
                if symbol.is_global and symbol.section in placed
            }
            self._jumps: dict[int, int] = {}
            for each, placed in zip(objects, starts, strict=True):
                self._relocate(each, placed)
            _native.make_executable(self._image)
        except (LookupError, OSError, OverflowError, ValueError, struct.error) as error:
            raise UnavailableError(f"The model's code cannot be linked on this system: {error}") from error

    def _load(self, objects: list[ElfObject]) -> list[dict[int, int]]:
        """Copy the sections into a new image, and give the offset of each, by its object and its number."""
        starts: list[dict[int, int]] = [{} for _ in objects]
        end = 0
        for each, placed in zip(objects, starts, strict=True):
            for number, section in enumerate(each.sections):
                if _is_loaded(each, section):
                    placed[number] = end + -end % max(section.alignment, 1)
                    end = placed[number] + section.size
        self._end = end + -end % (_JUMP_BYTES + _POINTER_BYTES)
        size = self._end + sum(len(each.symbols) for each in objects) * (_JUMP_BYTES + _POINTER_BYTES)
        self._image = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        self._base: int = np.frombuffer(self._image, np.uint8).__array_interface__["data"][0]
        for each, placed in zip(objects, starts, strict=True):
            for number, start in placed.items():
                section = each.sections[number]
                self._image[start : start + section.size] = each.contents(section)
        return starts

    def _relocate(self, code: ElfObject, starts: Mapping[int, int]) -> None:
        for section, places in code.relocations():
            for offset, kind, number, addend in places if section in starts else ():
                if (relocation := self._architecture.relocations.get(kind)) is None:
                    raise ValueError(f"it has a relocation of type {kind}")
                symbol, place = code.symbols[number], starts[section] + offset
                if symbol.section:
                    target = self._base + starts[symbol.section] + symbol.offset
                elif symbol.name in self.functions:
                    target = self.functions[symbol.name][0]
                elif not (target := _native.find_symbol(symbol.name)):
                    raise ValueError(f"no library has the function {symbol.name!r}")
                elif relocation.through == "jump":
                    target = self._jump_to(target)
                if relocation.through == "pointer":
                    target = self._jump_to(target) + _JUMP_BYTES
                relocation.apply(self._image, place, relocation.value(target + addend, self._base + place))

    def _jump_to(self, target: int) -> int:
        if target not in self._jumps:
            entry = self._architecture.jump + target.to_bytes(_POINTER_BYTES, "little")
            self._image[self._end : self._end + len(entry)] = entry
            self._jumps[target] = self._base + self._end
            self._end += len(entry)
        return self._jumps[target]


def _is_loaded(code: ElfObject, section: Section) -> bool:
    """Nothing unwinds through generated code. A table of addresses is writable only for the linker's sake."""
    if not (section.flags & _ALLOCATED and section.size) or (name := code.name(section)) == b".eh_frame":
        return False
    if section.flags & _WRITABLE and not name.startswith(b".data.rel.ro"):
        raise ValueError("it has writable data")
    return True
