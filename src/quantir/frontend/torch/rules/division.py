"""Division with rounding, remainders and powers."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from quantir.frontend.torch.dtypes import HALF, as_dtype, compute_dtype
from quantir.frontend.torch.rules.table import Rules
from quantir.frontend.torch.tracer import Tracer
from quantir.graph.numerics import integer_power
from quantir.torch_internals import common_dtype

rules = Rules("Division and powers")


@rules("aten.div.Tensor_mode", "aten.div.Scalar_mode", "aten.floor_divide", "aten.floor_divide.Scalar")
def divide(t: Tracer, x: Any, y: Any, rounding_mode: str | None = "floor") -> Tensor:
    if rounding_mode is None:
        return x / y
    dtype = common_dtype(x, y)
    x, y = as_dtype(x, dtype), as_dtype(y, dtype)
    if rounding_mode == "trunc":
        if dtype.is_floating_point:
            return (x / y).trunc()
        return t.map("divide", x, y)
    rest = x.fmod(y)
    below = ((rest != 0) & ((rest < 0) != (y < 0))).to(dtype)
    if not dtype.is_floating_point:
        return x.div(y, rounding_mode="trunc") - below
    return torch.where(y == 0, x / y, ((x - rest) / y - below).round())


@rules("aten.fmod.Tensor", "aten.fmod.Scalar")
def fmod(t: Tracer, x: Any, y: Any) -> Tensor:
    dtype = common_dtype(x, y)
    x, y = as_dtype(x, dtype), as_dtype(y, dtype)
    return t.map("remainder", x, y)


@rules("aten.remainder.Tensor", "aten.remainder.Scalar", "aten.remainder.Scalar_Tensor")
def remainder(t: Tracer, x: Any, y: Any) -> Tensor:
    rest = fmod(t, x, y)
    y = as_dtype(y, rest.dtype)
    return torch.where((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest)


@rules("aten.pow.Tensor_Scalar")
def power_of_number(t: Tracer, x: Tensor, exponent: Any) -> Tensor:
    """Eager mode has these shortcuts too, so they decide the rounding."""
    dtype = common_dtype(x, exponent)
    base = x.to(torch.float32 if dtype in HALF else dtype)
    shortcuts = {
        1: lambda: base,
        2: lambda: base * base,
        3: lambda: base * base * base,
        0.5: base.sqrt,
        -0.5: base.rsqrt,
        -1: base.reciprocal,
        -2: lambda: (base * base).reciprocal(),
    }
    if isinstance(exponent, int | float) and exponent in shortcuts:
        return shortcuts[exponent]().to(dtype)
    return power(t, x, exponent)


@rules("aten.pow.Tensor_Tensor", "aten.pow.Scalar")
def power(t: Tracer, x: Any, y: Any) -> Tensor:
    dtype = common_dtype(x, y)
    x, y = as_dtype(x, dtype), as_dtype(y, dtype)
    if dtype.is_floating_point:
        return t.map("power", x, y)
    largest = torch.iinfo(dtype).max if (known := t.fill(y)) is None else max(known, 1)
    return t.build(torch.broadcast_shapes(x.shape, y.shape), integer_power, x, y, largest.bit_length())


@rules("aten.exp2")
def exp2(t: Tracer, x: Tensor) -> Tensor:
    return torch.pow(2.0, x)


@rules("aten.ldexp.Tensor")
def ldexp(t: Tracer, x: Tensor, exponent: Tensor) -> Tensor:
    """A whole exponent is applied in three parts, since its power of two may be beyond the dtype's range."""
    if not x.is_floating_point() or (exponent.is_floating_point() and x.dtype == torch.float32):
        return x * exponent.exp2()
    if exponent.is_floating_point():
        return x * x.new_full((), 2.0).pow(exponent)
    result = x.to(compute_dtype(x.dtype))
    rest, limit = exponent.to(result.dtype), -math.log2(torch.finfo(result.dtype).tiny)
    for _ in range(3):
        part = rest.clamp(-limit, limit)
        result, rest = result * part.exp2(), rest - part
    return result.to(x.dtype)
