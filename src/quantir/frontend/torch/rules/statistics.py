"""Histograms, quantiles and reductions over segments."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from quantir.frontend.torch.dtypes import compute_dtype
from quantir.frontend.torch.rules.table import Rules
from quantir.frontend.torch.symbols import Size, same
from quantir.frontend.torch.tracer import Tracer
from quantir.torch_internals import OpOverload

rules = Rules("Statistics")

_IDENTITIES = {"sum": 0, "mean": 0, "prod": 1, "max": -math.inf, "min": math.inf}


def _outer_edges(t: Tracer, x: Tensor, given: Sequence[Any] | None, margin: float) -> tuple[Tensor, Tensor]:
    """The given range, or else that of the data. A range of one point gets a margin."""
    if given or same(x.numel(), 0):
        low, high = (torch.scalar_tensor(end, dtype=torch.float64) for end in given or (0, 1))
    else:
        low, high = x.amin().double(), x.amax().double()
    t.require(low.isfinite() & high.isfinite() & (low <= high), "the histogram's range is not finite")
    extra = (low == high).double() * margin
    return (low - extra).to(x.dtype), (high + extra).to(x.dtype)


def _counts(bins: Tensor, is_inside: Tensor, count: Size, weights: Tensor) -> Tensor:
    """What lies outside goes to a spare bin."""
    return weights.new_zeros(count + 1).scatter_add(0, torch.where(is_inside, bins, count), weights)[:count]


@rules("aten.histc")
def histc(t: Tracer, x: Tensor, count: int, low: Any, high: Any) -> Tensor:
    """Unlike `histogram`, it computes each element's bin, and does not compare it with the inner edges."""
    x = x.reshape(-1)
    low, high = _outer_edges(t, x, None if low == high and not same(x.numel(), 0) else (low, high), 1)
    bins = ((x - low) * count / (high - low)).clamp(max=count).long().clamp(max=count - 1)
    ones = torch.ones_like(x, dtype=compute_dtype(x.dtype))
    return _counts(bins, (x >= low) & (x <= high), count, ones).to(x.dtype)


@rules("aten._histogramdd_bin_edges")
def bin_edges(t: Tracer, x: Tensor, counts: list[int], ranges: list[float] | None, *_: Any) -> list[Tensor]:
    return [
        torch.linspace(
            *_outer_edges(t, column, ranges and ranges[2 * i : 2 * i + 2], 0.5), n + 1, dtype=x.dtype
        )
        for i, (column, n) in enumerate(zip(x.unbind(-1), counts, strict=True))
    ]


@rules("aten._histogramdd_from_bin_tensors")
def histogram_by_edges(
    t: Tracer, x: Tensor, edges: list[Tensor], weight: Tensor | None, density: bool
) -> Tensor:
    """The last axis of `x` holds a point's coordinates. Each axis's last bin includes its right edge."""
    columns = [column.reshape(-1) for column in x.unbind(-1)]
    shape = [each.shape[0] - 1 for each in edges]
    bins, is_inside = torch.zeros((), dtype=torch.int64), torch.ones((), dtype=torch.bool)
    for column, each, count in zip(columns, edges, shape, strict=True):
        bins = bins * count + torch.searchsorted(each, column, right=True).clamp(max=count) - 1
        is_inside = is_inside & (column >= each[0]) & (column <= each[-1])
    weights = torch.ones_like(columns[0]) if weight is None else weight.reshape(-1)
    result = _counts(bins, is_inside, math.prod(shape), weights).reshape(shape)
    if density:
        result = result / result.sum()
        for axis, each in enumerate(edges):
            result = result / each.diff().reshape(-1, *[1] * (len(edges) - 1 - axis))
    return result


@rules("aten._histogramdd_from_bin_cts")
def histogram_by_counts(t: Tracer, x: Tensor, counts: list[int], ranges: Any, *options: Any) -> Tensor:
    return histogram_by_edges(t, x, bin_edges(t, x, counts, ranges), *options)


@rules.by_keyword("aten.histogram.bin_ct", "aten.histogram.bins_tensor")
def histogram(
    t: Tracer, x: Tensor, bins: int | Tensor, weight: Tensor | None, density: bool, range: Any = None
) -> tuple[Tensor, Tensor]:
    points = x.reshape(x.numel(), 1)
    edges = [bins] if isinstance(bins, Tensor) else bin_edges(t, points, [bins], range)
    return histogram_by_edges(t, points, edges, weight, density), edges[0]


@rules.each("quantile quantile.scalar nanquantile nanquantile.scalar")
def quantile(
    op: OpOverload, t: Tracer, x: Tensor, q: Any, axis: int | None, keep: bool, method: str
) -> Tensor:
    """NaN sorts last. It is the result if there is any, or for `nanquantile` if there is nothing else."""
    q = q if isinstance(q, Tensor) else torch.scalar_tensor(q, dtype=x.dtype)
    t.require((q >= 0) & (q <= 1), "a quantile is outside [0, 1]")
    axes = range(x.ndim) if axis is None or not x.ndim else [axis % x.ndim]
    shape = [1 if i in axes else size for i, size in enumerate(x.shape) if keep or i not in axes]
    rows = (x.reshape(-1) if axis is None or not x.ndim else x.movedim(axis, -1)).sort().values
    last = (~rows.isnan()).sum(-1, keepdim=True) - 1
    ranks = q.reshape(-1) * last.clamp(min=0)
    if "nan" not in op.name():
        ranks = torch.where(last < rows.shape[-1] - 1, rows.shape[-1] - 1, ranks)

    def at(rank: Tensor) -> Tensor:
        return rows.gather(-1, rank.long().clamp(0, rows.shape[-1] - 1))

    if method in ("linear", "midpoint"):
        result = at(ranks).lerp(at(ranks.ceil()), ranks.frac() if method == "linear" else 0.5)
    else:
        result = at(ranks if method == "lower" else ranks.ceil() if method == "higher" else ranks.round())
    return result.movedim(-1, 0).reshape((*q.shape, *shape))


@rules("aten.segment_reduce")
def segment_reduce(
    t: Tracer, x: Tensor, kind: str, lengths: Any, _indices: Any, offsets: Any, *rest: Any
) -> Tensor:
    """Elements before the first segment and after the last go to a spare one at each end."""
    axis, is_unchecked, initial = rest
    axis, kind = axis % x.ndim, {"amax": "max", "amin": "min"}.get(kind, kind)
    if offsets is None:
        offsets = torch.nn.functional.pad(lengths.cumsum(-1), (1, 0))
        if not is_unchecked:
            t.require(offsets[..., -1] == x.shape[axis], "the lengths do not add up to the axis")
    lengths, trailing = offsets.diff(), [1] * (x.ndim - 1 - axis)
    t.require(lengths >= 0, "a segment has a negative length")
    count, positions = lengths.shape[-1], torch.arange(x.shape[axis]).expand(x.shape[: axis + 1])
    segments = torch.searchsorted(offsets.long(), positions, right=True)
    segments = segments.reshape((*segments.shape, *trailing)).expand(x.shape)
    shape = (*x.shape[:axis], count + 2, *x.shape[axis + 1 :])
    start = x.new_full(shape, _IDENTITIES[kind] if initial is None else initial)
    result = start.scatter_reduce(axis, segments, x, "sum" if kind == "mean" else kind).narrow(axis, 1, count)
    if kind != "mean":
        return result
    return result / lengths.reshape((*lengths.shape, *trailing)).clamp(min=int(initial is not None))
