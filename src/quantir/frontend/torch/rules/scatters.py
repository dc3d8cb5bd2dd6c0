"""Writing along one axis at the positions that a tensor holds, and combining the writes that meet."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from quantir.arithmetic.functions import identity_of
from quantir.frontend.torch.dtypes import compute_dtype, to_numpy
from quantir.frontend.torch.rules.creation import full
from quantir.frontend.torch.rules.table import Rules
from quantir.frontend.torch.symbols import same
from quantir.frontend.torch.tracer import Tracer
from quantir.graph import movement

rules = Rules("Scatters")


_FUNCTIONS = {"": "", "sum": "add", "prod": "multiply", "amax": "maximum", "amin": "minimum"}


@rules("aten.scatter.src")
def scatter(t: Tracer, x: Tensor, axis: int, positions: Tensor, source: Tensor, kind: str = "") -> Tensor:
    if same(positions.numel(), 0):
        return x
    if not x.ndim or not positions.ndim:
        return scatter(t, x.reshape(-1), 0, positions.reshape(-1), source.reshape(-1), kind).reshape(x.shape)
    for i, size in enumerate(positions.shape):
        source = source.narrow(i, 0, size)
    positions = positions.long()
    return t.build(x.shape, movement.put_along, x, source, positions, axis % x.ndim, _FUNCTIONS[kind])


@rules("aten.scatter_add")
def scatter_add(t: Tracer, x: Tensor, axis: int, positions: Tensor, source: Tensor) -> Tensor:
    return scatter(t, x, axis, positions, source, "sum")


@rules("aten.scatter.value")
def scatter_value(t: Tracer, x: Tensor, axis: int, positions: Tensor, value: Any) -> Tensor:
    return x.scatter(axis, positions, full(t, list(positions.shape), value, x.dtype))


@rules("aten.scatter_reduce.two")
def scatter_reduce(
    t: Tracer, x: Tensor, axis: int, positions: Tensor, source: Tensor, kind: str, include_self: bool
) -> Tensor:
    kind = {"max": "amax", "min": "amin"}.get(kind, kind)
    identity = identity_of(_FUNCTIONS.get(kind, "add"), to_numpy(x.dtype))
    start = x if include_self else x.scatter(axis, positions, identity)
    start, source = start.to(compute_dtype(x.dtype)), source.to(compute_dtype(x.dtype))
    if kind not in ("sum", "mean"):
        return scatter(t, start, axis, positions, source, kind).to(x.dtype)
    total = start.scatter_add(axis, positions, source)
    if kind == "mean":
        count = torch.full_like(start, include_self).scatter_add(axis, positions, torch.ones_like(source))
        total = total.div(count.clamp(min=1), rounding_mode=None if x.is_floating_point() else "floor")
    return total.to(x.dtype)


@rules("aten.scatter.reduce", "aten.scatter.value_reduce")
def scatter_with_reduce(t: Tracer, x: Tensor, axis: int, positions: Tensor, source: Any, kind: str) -> Tensor:
    if not isinstance(source, Tensor) or not source.ndim:
        source = full(t, list(positions.shape), source, x.dtype)
    return x.scatter_reduce(axis, positions, source, "sum" if kind == "add" else "prod")


@rules("aten.index_reduce")
def index_reduce(t: Tracer, x: Tensor, axis: int, positions: Tensor, source: Tensor, *options: Any) -> Tensor:
    whole, source = torch.atleast_1d(x, source)
    positions = positions.reshape(-1, *[1] * (whole.ndim - 1 - axis % whole.ndim)).expand(source.shape)
    return scatter_reduce(t, whole, axis, positions, source, *options).reshape(x.shape)
