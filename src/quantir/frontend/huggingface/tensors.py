"""Tensors that stay in their file until some of their rows are asked for, and the safetensors format.

Files are read and not mapped: mapped pages count as resident memory for as long as the mapping lives.
"""

import json
import math
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Protocol

import safetensors
import torch

from quantir.errors import InvalidModelError, UnsupportedError

CHUNK_ELEMENTS = 1 << 20

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class LazyTensor(Protocol):
    """What can be sliced along its first axis into a tensor. A `torch.Tensor` is one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def __getitem__(self, rows: slice, /) -> torch.Tensor: ...


@dataclass(frozen=True)
class FileTensor:
    """A row-major tensor at `offset` bytes into a file."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    def __getitem__(self, rows: slice, /) -> torch.Tensor:
        start, stop, _ = rows.indices(self.shape[0] if self.shape else 1)
        tensor = torch.empty((stop - start, *self.shape[1:]) if self.shape else (), dtype=self.dtype)
        with self.path.open("rb") as file:
            file.seek(self.offset + start * math.prod(self.shape[1:]) * self.dtype.itemsize)
            if file.readinto(as_bytes(tensor)) != tensor.nbytes:
                raise InvalidModelError(f"{self.path} is cut short. Download or copy it again.")
        return tensor


def as_bytes(tensor: torch.Tensor) -> memoryview:
    """The tensor's elements in row-major order; a view of them if the tensor is contiguous."""
    if tensor.numel() == 0:
        return memoryview(bytearray())
    return tensor.detach().reshape(-1).contiguous().view(torch.uint8).numpy().data


def byte_count(tensor: LazyTensor) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize


def read(tensor: LazyTensor) -> torch.Tensor:
    return tensor if isinstance(tensor, torch.Tensor) else tensor[:]


def row_chunks(tensor: LazyTensor, elements: int = CHUNK_ELEMENTS) -> Iterator[torch.Tensor]:
    """The tensor in pieces of whole rows, each of about `elements` elements."""
    if math.prod(tensor.shape) <= elements:
        yield read(tensor)
        return
    step = max(1, elements // math.prod(tensor.shape[1:]))
    for start in range(0, tensor.shape[0], step):
        yield tensor[start : start + step]


def are_equal(first: LazyTensor, second: LazyTensor) -> bool:
    """Whether they have the same type and bits. Neither is read whole."""
    if (first.dtype, tuple(first.shape)) != (second.dtype, tuple(second.shape)):
        return False
    pairs = zip(row_chunks(first), row_chunks(second), strict=True)
    return all(bytes(as_bytes(a)) == bytes(as_bytes(b)) for a, b in pairs)


def open_safetensors(path: Path) -> dict[str, FileTensor]:
    """List a file's tensors, reading none."""
    try:
        with safetensors.safe_open(path, framework="numpy"):  # Checks every offset against the file's size.
            pass
    except (OSError, safetensors.SafetensorError) as error:
        raise InvalidModelError(f"{path} is not a readable safetensors file: {error}") from error
    with path.open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)

    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise UnsupportedError(
                f"{path}: `{name}` has the dtype {entry['dtype']}, which is not supported."
            )
        offset = 8 + length + entry["data_offsets"][0]
        tensors[name] = FileTensor(path, offset, tuple(entry["shape"]), _DTYPES[entry["dtype"]])
    return tensors


def read_metadata(path: Path) -> dict[str, str]:
    """Of a file that `open_safetensors` has accepted."""
    with safetensors.safe_open(path, framework="numpy") as file:
        return file.metadata() or {}


def write_safetensors(file: BinaryIO, tensors: Mapping[str, LazyTensor], **metadata: str) -> None:
    """Write the tensors, holding one chunk of one at a time; the library's own writer needs them all."""
    names = sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name))  # Keeps each aligned.
    header: dict[str, object] = {"__metadata__": {"format": "pt"} | metadata}
    offset = 0
    for name in names:
        tensor = tensors[name]
        if tensor.dtype not in _DTYPE_NAMES:
            raise UnsupportedError(f"`{name}` has the dtype {tensor.dtype}, which cannot be saved.")
        end = offset + byte_count(tensor)
        header[name] = {
            "dtype": _DTYPE_NAMES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [offset, end],
        }
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(struct.pack("<Q", len(text)) + text)
    for name in names:
        for chunk in row_chunks(tensors[name]):
            file.write(as_bytes(chunk))
