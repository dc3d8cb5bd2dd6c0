"""The forms of `interpolate` with no decomposition, or one that misses a special case of eager mode.

A scale factor decides the positions that are read, except along an axis whose size it leaves as it is.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantir.frontend.torch.dtypes import compute_dtype
from quantir.frontend.torch.rules.table import Rules
from quantir.frontend.torch.symbols import Size, same
from quantir.frontend.torch.tracer import Tracer
from quantir.graph import Builder, Value
from quantir.graph.casts import cast
from quantir.graph.interpolation import CUBIC, Filter, filter_taps, interpolate, resample, taps
from quantir.graph.reductions import reduce
from quantir.torch_internals import OpOverload

aten = torch.ops.aten
rules = Rules("Interpolation")

_SMALL_IMAGE = 128
"""Up to this height plus width, eager mode's nearest kernel ignores a factor that only doubles a size too."""

_MOST_BITS = 22
"""Eager mode resizes bytes with weights of at most this many fraction bits, so that a sum fits an int32."""


def _holds(condition: Any) -> Tensor:
    return torch.scalar_tensor(condition, dtype=torch.bool)


def _ratio(have: Size, want: Size, factor: float | None, dtype: torch.dtype) -> Tensor:
    """How far the position in the input moves with each element of the result."""
    if factor:
        return torch.scalar_tensor(1 / factor, dtype=dtype)
    return torch.scalar_tensor(have, dtype=dtype) / torch.scalar_tensor(torch.sym_max(want, 1), dtype=dtype)


@rules("aten.upsample_nearest2d")
def nearest(t: Tracer, x: Tensor, sizes: list[Size], *factors: float | None) -> Tensor:
    positions = []
    for have, want, factor in zip(x.shape[2:], sizes, factors, strict=True):
        ratio = _ratio(have, want, factor, torch.float32)
        if factor and factor % 1:
            ignored = (_holds(want == have) | _holds(want == 2 * have)) & _holds(sum(sizes) <= _SMALL_IMAGE)
            ratio = torch.where(ignored, _ratio(have, want, None, torch.float32), ratio)
        positions.append((torch.arange(want).float() * ratio).long().clamp(max=have - 1))
    return aten.index.Tensor(x, [None, None, positions[0][:, None], positions[1]])


@rules.each("upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d")
def separable(
    op: OpOverload, t: Tracer, x: Tensor, sizes: list[Size], align_corners: bool, *factors: float | None
) -> Tensor:
    """An axis at a time, from the last."""
    is_cubic, is_bytes = op is aten.upsample_bicubic2d.default, x.dtype == torch.uint8
    if is_cubic and not is_bytes:
        return t.decompose(op, [x, sizes, align_corners, *factors])
    real = torch.float64 if is_bytes else compute_dtype(x.dtype)
    result = x.to(compute_dtype(x.dtype))
    for axis in reversed(range(2, x.ndim)):
        have, want = x.shape[axis], sizes[axis - 2]
        if same(have, want):
            continue
        steps = torch.arange(want).to(real)
        if align_corners:
            at = steps * _ratio(have - 1, want - 1, None, real)
        else:
            at = (steps + 0.5) * _ratio(have, want, factors[axis - 2], real) - 0.5
            at = torch.where(_holds(have == want), steps, at if is_cubic else at.clamp(min=0))
        if is_bytes:
            result = _interpolate_bytes(t, result, at, axis, CUBIC if is_cubic else None)
        else:
            shape = [want if i == axis else size for i, size in enumerate(result.shape)]
            result = t.build(shape, interpolate, result, at, axis)
    return result.to(x.dtype)


def _lanczos(g: Builder, distance: Value) -> Value:
    angle = distance * math.pi
    return g.where(distance > 0, 3 * g.map("sin", angle) * g.map("sin", angle / 3) / (angle * angle), 1)


_FILTERS = {"bilinear": Filter.of(None), "bicubic": Filter.of(-0.5), "lanczos": Filter(3, _lanczos)}


