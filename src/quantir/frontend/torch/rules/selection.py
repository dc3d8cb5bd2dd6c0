"""Ops whose results have sizes that depend on the values in a tensor."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from quantir.errors import UnsupportedError
from quantir.frontend.torch.rules.table import Rules
from quantir.frontend.torch.symbols import Size, same
from quantir.frontend.torch.tracer import Tracer
from quantir.graph import selection

aten = torch.ops.aten
rules = Rules("Sizes that depend on values")


def flat_nonzero(t: Tracer, x: Tensor) -> Tensor:
    """The row-major positions of the elements that are not zero."""
    positions = selection.flat_nonzero(t.g, t.value(x.bool()))
    return t.traced(positions, [t.symbols.unbacked(positions.count, "count")])


@rules("aten.nonzero")
def nonzero(t: Tracer, x: Tensor) -> Tensor:
    indices = selection.nonzero(t.g, t.value(x.bool()))
    return t.traced(indices, [x.ndim, t.symbols.unbacked(indices.shape[1], "count")]).t()


@rules("aten.masked_select")
def masked_select(t: Tracer, x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1)[mask.reshape(-1)]


def _unique(t: Tracer, x: Tensor, axis: int | None, consecutive: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The values, the inverse and the counts. On the CPU, eager mode sorts whether it is asked to or not."""
    found = selection.unique(t.g, t.value(x), axis, consecutive=consecutive)
    count = t.symbols.unbacked(found.counts.count, "distinct")
    shape = [count] if axis is None else [count if i == axis % x.ndim else n for i, n in enumerate(x.shape)]
    entries = x.shape if axis is None else [x.shape[axis]]
    inverse = t.traced(found.inverse, [math.prod(entries)]).reshape(entries)
    return t.traced(found.values, shape), inverse, t.traced(found.counts, [count])


def _asked_for(results: tuple[Tensor, ...], *flags: bool) -> tuple[Tensor, ...]:
    return results[0], *(
        x if wanted else x.new_zeros(0) for x, wanted in zip(results[1:], flags, strict=False)
    )


@rules("aten._unique", "aten._unique2")
def unique(t: Tracer, x: Tensor, _sorted: bool, *flags: bool) -> tuple[Tensor, ...]:
    return _asked_for(_unique(t, x, None, False), *flags)


@rules("aten.unique_dim")
def unique_along(t: Tracer, x: Tensor, axis: int, *_flags: bool) -> tuple[Tensor, ...]:
    return _unique(t, x, axis, False)


@rules.by_keyword("aten.unique_consecutive", "aten.unique_dim_consecutive")
def unique_consecutive(
    t: Tracer, x: Tensor, dim: int | None, return_inverse: bool, return_counts: bool
) -> Any:
    if dim is None or x.ndim <= 1:
        return _asked_for(
            _unique(t, x, None, True), return_inverse or dim is not None, return_counts or dim is not None
        )
    return _unique(t, x, dim, True)


@rules("aten.bincount")
def bincount(t: Tracer, x: Tensor, weights: Tensor | None, least: Size) -> Tensor:
    x = x.long()
    t.require(x >= 0, "a value is negative")
    count = t.size(torch.cat([x + 1, x.new_full([1], least)]).amax(), "bins", signed=False)
    if weights is None or same(x.numel(), 0):
        weights = torch.ones_like(x)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    return weights.new_zeros([count]).scatter_add(0, x, weights)


@rules("aten.repeat_interleave.Tensor")
def repeated_positions(t: Tracer, repeats: Tensor, total: Size | None) -> Tensor:
    """The position of an element is the number of runs that end at or before it."""
    t.require(repeats >= 0, "a number of repeats is negative")
    if total is None:
        total = t.size(repeats.sum(), "total", signed=False)
    else:
        t.require(repeats.sum() == total, "the repeats do not add up to `output_size`")
    ends = repeats.cumsum(0)
    marks = ends.new_zeros([total + 1]).scatter_add(0, ends, torch.ones_like(ends))
    return marks.narrow(0, 0, total).cumsum(0).to(repeats.dtype)


@rules("aten.repeat_interleave.self_Tensor")
def repeat_interleave(t: Tracer, x: Tensor, repeats: Tensor, axis: int | None, total: Size | None) -> Tensor:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis)
    repeats = repeats.reshape(-1).expand([x.shape[axis]])
    return x.index_select(axis, aten.repeat_interleave.Tensor(repeats, output_size=total))


@rules("aten.tensor_split.tensor_indices_or_sections")
def tensor_split(t: Tracer, x: Tensor, places: Tensor, axis: int) -> list[Tensor]:
    if not places.ndim:
        if (count := t.fill(places)) is None:
            raise UnsupportedError("the number of its results depends on a tensor; pass a number")
        return list(x.tensor_split(count, axis))
    bounds = [None, *(t.size(place, "place") for place in places.unbind()), None]
    return [aten.slice.Tensor(x, axis, start, end) for start, end in itertools.pairwise(bounds)]
