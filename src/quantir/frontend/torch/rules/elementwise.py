"""Elementwise ops. Type promotion is made explicit here, so torch-mlir sees operands of one dtype."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes
from torch_mlir import ir
from torch_mlir.dialects import arith

from quantir.frontend.torch.dtypes import CARRIERS, FLOAT8, HALF
from quantir.frontend.torch.rules.table import Rules, aten_op
from quantir.frontend.torch.symbols import SYMBOLIC
from quantir.frontend.torch.tracer import Tracer
from quantir.ir import builders
from quantir.ir.types import element_of

aten = torch.ops.aten
rules = Rules("Elementwise")


def _common(*operands: Any) -> torch.dtype:
    return elementwise_dtypes(*operands, type_promotion_kind=ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT)[1]


def _as(operand: Any, dtype: torch.dtype) -> Tensor:
    """A tensor or number as a tensor of `dtype`, or of one that torch-mlir knows and that holds it."""
    if not isinstance(operand, Tensor):
        operand = torch.scalar_tensor(operand, dtype=dtype)
    elif operand.dtype != dtype:
        operand = operand.to(dtype)
    return operand.to(torch.float32 if dtype in FLOAT8 else torch.int64) if dtype in CARRIERS else operand


def _on_tensors(op: OpOverload) -> OpOverload:
    """The overload of a binary op that takes two tensors."""
    packet = op.overloadpacket
    return next(getattr(packet, n) for n in ("Tensor", "Tensor_Tensor", "default") if n in packet.overloads())


@rules.each("exp expm1 log log1p log2 log10 sqrt rsqrt sigmoid erf tanh")
@rules.each("sin cos tan asin acos atan sinh cosh asinh acosh atanh")
def real_function(op: OpOverload, t: Tracer, x: Tensor) -> Tensor:
    return t.emit(op, x if x.is_floating_point() else x.to(torch.get_default_dtype()))


@rules("aten.reciprocal")
def reciprocal(t: Tracer, x: Tensor) -> Tensor:
    """torch-mlir's own asserts that no element is zero."""
    return torch.div(torch.scalar_tensor(1, dtype=x.dtype), x)


@rules.each("floor ceil round trunc")
def rounding(op: OpOverload, t: Tracer, x: Tensor) -> Tensor:
    if not x.is_floating_point():
        return x
    return torch.where(x < 0, x.ceil(), x.floor()) if op is aten.trunc.default else t.emit(op, x)


@rules.each("abs neg relu bitwise_not")
def unary(op: OpOverload, t: Tracer, x: Tensor) -> Tensor:
    if x.dtype == torch.bool:
        return x.logical_not() if op is aten.bitwise_not.default else x
    return t.emit(op, _as(x, x.dtype)).to(x.dtype)


@rules("aten.sign", "aten.sgn")
def sign(t: Tracer, x: Tensor) -> Tensor:
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@rules("aten.signbit")
def signbit(t: Tracer, x: Tensor) -> Tensor:
    return x.double().view(torch.int64) < 0 if x.dtype == torch.float64 else x.float().view(torch.int32) < 0


@rules("aten.gelu")
def gelu(t: Tracer, x: Tensor, approximation: str) -> Tensor:
    return t.emit(aten.gelu.default, x.float() if x.dtype in HALF else x, approximation).to(x.dtype)


@rules("aten.isnan")
def isnan(t: Tracer, x: Tensor) -> Tensor:
    return x != x


@rules.each("add.Tensor add.Scalar sub.Tensor sub.Scalar")
def add(op: OpOverload, t: Tracer, x: Any, y: Any, alpha: Any) -> Tensor:
    dtype = _common(x, y)
    if dtype == torch.bool:
        return _as(x, dtype) | (_as(y, dtype) & bool(alpha))
    scaled = isinstance(alpha, (Tensor, *SYMBOLIC)) or alpha != 1
    wide = torch.float32 if dtype in HALF and scaled else dtype
    x, y = _as(_as(x, dtype), wide), _as(_as(y, dtype), wide)
    return t.emit(_on_tensors(op), x, y * alpha if scaled else y).to(dtype)


@rules.each("mul.Tensor mul.Scalar div.Tensor div.Scalar")
def multiply(op: OpOverload, t: Tracer, x: Any, y: Any) -> Tensor:
    """A half tensor is scaled by a number without rounding that number to half precision first."""
    dtype = _common(x, y)
    if op.overloadpacket is aten.div and not dtype.is_floating_point:
        dtype = torch.get_default_dtype()
    if dtype == torch.bool:
        return _as(x, dtype) & _as(y, dtype)
    by_number = not isinstance(y, Tensor) or (y.ndim == 0 and y.dtype != dtype)
    wide = torch.float32 if dtype in HALF and by_number else dtype
    return t.emit(_on_tensors(op), _as(_as(x, dtype), wide), _as(y, wide)).to(dtype)


