"""The GGUF container: a header of metadata and of the places of tensors, in one file or in several shards.

The `gguf` package's reader trusts the counts in a header, and makes an array for each token of a vocabulary.
This one checks each count against the bytes that are left, and against a limit, before it reads on.
"""

import itertools
import math
import mmap
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, GGUFValueType

from quantir.errors import InvalidModelError, UnsupportedError, naming
from quantir.files import gguf_shards
from quantir.frontend.huggingface.tensors import FileTensor
from quantir.tables import printable

# The largest models have 262,144 tokens, half a million merges and a few thousand tensors, in 16 MB.
MOST_ENTRIES = 1 << 16
MOST_ELEMENTS = 1 << 22
MOST_HEADER_BYTES = 1 << 28
_MOST_NAME_BYTES = 1 << 10
_MOST_AXES = 4

_SCALARS = {GGUFValueType(code): f"<{letter}" for code, letter in enumerate("BbHhIif?--Qqd") if letter != "-"}
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class StoredTensor:
    """`data` has the bytes of each row. `shape` is in PyTorch's order, which is the reverse of the file's."""

    name: str
    type: str
    shape: tuple[int, ...]
    data: FileTensor


@dataclass(frozen=True)
class Contents:
    """A metadata value is a Python scalar, a list of strings, or a NumPy array."""

    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


def read_contents(path: Path) -> Contents:
    """The header of the model that `path` is a shard of, or the whole of. No tensor is read."""
    shards, headers = gguf_shards(path), []
    for number, shard in enumerate(shards):
        with naming(str(shard)):
            headers.append(header := _read_header(shard))
            place, count = header.metadata.get("split.no", 0), header.metadata.get("split.count", 1)
            if not isinstance(place, int) or not isinstance(count, int):
                raise InvalidModelError("`split.no` and `split.count` should be integers.")
            if (place, count or 1) != (number, len(shards)):  # Merging shards leaves a count of 0.
                raise InvalidModelError(
                    f"It is shard {place + 1} of {count}, but is named as {number + 1} of {len(shards)}. "
                    "Keep the shards in one folder, under names such as model-00001-of-00003.gguf."
                )
    metadata = headers[0].metadata
    tensors: dict[str, StoredTensor] = {}
    for shard, header in zip(shards, headers, strict=True):
        if twice := sorted(header.tensors.keys() & tensors.keys()):
            raise InvalidModelError(f"{shard}: `{printable(twice[0])}` is in an earlier shard too.")
        tensors |= header.tensors
    if not np.array_equal(metadata.get("split.tensors.count", len(tensors)), len(tensors)):
        raise InvalidModelError(
            f"{path}: `split.tensors.count` is not {len(tensors)}, which the shards hold."
        )
    return Contents(metadata, tensors)


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self.data, self.at = data, 0
        self._end, self._elements = min(len(data), MOST_HEADER_BYTES), 0

    @contextmanager
    def within(self, subject: str) -> Iterator[None]:
        with naming(f"{printable(subject)}, at byte {self.at}"):
            yield

    def expect(self, size: int) -> None:
        if self.at + size > len(self.data):
            raise InvalidModelError(
                f"It needs {size} bytes at byte {self.at}, and the file ends at {len(self.data)}. "
                "The file is damaged or cut short: download or copy it again."
            )
        if self.at + size > self._end:
            raise InvalidModelError(f"The header is over the limit of {MOST_HEADER_BYTES} bytes.")

    def take(self, size: int) -> bytes:
        if self.at + size > self._end:
            self.expect(size)
        self.at += size
        return self.data[self.at - size : self.at]

    def number(self, code: str) -> Any:
        return struct.unpack(code, self.take(struct.calcsize(code)))[0]

    def count(self, code: str, what: str, most: int) -> int:
        count: int = self.number(code)
        if count > most:
            raise InvalidModelError(f"It claims {count} {what}, and the limit is {most}.")
        return count

    def texts(self, count: int) -> list[str]:
        """A token may be part of a character. There may be a million, so the loop calls no method."""
        self.expect(count * _LENGTH.size)
        texts, data, at, end, unpack = [], self.data, self.at, self._end, _LENGTH.unpack_from
        for _ in range(count):
            start = at + 8
            if start > end or (stop := start + unpack(data, at)[0]) > end:
                self.at = at
                self.expect(self.number("<Q"))
            texts.append(data[start:stop].decode("utf-8", "surrogateescape"))
            at = stop
        self.at = at
        return texts

    def name(self) -> str:
        return self.take(self.count("<Q", "bytes of name", _MOST_NAME_BYTES)).decode(errors="replace")

    def value(self) -> Any:
        kind = self.number("<I")
        if kind != GGUFValueType.ARRAY:
            return self.texts(1)[0] if kind == GGUFValueType.STRING else self.number(_scalar_code(kind))
        kind, count = self.number("<I"), self.count("<Q", "elements", MOST_ELEMENTS - self._elements)
        self._elements += count
        if kind == GGUFValueType.STRING:
            return self.texts(count)
        dtype = np.dtype(_scalar_code(kind))
        return np.frombuffer(self.take(count * dtype.itemsize), dtype)


