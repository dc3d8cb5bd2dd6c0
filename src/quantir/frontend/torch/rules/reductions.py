"""Reductions, scans and sorting."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from quantir.frontend.torch.dtypes import compute_dtype
from quantir.frontend.torch.rules.table import Rules
from quantir.frontend.torch.symbols import Size
from quantir.frontend.torch.tracer import Tracer
from quantir.graph import composites, ordering, reductions
from quantir.torch_internals import OpOverload

aten = torch.ops.aten
rules = Rules("Reductions")

Axes = list[int] | int | None


def _axes(x: Tensor, axes: Axes) -> list[int]:
    """No axes at all means every axis."""
    axes = [axes] if isinstance(axes, int) else axes
    return sorted(axis % x.ndim for axis in axes or range(x.ndim)) if x.ndim else []


def _sum_dtype(x: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    return dtype or (x.dtype if x.is_floating_point() else torch.int64)


def _reduced_shape(x: Tensor, axes: list[int], keep: bool) -> list[Size]:
    return [1 if axis in axes else size for axis, size in enumerate(x.shape) if keep or axis not in axes]


def _reduce(t: Tracer, function: str, x: Tensor, axes: Axes, keep: bool) -> Tensor:
    axes = _axes(x, axes)
    return t.build(_reduced_shape(x, axes, keep), reductions.reduce, function, x, axes, keep)


@rules.by_keyword("aten.sum", "aten.sum.dim_IntList")
def sum_along(t: Tracer, x: Tensor, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return _reduce(t, "add", x.to(_sum_dtype(x, dtype)), dim, keepdim)


@rules.by_keyword("aten.prod", "aten.prod.dim_int")
def product_along(t: Tracer, x: Tensor, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    x = x.reshape(-1) if dim is None else x
    return _reduce(t, "multiply", x.to(_sum_dtype(x, dtype)), dim, keepdim)


@rules.by_keyword("aten.mean", "aten.mean.dim")
def mean_along(t: Tracer, x: Tensor, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    dtype, axes = dtype or x.dtype, _axes(x, dim)
    wide = x.to(compute_dtype(dtype))
    return t.build(_reduced_shape(x, axes, keepdim), composites.mean, wide, axes, keepdim).to(dtype)


@rules("aten.var.correction", first=True)
@rules("aten.var_mean.correction")
def variance_and_mean(t: Tracer, x: Tensor, axes: Axes, correction: Any, keep: bool) -> tuple[Tensor, Tensor]:
    wide = x.to(compute_dtype(x.dtype))
    mean = mean_along(t, wide, axes, True)
    centred = wide - mean
    freedom = math.prod(x.shape[axis] for axis in _axes(x, axes)) - (1 if correction is None else correction)
    variance = sum_along(t, centred * centred, axes, keep) / torch.sym_max(freedom, 0)
    return variance.to(x.dtype), mean.reshape(variance.shape).to(x.dtype)


@rules.each("amax amin max min")
def extreme(op: OpOverload, t: Tracer, x: Tensor, axes: Axes = None, keep: bool = False) -> Tensor:
    if not x.ndim:
        return x
    count = math.prod(x.shape[axis] for axis in _axes(x, axes))
    t.symbols.require_elements(count)
    return _reduce(t, "maximum" if "max" in op.name() else "minimum", x, axes, keep)


@rules.each("argmax argmin")
def position_of_extreme(op: OpOverload, t: Tracer, x: Tensor, axis: int | None, keep: bool) -> Tensor:
    """The first position that holds the extreme, or a NaN."""
    if axis is None or not x.ndim:
        return op(x.reshape(-1), 0).reshape([1] * x.ndim if keep else [])
    best = x.amax(axis, keepdim=True) if op is aten.argmax.default else x.amin(axis, keepdim=True)
    position = t.build(best.shape, reductions.position_of, x, best, axis)
    return position if keep else position.squeeze(axis)


@rules.each("max.dim min.dim")
def extreme_and_position(op: OpOverload, t: Tracer, x: Tensor, *along: Any) -> tuple[Tensor, Tensor]:
    return (x.amax(*along), x.argmax(*along)) if op is aten.max.dim else (x.amin(*along), x.argmin(*along))


@rules("aten.any", "aten.any.dim", "aten.any.dims")
def any_along(t: Tracer, x: Tensor, axes: Axes = None, keep: bool = False) -> Tensor:
    found = x.bool() if axes == [] else sum_along(t, x.bool(), axes, keep, torch.int32) != 0
    return found.to(torch.uint8) if x.dtype == torch.uint8 else found


@rules.each("cumsum cumprod")
def scan(op: OpOverload, t: Tracer, x: Tensor, axis: int, dtype: torch.dtype | None) -> Tensor:
    x, function = x.to(_sum_dtype(x, dtype)), "add" if op is aten.cumsum.default else "multiply"
    wide = x.long() if x.dtype == torch.bool else x
    return t.build(x.shape, reductions.scan, function, wide, axis % x.ndim).to(x.dtype) if x.ndim else x


@rules.each("cummax cummin")
def running_extreme(op: OpOverload, t: Tracer, x: Tensor, axis: int) -> tuple[Tensor, ...]:
    """With the last position that holds it, or the last NaN."""
    if not x.ndim:
        return x, torch.zeros((), dtype=torch.int64)
    function, axis = "maximum" if op is aten.cummax.default else "minimum", axis % x.ndim
    return tuple(t.build(x.shape, each, function, x, axis) for each in (reductions.scan, ordering.arg_scan))


@rules("aten.logcumsumexp")
def running_logsumexp(t: Tracer, x: Tensor, axis: int) -> Tensor:
    return t.build(x.shape, reductions.scan, "log_add_exp", x, axis % x.ndim) if x.ndim else x


@rules.by_keyword("aten.sort", "aten.sort.stable")
def sort(t: Tracer, x: Tensor, dim: int, descending: bool) -> tuple[Tensor, Tensor]:
    if not x.ndim:
        return x, torch.zeros((), dtype=torch.int64)
    positions = t.build(x.shape, reductions.argsort, x, dim % x.ndim, descending)
    return x.gather(dim, positions), positions


@rules("aten.topk")
def topk(t: Tracer, x: Tensor, count: int, axis: int, largest: bool, _sorted: bool) -> tuple[Tensor, Tensor]:
    if not x.ndim:
        return sort(t, x, axis, largest)
    t.symbols.require(count <= x.shape[axis])
    axis %= x.ndim
    shape = [*x.shape[:axis], count, *x.shape[axis + 1 :]]
    positions = t.build(shape, ordering.top_k, x, axis, count, largest)
    return x.gather(axis, positions), positions


def _at_rank(t: Tracer, x: Tensor, axis: int, rank: Tensor | Size, keep: bool) -> tuple[Tensor, ...]:
    if not x.ndim:
        return sort(t, x, axis, False)
    axis %= x.ndim
    position = t.build(_reduced_shape(x, [axis], True), ordering.position_at_rank, x, axis, rank)
    return _without([x.gather(axis, position), position], axis, keep)


def _without(results: Sequence[Tensor], axis: int, keep: bool) -> tuple[Tensor, ...]:
    return tuple(result if keep else result.squeeze(axis) for result in results)


@rules("aten.kthvalue")
def kth_value(t: Tracer, x: Tensor, rank: Size, axis: int, keep: bool) -> tuple[Tensor, ...]:
    return _at_rank(t, x, axis, rank - 1, keep)


@rules("aten.median.dim")
def median_along(t: Tracer, x: Tensor, axis: int, keep: bool) -> tuple[Tensor, ...]:
    """The lower of the two middle values, or the first NaN."""
    value, position = kth_value(t, x, (x.shape[axis] + 1) // 2 if x.ndim else 1, axis, keep)
    largest, first = x.max(axis, keep)
    return torch.where(largest.isnan(), largest, value), torch.where(largest.isnan(), first, position)


@rules("aten.nanmedian.dim")
def median_of_numbers(t: Tracer, x: Tensor, axis: int, keep: bool) -> tuple[Tensor, ...]:
    count = (~x.isnan()).sum(axis, keepdim=True)
    return _at_rank(t, x, axis, (count - 1).clamp(min=0) // 2, keep)


@rules.each("median nanmedian")
def median_of_all(op: OpOverload, t: Tracer, x: Tensor) -> Tensor:
    return op.overloadpacket.dim(x.reshape(-1), 0)[0]


@rules("aten.mode")
def mode(t: Tracer, x: Tensor, axis: int, keep: bool) -> tuple[Tensor, ...]:
    """The least of the most frequent values, and its last position."""
    values, positions = sort(t, x, axis, False)
    if not x.ndim:
        return values, positions
    axis %= x.ndim
    places = torch.arange(x.shape[axis]).reshape(x.shape[axis], *[1] * (x.ndim - 1 - axis))
    previous = torch.cat([values.narrow(axis, 0, 1), values.narrow(axis, 0, x.shape[axis] - 1)], axis)
    last = (places - t.build(x.shape, ordering.latest_marked, values != previous, axis)).argmax(
        axis, keepdim=True
    )
    return _without([values.gather(axis, last), positions.gather(axis, last)], axis, keep)
