"""What `Program.code` holds for a GPU: an IREE module, after a header that says how to call it.

The module's `main` takes the model's inputs, then each weight, then the device's `i64` loop limit if the
header says so, then the `i32` 0 that fences float arithmetic. It returns the model's outputs and then, for
each of `Program.faults`, a flag that is nonzero if it happened.
"""

from __future__ import annotations

import json
import struct
from dataclasses import astuple, dataclass

_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Weight:
    """An array that starts at `offset` in `Program.weights`."""

    offset: int
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class GpuCode:
    """`iree` is the version of the compiler that made `module`."""

    module: bytes
    weights: tuple[Weight, ...]
    iree: str
    takes_loop_limit: bool = False

    def to_bytes(self) -> bytes:
        weights = [astuple(weight) for weight in self.weights]
        fields = {"iree": self.iree, "weights": weights, "takes_loop_limit": self.takes_loop_limit}
        header = json.dumps(fields).encode()
        return _LENGTH.pack(len(header)) + header + self.module

    @staticmethod
    def from_bytes(code: bytes) -> GpuCode:
        end = _LENGTH.size + _LENGTH.unpack_from(code)[0]
        header = json.loads(code[_LENGTH.size : end])
        weights = tuple(Weight(offset, dtype, tuple(shape)) for offset, dtype, shape in header["weights"])
        return GpuCode(code[end:], weights, header["iree"], header.get("takes_loop_limit", False))
