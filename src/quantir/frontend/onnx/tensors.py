"""Check a TensorProto's declared size and location, and read its data only when asked."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from quantir.arithmetic import Array
from quantir.errors import InvalidModelError
from quantir.graph import DType
from quantir.graph.builder import check_size

_PACKED_BITS = {
    "int2": 2,
    "uint2": 2,
    "int4": 4,
    "uint4": 4,
    "float4_e2m1fn": 4,
    "float6_e2m3fn": 6,
    "float6_e3m2fn": 6,
}


@dataclass(frozen=True)
class StoredTensor:
    dtype: DType
    shape: tuple[int, ...]
    read: Callable[[], Array]


@dataclass(frozen=True)
class DataFolder:
    """Where a model's external data may be.

    `real` is the folder of the model file once links are followed. It differs from `path` in a model hub's
    cache, where the model and its data are both links into one store.
    """

    path: Path
    real: Path

    def find(self, location: str, tensor: str) -> Path:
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


def dtype_of(code: int) -> DType:
    """The NumPy or ml_dtypes type for a `TensorProto.DataType`."""
    try:
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise InvalidModelError(f"{code} is not an ONNX element type") from None


def open_tensor(tensor: TensorProto, folder: DataFolder | None) -> StoredTensor:
    name, shape = tensor.name, tuple(tensor.dims)
    check_size(shape, f"tensor {name!r}")
    try:
        dtype = dtype_of(tensor.data_type)
    except InvalidModelError as error:
        raise InvalidModelError(f"tensor {name!r}: {error}") from None
    size = -(-math.prod(shape) * _PACKED_BITS.get(dtype.name, 8 * dtype.itemsize) // 8)

    if tensor.data_location == TensorProto.EXTERNAL:
        location, offset = _external_place(tensor, size)
        return StoredTensor(dtype, shape, lambda: _read_external(tensor, folder, location, offset, size))
    # No encoding takes under a byte for 8 of data. `ByteSize` encodes the tensor, which is slow.
    if dtype.kind != "O" and size > 16 * (len(tensor.raw_data) or tensor.ByteSize()):
        raise InvalidModelError(f"tensor {name!r} declares the size {list(shape)}, but holds far less data")
    return StoredTensor(dtype, shape, lambda: _decode(tensor))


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


def _external_place(tensor: TensorProto, size: int) -> tuple[str, int]:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    try:
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", 0)) or size
    except ValueError:
        offset = length = -1
    if offset < 0 or length != size:
        raise InvalidModelError(
            f"tensor {tensor.name!r} of size {list(tensor.dims)} takes {size} bytes, but its external "
            f"data has offset {entries.get('offset')!r} and length {entries.get('length')!r}"
        )
    return external_location(tensor), offset


def _read_external(
    tensor: TensorProto, folder: DataFolder | None, location: str, offset: int, size: int
) -> Array:
    if folder is None:
        raise InvalidModelError(
            f"tensor {tensor.name!r} is in the data file {location!r}, and a ModelProto does not say "
            "where that is. Pass the model's path instead, or load it with its external data."
        )
    file = folder.find(location, tensor.name)
    try:
        if offset + size > (available := file.stat().st_size):
            raise InvalidModelError(
                f"tensor {tensor.name!r}: the data file {location!r} is cut off. "
                f"It has {available} bytes, and the tensor ends at byte {offset + size}."
            )
        data = np.fromfile(file, np.uint8, count=size, offset=offset)
    except OSError as error:
        raise InvalidModelError(f"tensor {tensor.name!r}: cannot read {file}: {error.strerror}") from error
    dtype = dtype_of(tensor.data_type)
    if dtype.name in _PACKED_BITS or dtype.kind == "O":
        return _decode(
            TensorProto(
                name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=data.tobytes()
            )
        )
    return data.view(dtype).reshape(tuple(tensor.dims))


def _decode(tensor: TensorProto) -> Array:
    try:
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError) as error:
        raise InvalidModelError(
            f"tensor {tensor.name!r}: its data does not match its size {list(tensor.dims)}: {error}"
        ) from error
