"""Changes of dtype. A cast to or from float8 is a quantization with scale 1."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch_mlir.dialects import arith

from quantir.arithmetic import Scheme
from quantir.frontend.torch.dtypes import CARRIERS, FLOAT8, SIGNED, carrier, name_of
from quantir.frontend.torch.rules import quantization
from quantir.frontend.torch.rules.quantization import Parameters
from quantir.frontend.torch.rules.table import Rules
from quantir.frontend.torch.tracer import Tracer
from quantir.ir import builders
from quantir.ir.types import element_of, element_type

aten = torch.ops.aten
rules = Rules("Casts")


@rules("aten._to_copy", "aten.to.dtype", "aten.to.dtype_layout", "prims.convert_element_type")
def cast(t: Tracer, x: Tensor, dtype: torch.dtype | None, *_: Any) -> Tensor:
    if dtype is None or dtype == x.dtype:
        return x
    carrier(dtype)
    fill = t.fill(x) if t.data(x) is None else None
    if fill is not None:
        return t.constant(fill, x.dtype).to(dtype).expand(x.shape)
    result = _convert(t, x, dtype)
    return t.annotated(result, narrow=x) if _holds_exactly(dtype, x.dtype) else result


def _convert(t: Tracer, x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.dtype in FLOAT8:
        real = dtype if dtype.is_floating_point and dtype not in FLOAT8 else torch.float32
        return quantization.dequantize(t, x, _unit_scale(t, x), Scheme(name_of(x.dtype)), real).to(dtype)
    if dtype in FLOAT8:
        scheme = Scheme(name_of(dtype), saturate=dtype == torch.float8_e4m3fn)
        return quantization.quantize(
            t, x if x.is_floating_point() else x.float(), _unit_scale(t, x), scheme, dtype
        )
    if x.dtype in CARRIERS:
        wide = x.view(carrier(x.dtype)).to(SIGNED[2 * x.dtype.itemsize])
        return (wide & torch.iinfo(x.dtype).max).to(dtype)
    if dtype in CARRIERS:
        return x.to(SIGNED[2 * dtype.itemsize]).to(carrier(dtype)).view(dtype)
    return t.emit(aten.to.dtype, x, dtype)


def _unit_scale(t: Tracer, x: Tensor) -> Parameters:
    return Parameters.per_tensor(t, x, t.constant(1.0), None)


def _holds_exactly(wide: torch.dtype, narrow: torch.dtype) -> bool:
    if torch.bool in (wide, narrow) or narrow in FLOAT8 or wide.itemsize <= narrow.itemsize:
        return False
    if wide.is_floating_point:
        return narrow.is_floating_point or wide.itemsize >= 4
    return not narrow.is_floating_point and wide.is_signed


@rules("aten.to.device")
def to_device(t: Tracer, x: Tensor, _device: Any, dtype: torch.dtype, *_: Any) -> Tensor:
    return cast(t, x, dtype)


@rules("aten.to.other", "aten.type_as")
def cast_like(t: Tracer, x: Tensor, other: Tensor, *_: Any) -> Tensor:
    return cast(t, x, other.dtype)


@rules("aten.view.dtype")
def reinterpret(t: Tracer, x: Tensor, dtype: torch.dtype) -> Tensor:
    """Elements of different sizes are split or joined along the last axis, with the low bytes first."""
    have, want = x.dtype.itemsize, dtype.itemsize
    if dtype == torch.bool:
        return x.view(torch.int8) != 0
    if x.dtype == torch.bool:
        return x.to(torch.int8).view(dtype)
    if have == want:
        value, element = t.builtin(x), element_type(name_of(carrier(dtype)))
        if element_of(value) != element:
            value = builders.elementwise([value], element, lambda bits: arith.bitcast(element, bits))
        return t.traced(value, x.shape, dtype)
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
