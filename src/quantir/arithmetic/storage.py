"""The types in which quantized values are stored.

In IR every code fills at least a byte and integers have no sign, so a storage type has two NumPy dtypes: its
own (`uint4`), which callers see, and its container (`uint8`), which holds the code's value or bit pattern.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from quantir.errors import UnsupportedError

Array = NDArray[Any]


@dataclass(frozen=True)
class FloatFormat:
    """The bit layout of a small float, with the codes of its positive NaN and infinity."""

    mantissa_bits: int
    bias: int
    largest: float
    nan: int | None
    infinity: int | None = None

    @property
    def has_negative_zero(self) -> bool:
        """The "fnuz" formats spend that code on their one NaN."""
        return self.nan != 0x80


@dataclass(frozen=True, repr=False)
class Storage:
    """An integer or small float type. `name` is its spelling in IR, `dtype` its NumPy or ml_dtypes name."""

    name: str
    dtype: str
    bits: int
    signed: bool
    format: FloatFormat | None = None

    def __repr__(self) -> str:
        return self.name

    @property
    def is_float(self) -> bool:
        return self.format is not None

    @cached_property
    def container(self) -> np.dtype[Any]:
        """The integer dtype that carries one code. Float codes are unsigned bit patterns."""
        kind = "int" if self.signed and not self.is_float else "uint"
        return np.dtype(f"{kind}{max(self.bits, 8)}")

    @property
    def max(self) -> int:
        return int(self.format.largest) if self.format else (1 << (self.bits - self.signed)) - 1

    @property
    def min(self) -> int:
        if self.format:
            return -self.max
        return -self.max - 1 if self.signed else 0


STORAGES = (
    Storage("u2", "uint2", 2, False),
    Storage("i2", "int2", 2, True),
    Storage("u4", "uint4", 4, False),
    Storage("i4", "int4", 4, True),
    Storage("u8", "uint8", 8, False),
    Storage("i8", "int8", 8, True),
    Storage("u16", "uint16", 16, False),
    Storage("i16", "int16", 16, True),
    Storage("i32", "int32", 32, True),
    Storage("e4m3fn", "float8_e4m3fn", 8, True, FloatFormat(3, 7, 448.0, nan=0x7F)),
    Storage("e4m3fnuz", "float8_e4m3fnuz", 8, True, FloatFormat(3, 8, 240.0, nan=0x80)),
    Storage("e5m2", "float8_e5m2", 8, True, FloatFormat(2, 15, 57344.0, nan=0x7F, infinity=0x7C)),
    Storage("e5m2fnuz", "float8_e5m2fnuz", 8, True, FloatFormat(2, 16, 57344.0, nan=0x80)),
    Storage("e2m1", "float4_e2m1fn", 4, True, FloatFormat(1, 1, 6.0, nan=None)),
)
"""The integer types come in order of width."""

_BY_NAME = {name: storage for storage in STORAGES for name in (storage.name, storage.dtype)}


def numpy_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """`np.dtype`, which also knows the names of ml_dtypes."""
    return np.dtype(getattr(ml_dtypes, dtype, dtype) if isinstance(dtype, str) else dtype)


@cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    """`dtype.name`, which NumPy works out in Python on every access."""
    return dtype.name


def storage_of(dtype: DTypeLike) -> Storage:
    """The storage type with this IR spelling ("u8"), dtype name ("uint8") or dtype."""
    name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    if name not in _BY_NAME:
        known = ", ".join(storage.dtype for storage in STORAGES)
        raise UnsupportedError(f"quantized values cannot be stored as {name}; the storage types are {known}")
    return _BY_NAME[name]


def storage_for_range(low: int, high: int) -> Storage:
    """The narrowest integer storage type that holds every code in [low, high]."""
    for storage in STORAGES:
        if not storage.is_float and storage.min <= low and high <= storage.max:
            return storage
    raise UnsupportedError(f"the quantized range [{low}, {high}] does not fit in 32 bits")


def to_container(array: Array) -> Array:
    """Codes of a sub-byte or small float dtype as bytes. Arrays of any other dtype pass through."""
    if array.dtype == ml_dtypes.float8_e8m0fnu:  # Only scales have this type, so it is no storage.
        return array.view(np.uint8)
    storage = _BY_NAME.get(dtype_name(array.dtype))
    if storage is None or array.dtype == storage.container:
        return array
    return array.view(np.uint8) if storage.is_float else array.astype(storage.container)


def from_container(codes: Array, storage: Storage) -> Array:
    """The inverse of `to_container`. The sign of `codes`' own dtype is ignored."""
    dtype = numpy_dtype(storage.dtype)
    return codes.view(dtype) if storage.is_float else codes.view(storage.container).astype(dtype, copy=False)


def unpack_bits(data: Array, bits: int, count: int) -> Array:
    """The first `count` unsigned codes in each row of bytes, a byte each.

    Codes follow each other from the lowest bit of the first byte, and one may straddle two bytes.
    """
    period = math.lcm(bits, 8)  # After so many bits, a code starts a byte again.
    runs = -(-data.shape[-1] // (period // 8))
    if missing := runs * period // 8 - data.shape[-1]:
        data = np.pad(data, [*[(0, 0)] * (data.ndim - 1), (0, missing)])
    data = data.reshape(*data.shape[:-1], runs, period // 8)
    codes = []
    for byte, shift in (divmod(start, 8) for start in range(0, period, bits)):
        code = data[..., byte] >> shift
        if shift + bits > 8:
            code |= data[..., byte + 1] << (8 - shift)
        codes.append(code & (2**bits - 1))
    return np.stack(codes, -1).reshape(*data.shape[:-2], runs * len(codes))[..., :count]
