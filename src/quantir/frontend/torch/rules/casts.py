"""Changes of dtype."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from quantir.frontend.torch.dtypes import FLOAT8, HALF, SIGNED, to_numpy
from quantir.frontend.torch.rules.table import Rules
from quantir.frontend.torch.tracer import Tracer
from quantir.graph import Builder, casts
from quantir.graph.elementwise import Bitcast

rules = Rules("Casts")


@rules.by_keyword("aten._to_copy", "aten.to.dtype", "aten.to.dtype_layout", "aten.to.device")
@rules.by_keyword("aten.to.other", "aten.type_as", "prims.convert_element_type")
def cast(t: Tracer, x: Tensor, dtype: torch.dtype | None = None, other: Tensor | None = None) -> Tensor:
    dtype = dtype if other is None else other.dtype
    if dtype is None or dtype == x.dtype:
        return x
    to_numpy(dtype)  # For its error.
    fill = t.fill(x) if t.data(x) is None else None
    if fill is not None:
        return t.constant(fill, x.dtype).to(dtype).expand(x.shape)
    result = _convert(t, x, dtype)
    return t.annotated(result, narrow=x) if _holds_exactly(dtype, x.dtype) else result


def _convert(t: Tracer, x: Tensor, dtype: torch.dtype) -> Tensor:
    """Eager mode rounds a float64 to float32 on its way to a half float. Only e4m3fn saturates."""
    x = x.float() if x.dtype == torch.float64 and dtype in HALF else x
    return t.build(x.shape, casts.cast, x, to_numpy(dtype), dtype == torch.float8_e4m3fn)


def _holds_exactly(wide: torch.dtype, narrow: torch.dtype) -> bool:
    if torch.bool in (wide, narrow) or narrow in FLOAT8 or wide.itemsize <= narrow.itemsize:
        return False
    if wide.is_floating_point:
        return narrow.is_floating_point or wide.itemsize >= 4
    return not narrow.is_floating_point and wide.is_signed


@rules("aten.view.dtype")
def reinterpret(t: Tracer, x: Tensor, dtype: torch.dtype) -> Tensor:
    """Elements of different sizes are split or joined along the last axis, with the low bytes first."""
    have, want = x.dtype.itemsize, dtype.itemsize
    if dtype == torch.bool:
        return x.view(torch.int8) != 0
    if x.dtype == torch.bool:
        return x.to(torch.int8).view(dtype)
    if have == want:
        return t.build(x.shape, Builder.apply, Bitcast(to_numpy(dtype)), x)
    bits, wide, narrow = x.view(SIGNED[have]), SIGNED[max(have, want)], min(have, want)
    shifts = torch.arange(0, 8 * max(have, want), 8 * narrow, dtype=wide)
    if have > want:
        return (bits[..., None] >> shifts).to(SIGNED[want]).flatten(-2).view(dtype)
    parts = bits.unflatten(-1, (-1, want // have)).to(wide) & (2 ** (8 * narrow) - 1)
    return (parts << shifts).sum(-1).to(wide).view(dtype)


@rules("aten._local_scalar_dense", "aten.item")
def item(t: Tracer, x: Tensor) -> Any:
    """A number that is known only at run time stays a tensor. Without axes, it promotes as a number does."""
    if (known := t.fill(x)) is not None:
        return known
    return x.reshape(()).to(
        torch.float64 if x.is_floating_point() else x.dtype if x.dtype == torch.bool else torch.int64
    )
