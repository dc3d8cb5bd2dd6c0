"""Choosing elements or rows by their values or by a new size, where the result's shape is known."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from quantir.errors import UnsupportedError
from quantir.frontend.torch.rules.table import Rules
from quantir.frontend.torch.symbols import Size, same
from quantir.frontend.torch.tracer import Tracer

rules = Rules("Results of a given size")


@rules("aten.nonzero_static")
def nonzero_static(t: Tracer, x: Tensor, count: Size, filler: int) -> Tensor:
    """Zeros, and the elements beyond `count`, go to a spare place."""
    if not x.ndim or same(x.numel(), 0):
        return torch.full((count, x.ndim), filler)
    is_set = x.reshape(-1).bool()
    ranks = torch.where(is_set, is_set.cumsum(0) - 1, count).clamp(max=count)
    places = torch.full((count + 1,), -1).scatter(0, ranks, torch.arange(x.numel()))[:count, None]
    coordinates = [places // math.prod(x.shape[axis + 1 :]) % size for axis, size in enumerate(x.shape)]
    return torch.where(places < 0, filler, torch.cat(coordinates, 1))


@rules("aten.embedding_renorm")
def renormalize_rows(t: Tracer, table: Tensor, positions: Tensor, limit: float, order: float) -> Tensor:
    rows = table[positions.reshape(-1)]
    norms = torch.linalg.vector_norm(rows, order, -1, keepdim=True).double()
    factors = torch.where(norms > limit, limit / (norms + 1e-7), 1)
    return table.index_put([positions.reshape(-1)], rows * factors.to(rows.dtype))


@rules("aten.resize")
def resize(t: Tracer, x: Tensor, shape: list[Size], memory_format: Any) -> Tensor:
    """New elements are zeros."""
    if memory_format not in (None, torch.contiguous_format):
        raise UnsupportedError("it reads its input's storage in another memory format")
    count = math.prod(shape)
    padded = torch.cat([x.reshape(-1), x.new_zeros(torch.sym_max(count - x.numel(), 0))])
    return padded.narrow(0, 0, count).reshape(shape)
