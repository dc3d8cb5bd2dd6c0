"""PyTorch's dtypes, and the ones that stand for them in the torch dialect."""

from __future__ import annotations

import torch

from quantir.arithmetic import Array, numpy_dtype
from quantir.errors import UnsupportedError

HALF = (torch.float16, torch.bfloat16)
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
"""The signed integer of each size in bytes."""

CARRIERS = {dtype: SIGNED[dtype.itemsize] for dtype in (*FLOAT8, torch.uint16, torch.uint32)}
"""Dtypes that torch-mlir cannot compute with. Their bits travel as signed integers, and casts decode them."""

_NATIVE = (torch.bool, torch.uint8, *SIGNED.values(), *HALF, torch.float32, torch.float64)


def name_of(dtype: torch.dtype) -> str:
    """The name that NumPy or ml_dtypes has for `dtype`."""
    return str(dtype).removeprefix("torch.")


def carrier(dtype: torch.dtype) -> torch.dtype:
    """The dtype that a tensor of `dtype` has in IR."""
    if dtype not in _NATIVE and dtype not in CARRIERS:
        raise UnsupportedError(f"{name_of(dtype)} tensors are not supported")
    return CARRIERS.get(dtype, dtype)


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which eager mode does arithmetic on `dtype`, before it rounds the result once."""
    return torch.float32 if dtype in HALF or dtype in FLOAT8 else dtype


def to_array(tensor: torch.Tensor) -> Array:
    """The tensor's memory as an array of its carrier dtype."""
    dtype = carrier(tensor.dtype)
    return tensor.view(SIGNED[dtype.itemsize]).numpy().view(numpy_dtype(name_of(dtype)))
