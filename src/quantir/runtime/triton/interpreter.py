"""Launching a kernel in Triton's interpreter, which runs it on the CPU with NumPy.

The source is the same as for a GPU. Where the interpreter lacks an op, or gives another result than a GPU
would, this module stands in for that op while a kernel runs.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime import interpreter

from quantir.runtime.triton.code import KernelCode
from quantir.runtime.triton.kernels import Extents, define, grid

Array = NDArray[Any]

LOCK = threading.RLock()
"""While it runs a kernel, the interpreter replaces the functions of `triton.language` for every thread."""

_BUILDER = interpreter.interpreter_builder


def _tensor(data: Array, dtype: Any) -> Any:
    """The interpreter keeps a scalar as an array of one element."""
    type_ = tl.block_type(dtype, list(data.shape)) if data.ndim else dtype
    return tl.tensor(interpreter.TensorHandle(np.atleast_1d(data), dtype), type_)


# libdevice, which it lacks.


def _elementwise(function: Callable[..., Any], *operands: Any) -> Any:
    arrays = [each.handle.data for each in operands]
    wide = [x.astype(np.float64) if x.dtype.kind == "f" else x for x in arrays]
    result = np.asarray(function(*wide)).astype(arrays[0].dtype)
    return _tensor(result if any(each.shape for each in operands) else result[0], operands[0].dtype)


def _leading_zeros(x: Array) -> Any:
    return 8 * x.itemsize - np.vectorize(int.bit_length)(x.view(f"u{x.itemsize}").astype(object))


_AS_IN_NUMPY = (
    "acos acosh asin asinh atan atan2 atanh copysign cos cosh exp exp2 expm1 fmod log log10 log1p log2"
)
_LIBRARY: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in f"{_AS_IN_NUMPY} pow sin sinh sqrt tan tanh trunc".split()},
    "clz": _leading_zeros,
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
    "nearbyint": np.rint,
    "popc": lambda x: np.bitwise_count(x.view(f"u{x.itemsize}")),
    "round": lambda x: np.copysign(np.trunc(x + np.copysign(np.nextafter(0.5, 0), x)), x),
}
_LIBDEVICE = SimpleNamespace(**{name: partial(_elementwise, each) for name, each in _LIBRARY.items()})


# Narrow floats. It truncates to bfloat16, multiplies that type's bits, and misreads float8's special values.


@cache
def _float8_values(dtype: Any) -> Array:
    mantissa, bias, codes = dtype.fp_mantissa_width, dtype.exponent_bias, np.arange(256)
    exponent, fraction = (codes & 0x7F) >> mantissa, codes % (1 << mantissa) / (1 << mantissa)
    values = np.where(codes < 128, 1, -1) * (fraction + (exponent > 0)) * 2.0 ** (exponent.clip(1) - bias)
    if dtype == tl.float8e5:
        values = np.where(exponent == 31, np.where(fraction, np.nan, values * np.inf), values)
    else:
        values[[0x7F, 0xFF] if dtype == tl.float8e4nv else 0x80] = np.nan
    return np.asarray(values, np.float32)


def _numbers(handle: Any) -> Any:
    if handle.dtype == tl.bfloat16:
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return _float8_values(handle.dtype)[handle.data] if handle.dtype.is_fp8() else handle.data


def _cast(source: Any, type_: Any, original: Callable[..., Any] = _BUILDER.cast_impl) -> Any:
    if (source.dtype, type_.scalar) == (tl.bfloat16, tl.float32):
        return interpreter.TensorHandle(_numbers(source), tl.float32)
    if (source.dtype, type_.scalar) != (tl.float32, tl.bfloat16):
        return original(source, type_)
    bits = source.data.view(np.uint32)
    rounded = np.where(np.isnan(source.data), 0x7FC0, bits + (0x7FFF + (bits >> 16 & 1)) >> 16)
    return interpreter.TensorHandle(rounded.astype(np.uint16), tl.bfloat16)


def _dot(a: Any, b: Any, total: Any, *_: Any) -> Any:
    """Sums of a tile's bytes are exact in float64, for which NumPy has a fast matmul."""
    product = _numbers(a).astype(np.float64) @ _numbers(b).astype(np.float64)
    return interpreter.TensorHandle(total.data + product.astype(total.data.dtype), total.dtype)


def _splat(type_: Any, scalar: Any) -> Any:
    """It would give the result of a comparison the type of the operands."""
    return interpreter.TensorHandle(np.full(type_.shape, scalar.data[0]), scalar.dtype)


def _reduce(reduction: Any, operands: Sequence[Any]) -> list[Any]:
    """Combine halves, where it would call the kernel's function for one element at a time."""
    (x,), axis = operands, reduction.axis
    data = x.handle.data.reshape(-1) if axis is None else x.handle.data
    while data.shape[axis or 0] > 1:
        halves = (_tensor(half, x.dtype) for half in np.split(data, 2, axis or 0))
        data = reduction.combine_fn.fn(*halves).handle.data
    return [_tensor(data if reduction.keep_dims else data.squeeze(axis), x.dtype)]


@contextmanager
def _mended() -> Iterator[None]:
    """Integers wrap, as they do on a GPU, and lanes that are masked off may hold anything."""
    options = replace(_BUILDER.options, sanitize_overflow=False)
    with LOCK, np.errstate(all="ignore"), ExitStack() as patches:
        changes = {"cast_impl": _cast, "create_dot": _dot, "create_splat": _splat, "options": options}
        patches.enter_context(mock.patch.dict(vars(_BUILDER), changes))
        patches.enter_context(mock.patch.object(interpreter.ReduceOps, "generic_reduce", _reduce))
        yield


class InterpretedKernel:
    def __init__(self, code: KernelCode) -> None:
        self._kernel = define(code, interpreter.InterpretedFunction, libdevice=_LIBDEVICE)
        self._blocks = code.tiles[0].blocks

    def __call__(self, extents: Extents, arguments: Sequence[Any]) -> None:
        with _mended():
            self._kernel[grid(extents, self._blocks)](*arguments, 0, **self._blocks)