@rules("aten.div.Tensor_mode", "aten.div.Scalar_mode")
def divide(t: Tracer, x: Any, y: Any, rounding_mode: str | None) -> Tensor:
    if rounding_mode is None:
        return x / y
    dtype = _common(x, y)
    x, y = _as(x, dtype), _as(y, dtype)
    if rounding_mode == "trunc":
        return (x / y).trunc() if dtype.is_floating_point else t.emit(aten.div.Tensor_mode, x, y, "trunc")
    rest = x.fmod(y)
    below = ((rest != 0) & ((rest < 0) != (y < 0))).to(dtype)
    if not dtype.is_floating_point:
        return x.div(y, rounding_mode="trunc") - below
    return torch.where(y == 0, x / y, ((x - rest) / y - below).round())


@rules("aten.floor_divide", "aten.floor_divide.Scalar")
def floor_divide(t: Tracer, x: Any, y: Any) -> Tensor:
    return divide(t, x, y, "floor")


@rules("aten.fmod.Tensor", "aten.fmod.Scalar")
def fmod(t: Tracer, x: Any, y: Any) -> Tensor:
    dtype = _common(x, y)
    x, y = _as(x, dtype), _as(y, dtype)
    if not dtype.is_floating_point:
        return x - x.div(y, rounding_mode="trunc") * y
    # Float64 holds the product exactly, for any quotient that float32 could tell from its neighbours.
    x, y = x.double(), y.double()
    return torch.where(y.isinf() & x.isfinite(), x, x - (x / y).trunc() * y).to(dtype)


