"""Elementwise ops."""

from __future__ import annotations

from math import log2
from typing import Any

import torch
from torch import Tensor

from quantir.frontend.torch.dtypes import HALF, SIGNED, as_dtype, as_real, compute_dtype
from quantir.frontend.torch.rules.table import Rules
from quantir.frontend.torch.symbols import SYMBOLIC
from quantir.frontend.torch.tracer import Tracer
from quantir.torch_internals import OpOverload, common_dtype

aten = torch.ops.aten
rules = Rules("Elementwise")


_FUNCTIONS = {
    **{"eq": "equal", "ne": "not_equal"},
    **{"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
    **{f"{kind}_{name}": name for kind in ("bitwise", "logical") for name in ("and", "or", "xor", "not")},
    **dict.fromkeys(("__lshift__", "bitwise_left_shift"), "shift_left"),
    **dict.fromkeys(("__rshift__", "bitwise_right_shift"), "shift_right"),
    **{"sub": "subtract", "mul": "multiply", "div": "divide", "neg": "negative"},
}


def _function(op: OpOverload) -> str:
    """The graph's name for what an op computes."""
    name = op.overloadpacket.__name__
    return _FUNCTIONS.get(name, name)


@rules.each("exp expm1 log log1p log2 log10 sqrt rsqrt sigmoid erf erfc tanh")
@rules.each("sin cos tan asin acos atan sinh cosh asinh acosh atanh")
def real_function(op: OpOverload, t: Tracer, x: Tensor) -> Tensor:
    return t.map(_function(op), as_real(x))


@rules("aten.reciprocal")
def reciprocal(t: Tracer, x: Tensor) -> Tensor:
    return torch.div(torch.scalar_tensor(1, dtype=x.dtype), x)


@rules.each("floor ceil round trunc")
def rounding(op: OpOverload, t: Tracer, x: Tensor) -> Tensor:
    if not x.is_floating_point():
        return x
    return torch.where(x < 0, x.ceil(), x.floor()) if op is aten.trunc.default else t.map(_function(op), x)


@rules.each("abs neg relu bitwise_not")
def unary(op: OpOverload, t: Tracer, x: Tensor) -> Tensor:
    if x.dtype == torch.bool and op is not aten.bitwise_not.default:
        return x
    return (
        x.clamp(min=0) if op is aten.relu.default else t.map(_function(op), as_dtype(x, x.dtype)).to(x.dtype)
    )


@rules("aten.sign", "aten.sgn")
def sign(t: Tracer, x: Tensor) -> Tensor:
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@rules("aten.angle")
def angle(t: Tracer, x: Tensor) -> Tensor:
    x = as_real(x)
    return torch.where(x.isnan(), x, (x < 0).to(x.dtype) * torch.pi)


@rules("aten.signbit")
def signbit(t: Tracer, x: Tensor) -> Tensor:
    return x.double().view(torch.int64) < 0 if x.dtype == torch.float64 else x.float().view(torch.int32) < 0


@rules("aten.gelu")
def gelu(t: Tracer, x: Tensor, approximation: str) -> Tensor:
    return t.map("gelu_tanh" if approximation == "tanh" else "gelu", x)


@rules("aten.isnan")
def isnan(t: Tracer, x: Tensor) -> Tensor:
    return x != x


@rules.each("add sub", "Tensor Scalar")
def add(op: OpOverload, t: Tracer, x: Any, y: Any, alpha: Any) -> Tensor:
    dtype = common_dtype(x, y)
    if dtype == torch.bool:
        return as_dtype(x, dtype) | (as_dtype(y, dtype) & bool(alpha))
    scaled = isinstance(alpha, (Tensor, *SYMBOLIC)) or alpha != 1
    wide = torch.float32 if dtype in HALF and scaled else dtype
    x, y = as_dtype(as_dtype(x, dtype), wide), as_dtype(as_dtype(y, dtype), wide)
    return t.map(_function(op), x, y * alpha if scaled else y).to(dtype)


@rules.each("mul div", "Tensor Scalar")
def multiply(op: OpOverload, t: Tracer, x: Any, y: Any) -> Tensor:
    """A half tensor is scaled by a number without rounding that number to half precision first."""
    dtype = common_dtype(x, y)
    if op.overloadpacket is aten.div and not dtype.is_floating_point:
        dtype = torch.get_default_dtype()
    by_number = not isinstance(y, Tensor) or (y.ndim == 0 and y.dtype != dtype)
    wide = torch.float32 if dtype in HALF and by_number else dtype
    return t.map(_function(op), as_dtype(as_dtype(x, dtype), wide), as_dtype(y, wide)).to(dtype)


@rules.each("atan2 maximum minimum")
@rules.each("bitwise_and bitwise_or bitwise_xor __lshift__ __rshift__", "Tensor Scalar")
@rules.each("bitwise_left_shift bitwise_right_shift", "Tensor Tensor_Scalar Scalar_Tensor")
@rules.each("eq ne lt le gt ge", "Tensor Scalar")
def binary(op: OpOverload, t: Tracer, x: Any, y: Any) -> Tensor:
    dtype = common_dtype(x, y)
    if op is aten.atan2.default and not dtype.is_floating_point:
        dtype = torch.get_default_dtype()
    result = t.map(_function(op), as_dtype(x, dtype), as_dtype(y, dtype))
    return result if result.dtype == torch.bool else result.to(dtype)


@rules.each("logical_and logical_or logical_xor logical_not")
def logical(op: OpOverload, t: Tracer, *operands: Tensor) -> Tensor:
    return t.map(_function(op), *(operand.bool() for operand in operands))


@rules("aten.where.self", "aten.where.Scalar", "aten.where.ScalarSelf", "aten.where.ScalarOther")
def where(t: Tracer, condition: Tensor, x: Any, y: Any) -> Tensor:
    dtype = common_dtype(x, y)
    return t.map("where", condition.bool(), as_dtype(x, dtype), as_dtype(y, dtype)).to(dtype)


@rules("aten.masked_fill.Scalar", "aten.masked_fill.Tensor")
def masked_fill(t: Tracer, x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return where(t, mask, as_dtype(value, x.dtype), as_dtype(x, x.dtype)).to(x.dtype)


@rules.by_keyword("aten.clamp", "aten.clamp_min", "aten.clamp_max")
@rules.by_keyword("aten.clamp.Tensor", "aten.clamp_min.Tensor", "aten.clamp_max.Tensor")
def clamp(t: Tracer, x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    dtype = common_dtype(x, *(bound for bound in (min, max) if bound is not None))
    x = as_dtype(x, dtype)
    if not dtype.is_floating_point and dtype != torch.bool:
        limits = torch.iinfo(dtype)
        min = None if isinstance(min, int) and min <= limits.min else min
        max = None if isinstance(max, int) and max >= limits.max else max
    x = x if min is None else torch.maximum(x, as_dtype(min, dtype))
    return (x if max is None else torch.minimum(x, as_dtype(max, dtype))).to(dtype)


@rules("aten.hardtanh")
def hardtanh(t: Tracer, x: Tensor, *bounds: Any) -> Tensor:
    """Unlike `clamp`, it keeps an integer dtype."""
    return clamp(t, x, *(bounds if x.is_floating_point() else map(int, bounds)))


@rules.each("fmax fmin")
def extreme_without_nan(op: OpOverload, t: Tracer, x: Tensor, y: Tensor) -> Tensor:
    return torch.where(y.isnan() | (x >= y if op is aten.fmax.default else x <= y), x, y)


@rules("aten.hypot")
def hypot(t: Tracer, x: Tensor, y: Tensor) -> Tensor:
    """Where the squares could overflow or vanish, both are first scaled by a power of two."""
    dtype = common_dtype(x, y)
    x, y = (each.to(compute_dtype(dtype)).abs() for each in (x, y))
    limit = 2.0 ** (log2(torch.finfo(x.dtype).max) // 3)
    large, one = torch.maximum(x, y), x.new_ones(())
    scale = torch.where(large > limit, one / limit**2, torch.where(large < 1 / limit, one * limit**2, one))
    length = ((x * scale).square() + (y * scale).square()).sqrt() / scale
    return torch.where(x.isinf() | y.isinf(), torch.inf, length).to(dtype)


@rules("aten.threshold_backward")
def threshold_backward(t: Tracer, gradient: Tensor, x: Tensor, threshold: Any) -> Tensor:
    """Its decomposition does not promote."""
    dtype = common_dtype(gradient, x)
    return torch.where(as_dtype(x, dtype) <= as_dtype(threshold, dtype), 0, as_dtype(gradient, dtype))


@rules("aten.frexp.Tensor")
def frexp(t: Tracer, x: Tensor) -> tuple[Tensor, Tensor]:
    """From the bits of the number, after a subnormal one is scaled up."""
    wide = x.to(compute_dtype(x.dtype))
    limits, whole = torch.finfo(wide.dtype), SIGNED[wide.itemsize]
    digits, bias = (round(-log2(limit)) for limit in (limits.eps, limits.tiny))
    is_small, field = wide.abs() < limits.tiny, (2 * bias + 3) << digits
    bits = torch.where(is_small, wide / limits.eps, wide).view(whole)
    exponent = ((bits & field) >> digits) - bias - is_small * digits
    mantissa = (bits & ~field | bias << digits).view(wide.dtype)
    is_regular = wide.isfinite() & (wide != 0)
    return torch.where(is_regular, mantissa, wide).to(x.dtype), torch.where(is_regular, exponent, 0).int()


@rules("aten.nextafter")
def nextafter(t: Tracer, x: Tensor, y: Tensor) -> Tensor:
    dtype = common_dtype(x, y)
    x, y, whole = x.to(dtype), y.to(dtype), SIGNED[dtype.itemsize]
    step = torch.where((y > x) == (x > 0), 1, -1).to(whole)
    least = y.view(whole) & torch.iinfo(whole).min | 1
    moved = torch.where(x == 0, least, x.view(whole) + step).view(dtype)
    return torch.where(x.isnan() | y.isnan(), torch.nan, torch.where(x == y, y, moved))
