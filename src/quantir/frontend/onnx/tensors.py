"""Check a TensorProto's declared size and location, and read its data only when asked."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from quantir.arithmetic import Array, numpy_dtype
from quantir.errors import InvalidModelError, naming
from quantir.graph import DType
from quantir.graph.builder import check_size

OWN_FILE = "<the model's own file>"
"""The location of an initializer that was left in the file when its model was read."""

_PACKED = {2: "int2 uint2", 4: "int4 uint4 float4_e2m1fn", 6: "float6_e2m3fn float6_e3m2fn"}
_PACKED_BITS = {numpy_dtype(name): bits for bits, names in _PACKED.items() for name in names.split()}


@dataclass(frozen=True)
class DataFolder:
    """Where a model's external data may be.

    `real` is the folder of the model file once links are followed. It differs from `path` in a model hub's
    cache, where the model and its data are both links into one store. `model` is its file, with the
    version that was parsed.
    """

    path: Path
    real: Path
    model: tuple[Path, object] | None

    def find(self, location: str, tensor: str) -> Path:
        if location == OWN_FILE and self.model:
            file, version = self.model
            if not file.exists() or version_of(file.stat()) != version:
                raise InvalidModelError(f"{file} changed while it was being read. Try again.")
            return file
        try:
            file = (self.path / location).resolve()
            inside = file.is_relative_to(self.path.resolve()) or file.is_relative_to(self.real)
            found = inside and file.is_file()
        except (OSError, RuntimeError) as error:
            raise InvalidModelError(f"tensor {tensor!r}: cannot open {location!r}: {error}") from error
        if not inside:
            raise _leaves_folder(tensor, location)
        if not found:
            raise InvalidModelError(
                f"tensor {tensor!r}: its data file {location!r} is missing from {self.path}. "
                "Keep a model's external data next to it."
            )
        return file


def version_of(status: os.stat_result) -> object:
    return status.st_ino, status.st_size, status.st_mtime_ns


def dtype_of(code: int) -> DType:
    """The NumPy or ml_dtypes type for a `TensorProto.DataType`."""
    try:
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise InvalidModelError(f"{code} is not an ONNX element type") from None


def stored_bytes(tensor: TensorProto) -> int:
    check_size(tuple(tensor.dims), f"tensor {tensor.name!r}")
    with naming(f"tensor {tensor.name!r}"):
        dtype = dtype_of(tensor.data_type)
    return -(-math.prod(tensor.dims) * _PACKED_BITS.get(dtype, 8 * dtype.itemsize) // 8)


def open_tensor(tensor: TensorProto, folder: DataFolder | None) -> Callable[[], Array]:
    """Check what the tensor declares, and return the function that reads it."""
    size = stored_bytes(tensor)
    if tensor.data_location == TensorProto.EXTERNAL:
        _external_place(tensor)
        return lambda: _read_external(tensor, folder)
    # No encoding takes under a byte for 8 of data. `ByteSize` encodes the tensor, which is slow.
    if tensor.data_type != tensor.STRING and size > 16 * (len(tensor.raw_data) or tensor.ByteSize()):
        raise InvalidModelError(
            f"tensor {tensor.name!r} declares the size {list(tensor.dims)}, but holds far less data"
        )
    return lambda: _decode(tensor)


def point_to(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    tensor.data_location = TensorProto.EXTERNAL
    tensor.ClearField("external_data")
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def external_location(tensor: TensorProto) -> str:
    """The file that holds the tensor, as a relative path that stays within the model's folder."""
    location = next((entry.value for entry in tensor.external_data if entry.key == "location"), "")
    if not isinstance(location, str) or not location or "\0" in location:
        raise InvalidModelError(f"tensor {tensor.name!r} is external, but names no data file")
    for path in (PurePosixPath(location), PureWindowsPath(location)):
        if path.anchor or ".." in path.parts:
            raise _leaves_folder(tensor.name, location)
    return location


def _leaves_folder(tensor: str, location: str) -> InvalidModelError:
    return InvalidModelError(
        f"tensor {tensor!r}: the external data path {location!r} leaves the model's folder"
    )


def _external_place(tensor: TensorProto) -> tuple[str, int, int]:
    entries, size = {entry.key: entry.value for entry in tensor.external_data}, stored_bytes(tensor)
    try:
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", 0)) or size
    except ValueError:
        offset = length = -1
    if offset < 0 or length != size:
        raise InvalidModelError(
            f"tensor {tensor.name!r} of size {list(tensor.dims)} takes {size} bytes, but its external "
            f"data has offset {entries.get('offset')!r} and length {entries.get('length')!r}"
        )
    return external_location(tensor), offset, size


def locate(tensor: TensorProto, folder: DataFolder | None) -> tuple[Path, int, int]:
    """The file that holds an external tensor, and the offset and the number of its bytes there."""
    location, offset, size = _external_place(tensor)
    if folder is None:
        raise InvalidModelError(
            f"tensor {tensor.name!r} is in the data file {location!r}, and a model in memory does not say "
            "where that is. Pass the model's path instead, or load it with its external data."
        )
    file = folder.find(location, tensor.name)
    if offset + size > (available := file.stat().st_size):
        raise InvalidModelError(
            f"tensor {tensor.name!r}: the data file {location!r} is cut off. "
            f"It has {available} bytes, and the tensor ends at byte {offset + size}."
        )
    return file, offset, size


def _read_external(tensor: TensorProto, folder: DataFolder | None) -> Array:
    try:
        file, offset, size = locate(tensor, folder)
        data = np.fromfile(file, np.uint8, count=size, offset=offset)
        locate(tensor, folder)  # The file may have changed meanwhile.
    except OSError as error:
        raise InvalidModelError(f"tensor {tensor.name!r}: cannot read its data file: {error}") from error
    dtype = dtype_of(tensor.data_type)
    if dtype in _PACKED_BITS or dtype.kind == "O":
        inline = TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
        inline.raw_data = data.tobytes()
        return _decode(inline)
    return data.view(dtype).reshape(tuple(tensor.dims))


def _decode(tensor: TensorProto) -> Array:
    try:
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError) as error:
        raise InvalidModelError(
            f"tensor {tensor.name!r}: its data does not match its size {list(tensor.dims)}: {error}"
        ) from error
