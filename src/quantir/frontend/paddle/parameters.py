"""Read a `.pdiparams`: one nameless record for each parameter, in the order of their sorted names.

A record is, little-endian: u32 version, u64 count of LoD levels (each a u64 length and its bytes), u32
version, i32 length, a message with the dtype and the shape, and the data.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
from google.protobuf.message import DecodeError

from quantir.arithmetic import Array
from quantir.errors import InvalidModelError, naming
from quantir.frontend.paddle.messages import TensorMessage
from quantir.frontend.paddle.program import Parameter, dtype_of
from quantir.graph.builder import check_size

_MOST_LEVELS = 32


def read_parameters(path: Path, parameters: Sequence[Parameter]) -> dict[str, Array]:
    """Each parameter's array, by name. The graph may be wrong about dtypes and about scales' shapes."""
    declared = {parameter.name: parameter.shape for parameter in parameters}
    if not declared:
        return {}
    if not path.is_file():
        raise InvalidModelError(f"the parameter file {path} is missing. Keep it next to the model.")
    arrays = {}
    try:
        with path.open("rb") as file:
            records = _Records(file, path.stat().st_size)
            for name in sorted(declared):
                with naming(f"{path}: the parameter {name!r}"):
                    arrays[name] = records.read(declared[name])
    except OSError as error:
        raise InvalidModelError(f"cannot read {path}: {error.strerror}") from error
    if records.left:
        raise InvalidModelError(
            f"{path} has {records.left} bytes after the model's {len(declared)} parameters. "
            "It is corrupt, or belongs to another model."
        )
    return arrays


class _Records:
    def __init__(self, file: BinaryIO, size: int) -> None:
        self.file, self.left = file, size

    def read(self, declared: tuple[int, ...]) -> Array:
        if not self.left:
            raise InvalidModelError("it is missing. The file is cut off, or belongs to another model.")
        version, levels = self._integer(4), self._integer(8)
        if version != 0 or levels > _MOST_LEVELS:
            raise InvalidModelError("its header is corrupt, or this is not a Paddle parameter file")
        for _ in range(levels):
            self._take(self._integer(8))
        self._integer(4)
        try:
            tensor = TensorMessage.FromString(self._take(self._integer(4)))
        except DecodeError as error:
            raise InvalidModelError("its description is corrupt") from error
        dtype, shape = dtype_of(tensor.dtype), tuple(tensor.dims)
        check_size(shape, "it")
        is_comparable = min(len(declared), len(shape)) > 1 and min(declared) >= 0
        if is_comparable and math.prod(declared) != math.prod(shape):
            raise InvalidModelError(
                f"it has shape {list(shape)}, but the model declares {list(declared)}. "
                "The file is corrupt, or belongs to another model."
            )
        return np.frombuffer(self._take(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)

    def _take(self, count: int) -> bytes:
        if count > self.left:
            raise InvalidModelError(
                f"the file is cut off or corrupt: it needs {count} bytes, and {self.left} are left"
            )
        self.left -= count
        return self.file.read(count)

    def _integer(self, size: int) -> int:
        return int.from_bytes(self._take(size), "little")
