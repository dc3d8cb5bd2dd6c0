"""PyTorch's dtypes, NumPy's for them, and the promotions that rules make so that an op sees one dtype."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from quantir.arithmetic import Array, numpy_dtype
from quantir.errors import UnsupportedError
from quantir.graph import DType

HALF = (torch.float16, torch.bfloat16)
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
"""The signed integer of each size in bytes."""


_SUPPORTED = (
    torch.bool,
    torch.uint8,
    torch.uint16,
    torch.uint32,
    *SIGNED.values(),
    *FLOAT8,
    *HALF,
    torch.float32,
    torch.float64,
)


def name_of(dtype: torch.dtype) -> str:
    """The name that NumPy or ml_dtypes has for `dtype`."""
    return str(dtype).removeprefix("torch.")


@functools.cache
def to_numpy(dtype: torch.dtype) -> DType:
    if dtype not in _SUPPORTED:
        raise UnsupportedError(f"{name_of(dtype)} tensors are not supported")
    return numpy_dtype(name_of(dtype))


@functools.cache
def to_torch(dtype: DType) -> torch.dtype:
    return next(each for each in _SUPPORTED if to_numpy(each) == dtype)


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which eager mode does arithmetic on `dtype`, before it rounds the result once."""
    return torch.float32 if dtype in HALF or dtype in FLOAT8 else dtype


def as_dtype(operand: Any, dtype: torch.dtype) -> Tensor:
    """A tensor or number as a tensor of `dtype`, or for a float8 as float32."""
    if not isinstance(operand, Tensor):
        operand = torch.scalar_tensor(operand, dtype=dtype)
    elif operand.dtype != dtype:
        operand = operand.to(dtype)
    return operand.float() if dtype in FLOAT8 else operand


def as_real(x: Tensor) -> Tensor:
    """The operand of a function such as `exp`, whose result is a float whatever it is given."""
    return x if x.is_floating_point() else x.to(torch.get_default_dtype())


def to_array(tensor: Tensor) -> Array:
    """The tensor's memory as an array."""
    dtype = to_numpy(tensor.dtype)
    return tensor.view(SIGNED[dtype.itemsize]).numpy().view(dtype)