def _scalar_code(kind: int) -> str:
    if kind == GGUFValueType.ARRAY:
        raise InvalidModelError("It is an array of arrays, and the limit of nesting is one level.")
    if kind not in _SCALARS:
        raise InvalidModelError(f"Its type is {kind}, which GGUF does not define.")
    return _SCALARS[GGUFValueType(kind)]


def _read_header(path: Path) -> Contents:
    try:
        if not path.is_file():
            raise InvalidModelError("This file of the model is missing.")
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise InvalidModelError("It does not begin with `GGUF` at byte 0, so it is not a GGUF file.")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _parse(path, _Cursor(data))
    except OSError as error:
        raise InvalidModelError(f"It cannot be read: {error}") from error


def _parse(path: Path, cursor: _Cursor) -> Contents:
    with cursor.within("the header"):
        cursor.take(4)
        if (version := cursor.number("<I")) in (1, 2 << 24, 3 << 24):
            found = "of version 1" if version == 1 else "big-endian"
            raise UnsupportedError(f"It is {found}. Quantir reads little-endian files of versions 2 and 3.")
        if version not in (2, 3):
            raise InvalidModelError(f"It claims version {version}, and the last one is 3.")
        tensor_count, key_count = (cursor.count("<Q", what, MOST_ENTRIES) for what in ("tensors", "keys"))

    metadata: dict[str, Any] = {}
    for key in _names(cursor, "key", key_count):
        with cursor.within(f"`{key}`"):
            metadata[key] = cursor.value()
    places = {}
    for name in _names(cursor, "tensor", tensor_count):
        with cursor.within(f"`{name}`"):
            sizes = [cursor.number("<Q") for _ in range(cursor.count("<I", "axes", _MOST_AXES))]
            places[name] = (tuple(reversed(sizes)), cursor.number("<I"), cursor.number("<Q"))

    alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
        raise InvalidModelError("`general.alignment` should be a power of two.")
    start, tensors = cursor.at + -cursor.at % alignment, {}
    for name, (shape, kind, offset) in places.items():
        with naming(f"`{printable(name)}`"):
            if offset % alignment:
                raise InvalidModelError(f"Its offset {offset} is not a multiple of {alignment}.")
            tensors[name] = _place(name, shape, kind, path, start + offset)
    _check_extents(list(tensors.values()), len(cursor.data))
    return Contents(metadata, tensors)


def _names(cursor: _Cursor, what: str, count: int) -> Iterator[str]:
    """The name that begins each entry. The caller reads the rest."""
    seen = set()
    for number in range(count):
        with cursor.within(f"{what} {number + 1} of {count}"):
            if (name := cursor.name()) in seen:
                raise InvalidModelError(f"`{printable(name)}` comes twice.")
        seen.add(name)
        yield name


def _place(name: str, shape: tuple[int, ...], kind: int, path: Path, offset: int) -> StoredTensor:
    if kind not in gguf.GGML_QUANT_SIZES:
        error = UnsupportedError if kind < 256 else InvalidModelError  # Types come and go.
        raise error(f"Its type is number {kind}, which the `gguf` package does not know.")
    type_name, (weights, size) = GGMLQuantizationType(kind).name, gguf.GGML_QUANT_SIZES[kind]
    if not shape or 0 in shape or shape[-1] % weights:
        raise InvalidModelError(f"Its shape {list(shape)} is not made of {type_name} blocks of {weights}.")
    rows = (math.prod(shape[:-1]), shape[-1] // weights * size)
    return StoredTensor(name, type_name, shape, FileTensor(path, offset, rows, torch.uint8))


def _check_extents(tensors: list[StoredTensor], size: int) -> None:
    """Tensors that shared bytes could make a small file claim any amount of memory."""
    ordered = sorted(tensors, key=lambda each: each.data.offset)
    for tensor, following in itertools.zip_longest(ordered, ordered[1:]):
        start, name = tensor.data.offset, printable(tensor.name)
        end = start + math.prod(tensor.data.shape)
        if end > size:
            raise InvalidModelError(
                f"`{name}` takes bytes {start} to {end}, and the file ends at {size}. "
                "The file is damaged or cut short: download or copy it again."
            )
        if following and end > following.data.offset:
            raise InvalidModelError(
                f"`{name}` takes bytes {start} to {end}, which overlap `{printable(following.name)}`."
            )