@rules("aten.remainder.Tensor", "aten.remainder.Scalar", "aten.remainder.Scalar_Tensor")
def remainder(t: Tracer, x: Any, y: Any) -> Tensor:
    rest = fmod(t, x, y)
    y = _as(y, rest.dtype)
    return torch.where((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest)


@rules("aten.pow.Tensor_Scalar")
def power_of_number(t: Tracer, x: Tensor, exponent: Any) -> Tensor:
    """Eager mode has these shortcuts too, so they decide the rounding."""
    dtype = _common(x, exponent)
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
    dtype = _common(x, y)
    x, y = _as(x, dtype), _as(y, dtype)
    if dtype.is_floating_point:
        return t.emit(aten.pow.Tensor_Tensor, x, y)
    # By squaring. Past 63, only a base of 0, 1 or -1 does not overflow.
    exponent, result = torch.where(y.abs() > 63, 62 + (y & 1), y.abs()), torch.ones((), dtype=dtype)
    square = x
    for bit in range(6):
        result, square = torch.where(exponent & (1 << bit) != 0, result * square, result), square * square
    return torch.where((y < 0) & (x.abs() != 1), 0, result)


@rules("aten.exp2")
def exp2(t: Tracer, x: Tensor) -> Tensor:
    return torch.pow(2.0, x)


@rules.each("maximum minimum")
def extreme(op: OpOverload, t: Tracer, x: Tensor, y: Tensor) -> Tensor:
    """torch-mlir's own form loses NaN. Against a number that is not NaN, one comparison keeps it."""
    dtype, is_maximum = _common(x, y), op is aten.maximum.default
    if not dtype.is_floating_point or dtype in FLOAT8:
        return binary(op, t, x, y)
    x, y = _as(x, dtype).expand(torch.broadcast_shapes(x.shape, y.shape)), _as(y, dtype)
    bound = t.fill(y)

    def choose(element: ir.Value, other: ir.Value | None = None) -> ir.Value:
        if other is not None:
            return (arith.maximumf if is_maximum else arith.minimumf)(element, other)
        other = builders.scalar(bound, element.type)
        beyond = arith.cmpf(
            arith.CmpFPredicate.OLT if is_maximum else arith.CmpFPredicate.OGT, element, other
        )
        return arith.select(beyond, other, element)

    operands = [t.builtin(operand) for operand in ((x, y) if bound is None else (x,))]
    return t.traced(builders.elementwise(operands, element_of(operands[0]), choose), x.shape, dtype)


@rules.each("atan2")
@rules.each("bitwise_and.Tensor bitwise_and.Scalar bitwise_or.Tensor bitwise_or.Scalar")
@rules.each("bitwise_xor.Tensor bitwise_xor.Scalar bitwise_left_shift.Tensor bitwise_right_shift.Tensor")
@rules.each("bitwise_left_shift.Tensor_Scalar bitwise_right_shift.Tensor_Scalar")
def binary(op: OpOverload, t: Tracer, x: Any, y: Any) -> Tensor:
    dtype = _common(x, y)
    if op is aten.atan2.default and not dtype.is_floating_point:
        dtype = torch.get_default_dtype()
    if dtype == torch.bool and op in (aten.maximum.default, aten.minimum.default):
        return x | y if op is aten.maximum.default else x & y
    return t.emit(_on_tensors(op), _as(x, dtype), _as(y, dtype)).to(dtype)


@rules.each("__lshift__.Tensor __lshift__.Scalar __rshift__.Tensor __rshift__.Scalar")
def shift(op: OpOverload, t: Tracer, x: Tensor, y: Any) -> Tensor:
    return binary(
        aten_op(f"aten.bitwise_{'left' if 'lshift' in op.name() else 'right'}_shift.Tensor"), t, x, y
    )


@rules.each(" ".join(f"{name}.Tensor {name}.Scalar" for name in ("eq", "ne", "lt", "le", "gt", "ge")))
def compare(op: OpOverload, t: Tracer, x: Any, y: Any) -> Tensor:
    dtype = _common(x, y)
    dtype = torch.int8 if dtype == torch.bool else dtype
    x, y = _as(x, dtype), _as(y, dtype)
    if op.overloadpacket in (aten.eq, aten.le, aten.ge) and t.value(x) == t.value(y):
        return ~(x != y)  # torch-mlir would fold the comparison to true, which it is not for NaN.
    return t.emit(_on_tensors(op), x, y)


@rules.each("logical_and logical_or logical_xor logical_not")
def logical(op: OpOverload, t: Tracer, *operands: Tensor) -> Tensor:
    return t.emit(op, *(operand.bool() for operand in operands))


@rules("aten.where.self", "aten.where.Scalar", "aten.where.ScalarSelf", "aten.where.ScalarOther")
def where(t: Tracer, condition: Tensor, x: Any, y: Any) -> Tensor:
    dtype = _common(x, y)
    return t.emit(aten.where.self, condition.bool(), _as(x, dtype), _as(y, dtype)).to(dtype)


@rules("aten.masked_fill.Scalar", "aten.masked_fill.Tensor")
def masked_fill(t: Tracer, x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return where(t, mask, _as(value, x.dtype), _as(x, x.dtype)).to(x.dtype)


@rules("aten.clamp", "aten.clamp.Tensor", "aten.hardtanh")
def clamp(t: Tracer, x: Tensor, low: Any, high: Any) -> Tensor:
    dtype = _common(x, *(bound for bound in (low, high) if bound is not None))
    x = _as(x, dtype)
    if not dtype.is_floating_point and dtype != torch.bool:
        limits = torch.iinfo(dtype)
        low = None if isinstance(low, int) and low <= limits.min else low
        high = None if isinstance(high, int) and high >= limits.max else high
    x = x if low is None else torch.maximum(x, _as(low, dtype))
    return (x if high is None else torch.minimum(x, _as(high, dtype))).to(dtype)


@rules("aten.clamp_min", "aten.clamp_min.Tensor")
def clamp_min(t: Tracer, x: Tensor, low: Any) -> Tensor:
    return clamp(t, x, low, None)


@rules("aten.clamp_max", "aten.clamp_max.Tensor")
def clamp_max(t: Tracer, x: Tensor, high: Any) -> Tensor:
    return clamp(t, x, None, high)


@rules.each("fmax fmin")
def extreme_without_nan(op: OpOverload, t: Tracer, x: Tensor, y: Tensor) -> Tensor:
    return torch.where(y.isnan() | (x >= y if op is aten.fmax.default else x <= y), x, y)


@rules("aten.isin.Tensor_Tensor")
def isin(t: Tracer, x: Tensor, members: Tensor, _unique: bool, invert: bool) -> Tensor:
    return (x[..., None] == members.reshape(-1)).any(-1) != invert


@rules("aten.hypot")
def hypot(t: Tracer, x: Tensor, y: Tensor) -> Tensor:
    length = (x.double().square() + y.double().square()).sqrt()
    return torch.where(x.isinf() | y.isinf(), torch.inf, length).to(_common(x, y))


@rules("aten.erfc")
def erfc(t: Tracer, x: Tensor) -> Tensor:
    return (1 - x.double().erf()).to(x.dtype if x.is_floating_point() else torch.float32)