@rules.each("_upsample_bilinear2d_aa _upsample_bicubic2d_aa _upsample_lanczos2d_aa")
def antialiased(
    op: OpOverload, t: Tracer, x: Tensor, sizes: list[Size], align_corners: bool, *factors: float | None
) -> Tensor:
    """`align_corners` changes only the ratio. Bytes are rounded after each axis."""
    kernel = next(kernel for name, kernel in _FILTERS.items() if name in op.name())
    is_bytes = x.dtype == torch.uint8
    real = torch.float64 if is_bytes else compute_dtype(x.dtype)
    result = x.int() if is_bytes else x.to(real)
    for axis in (3, 2):
        have, want = x.shape[axis], sizes[axis - 2]
        if same(have, want):
            continue
        if align_corners:
            ratio = _ratio(have - 1, want - 1, None, real) * _holds(want > 1)
        else:
            ratio = _ratio(have, want, factors[axis - 2], real)
        ratio = torch.where(_holds(have == want), 1, ratio)
        at, stretch = t.for_builder([(torch.arange(want).to(real) + 0.5) * ratio - 0.5, ratio.clamp(min=1)])
        indices, weights = filter_taps(t.g, at, t.symbols.extent(have), kernel, stretch, exclude_outside=True)
        shape = [want if i == axis else size for i, size in enumerate(result.shape)]
        if is_bytes:
            codes, bits = _fixed_point(t.g, weights)
            result = _rounded(t.build(shape, resample, result, indices, codes, axis), t.traced(bits, ()))
        else:
            result = t.build(shape, resample, result, indices, weights, axis)
    return result.to(x.dtype)


@rules.each("_upsample_bilinear2d_aa _upsample_bicubic2d_aa _upsample_lanczos2d_aa", "vec")
@rules.each("upsample_nearest2d.vec upsample_bicubic2d.vec")
@rules.each("upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec")
def by_sizes_or_factors(op: OpOverload, t: Tracer, x: Tensor, sizes: Any, *options: Any) -> Tensor:
    *align_corners, factors = options
    sizes = sizes or [_scaled(size, factor) for size, factor in zip(x.shape[2:], factors, strict=True)]
    return op.overloadpacket.default(x, sizes, *align_corners, *(factors or ()))


def _scaled(size: Size, factor: float) -> Size:
    """A whole factor keeps a dynamic size out of float arithmetic."""
    scaled: Size = torch.sym_int(size * factor) if factor % 1 else size * int(factor)
    return scaled


def _fixed_point(g: Builder, weights: Value) -> tuple[Value, Value]:
    """Integer weights, and their number of fraction bits: as many as leave the largest within an int16."""
    largest = reduce(g, "maximum", weights, range(weights.rank), keep=False)
    exponent = g.map("floor", g.map("log2", (2**15 - 0.5) / largest))
    bits = cast(g, g.map("minimum", exponent, _MOST_BITS), np.int32)
    scaled = weights * cast(g, g.map("shift_left", 1, bits), weights.dtype)
    return cast(g, g.where(scaled < 0, scaled - 0.5, scaled + 0.5), np.int32), bits


def _rounded(total: Tensor, bits: Tensor) -> Tensor:
    """A fixed-point sum, as a byte."""
    return ((total + (1 << (bits - 1))) >> bits).clamp(0, 255)


def _interpolate_bytes(t: Tracer, x: Tensor, at: Tensor, axis: int, a: float | None) -> Tensor:
    """In fixed point. Weights that meet the same element, at a border, are added before they are rounded."""
    columns = zip(*taps(t.g, t.value(at), t.symbols.extent(x.shape[axis]), a), strict=True)
    positions, weights = ([t.traced(each, at.shape) for each in column] for column in columns)
    for tap in range(1, len(weights)):
        moved = torch.where(positions[tap] == positions[tap - 1], weights[tap - 1], 0)
        weights[tap - 1 : tap + 1] = weights[tap - 1] - moved, weights[tap] + moved
    table = torch.stack(weights).reshape(len(weights), *at.shape, *[1] * (x.ndim - 1 - axis))
    codes, bits = _fixed_point(t.g, t.value(table))
    pairs = zip(positions, t.traced(codes, table.shape).unbind(), strict=True)
    first, *others = (x.index_select(axis, each) * code for each, code in pairs)
    return _rounded(sum(others, first), t.traced(bits, ()))
