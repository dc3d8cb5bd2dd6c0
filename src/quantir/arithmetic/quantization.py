"""Quantization in NumPy, bit for bit what the dialect's ops compute. Constant folding runs on this.

Codes come and go in their container dtype. A scale or zero point has rank 0 or broadcasts against the data,
once `block` has been applied: `block[axis]` consecutive elements share a parameter, and 0 means all of them.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from quantir.arithmetic.functions import round_half_away
from quantir.arithmetic.scheme import Scheme
from quantir.arithmetic.storage import Array, Storage, from_container, numpy_dtype, to_container

ABS_MAX_FLOOR = 1e-30
ABS_MAX_EPSILON = 1e-6


def spread(parameter: ArrayLike, shape: Sequence[int], block: Sequence[int] = ()) -> Array:
    """Repeat a blockwise parameter until it broadcasts against `shape`. The last block may be short."""
    result = np.asarray(parameter)
    for axis, size in enumerate(block):
        if size > 1 and result.ndim and result.shape[axis] > 1:
            result = result.take(np.arange(shape[axis]) // size, axis)
    return result


def code_values(codes: ArrayLike, storage: Storage) -> Array:
    """The numbers that codes or zero points stand for, whatever sign their dtype claims.

    An integer as wide as the storage's container is read as that storage type. Any other is left as it is.
    """
    array = to_container(np.asarray(codes))
    if array.dtype.kind not in "iu" or array.itemsize != storage.container.itemsize:
        return array
    return (
        from_container(array, storage).astype(np.float32)
        if storage.is_float
        else array.view(storage.container)
    )


@np.errstate(all="ignore")
def quantize_factor(scale: ArrayLike, scheme: Scheme) -> Array:
    """What the input is divided by (`divide` scaling) or multiplied by (any other)."""
    precision = numpy_dtype(scheme.precision)
    scale = np.asarray(scale)
    if scheme.scaling == "reciprocal" and scale.dtype == np.float64:
        return np.asarray(1.0 / scale).astype(precision)
    scale = scale.astype(precision)
    one = precision.type(1)
    if scheme.scaling == "reciprocal":
        return np.asarray(one / scale)
    if scheme.scaling == "abs_max":
        scale = np.where(
            scale <= precision.type(ABS_MAX_FLOOR), scale + precision.type(ABS_MAX_EPSILON), scale
        )
        return np.asarray(precision.type(scheme.qmax) * (one / scale))
    return scale


@np.errstate(all="ignore")
def step_size(scale: ArrayLike, scheme: Scheme) -> Array:
    """The real distance between neighbouring integer codes, in float64, for combining with other scales."""
    wide = np.asarray(scale).astype(numpy_dtype(scheme.precision)).astype(np.float64)
    return np.asarray(1.0 / wide if scheme.scaling == "multiply" else wide / scheme.qmax)


@np.errstate(all="ignore")
def unclamped(
    x: ArrayLike, scale: ArrayLike, zero_point: ArrayLike, scheme: Scheme, block: Sequence[int] = ()
) -> Array:
    """The code as a float, before clamping (and, for a float storage type, before rounding)."""
    x = np.asarray(x).astype(numpy_dtype(scheme.precision), copy=False)
    factor = spread(quantize_factor(scale, scheme), x.shape, block)
    scaled = np.asarray(x / factor if scheme.scaling == "divide" else x * factor)
    wide = np.float64 if scheme.storage.bits > 16 or scheme.precision == "float64" else np.float32
    zero = spread(code_values(zero_point, scheme.storage), x.shape, block)
    round_ = np.rint if scheme.rounding == "half_even" else round_half_away
    if scheme.fused:
        scaled, zero = (x.astype(np.float64) * factor + zero).astype(np.float32), np.zeros((), np.float32)
    if scheme.zero_point_first or scheme.storage.is_float:
        # Subtracting 0 - z, unlike adding z, keeps the sign of a zero when z is 0.
        shifted = np.asarray(scaled - (x.dtype.type(0) - zero.astype(x.dtype))).astype(wide, copy=False)
        return shifted if scheme.storage.is_float else np.asarray(round_(shifted))
    return np.asarray(round_(scaled.astype(wide, copy=False)) + zero.astype(wide))


@np.errstate(all="ignore")
def quantize(
    x: ArrayLike, scale: ArrayLike, zero_point: ArrayLike, scheme: Scheme, block: Sequence[int] = ()
) -> Array:
    """The codes of `x`."""
    value = unclamped(x, scale, zero_point, scheme, block)
    storage = scheme.storage
    if scheme.clamps:
        value = np.asarray(np.clip(value, scheme.quant_min, scheme.quant_max))
    is_nan = np.isnan(value)
    if storage.format is None or storage.format.nan is None:
        value = np.where(is_nan, value.dtype.type(scheme.quant_min if scheme.nan == "min" else 0), value)
    if storage.format is None:
        return value.astype(storage.container)
    codes = to_container(value.astype(np.float32, copy=False).astype(numpy_dtype(storage.dtype)))
    if storage.format.nan is None:
        return codes
    return np.where(is_nan, codes | np.uint8(storage.format.nan), codes)


@np.errstate(all="ignore")
def dequantize(
    codes: ArrayLike,
    scale: ArrayLike,
    zero_point: ArrayLike,
    scheme: Scheme,
    block: Sequence[int] = (),
    dtype: DTypeLike = np.float32,
) -> Array:
    """The real values of `codes`, as `dtype`."""
    precision = numpy_dtype(scheme.precision)
    value = code_values(codes, scheme.storage)
    if scheme.table:
        value = np.array(scheme.table, np.float32)[value & (len(scheme.table) - 1)]
    zero = spread(code_values(0 if scheme.offset else zero_point, scheme.storage), value.shape, block)
    step = spread(np.asarray(scale).astype(precision), value.shape, block)
    if value.dtype.kind in "iu" and zero.dtype.kind in "iu":
        wide = np.int64 if scheme.storage.bits > 16 else np.int32
        centred = np.asarray(value.astype(wide) - zero.astype(wide)).astype(precision)
    else:
        centred = value.astype(precision) - zero.astype(precision)
    real = centred / step if scheme.scaling == "multiply" else centred * step
    if scheme.scaling == "abs_max":
        real = real / precision.type(scheme.qmax)
    if scheme.offset:
        real = real + spread(np.asarray(zero_point).astype(precision), value.shape, block)
    return np.asarray(real).astype(numpy_dtype(dtype), copy=False)


def fake_quantize(
    x: ArrayLike, scale: ArrayLike, zero_point: ArrayLike, scheme: Scheme, block: Sequence[int] = ()
) -> Array:
    """`x` quantized and dequantized again, in its own dtype."""
    codes = quantize(x, scale, zero_point, scheme, block)
    return dequantize(codes, scale, zero_point, scheme, block, np.asarray(x).dtype)


def in_range(
    x: ArrayLike, scale: ArrayLike, zero_point: ArrayLike, scheme: Scheme, block: Sequence[int] = ()
) -> Array:
    """The mask of fake-quantize: true where clamping changes nothing, and false for NaN."""
    value = unclamped(x, scale, zero_point, scheme, block)
    return np.asarray((value >= scheme.quant_min) & (value <= scheme.quant_max))
