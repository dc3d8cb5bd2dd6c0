"""Builders for scalar arithmetic. Where an op takes two operands, the second may be a Python number."""

from __future__ import annotations

from typing import TypeAlias

from torch_mlir import ir
from torch_mlir.dialects import arith

from quantir.ir.builders import scalar
from quantir.ir.types import is_float

Operand: TypeAlias = ir.Value | float

_FLOAT_PREDICATES = {str(predicate): predicate for predicate in arith.CmpFPredicate}


def like(operand: Operand, other: ir.Value) -> ir.Value:
    """A Python number as a constant of `other`'s type. A value passes through."""
    return operand if isinstance(operand, ir.Value) else scalar(operand, other.type)


def add(a: ir.Value, b: Operand) -> ir.Value:
    return (arith.addf if is_float(a) else arith.addi)(a, like(b, a))


def subtract(a: ir.Value, b: Operand) -> ir.Value:
    return (arith.subf if is_float(a) else arith.subi)(a, like(b, a))


def multiply(a: ir.Value, b: Operand) -> ir.Value:
    return (arith.mulf if is_float(a) else arith.muli)(a, like(b, a))


def mask(a: ir.Value, bits: Operand) -> ir.Value:
    return arith.andi(a, like(bits, a))


def shift_left(a: ir.Value, count: Operand) -> ir.Value:
    return arith.shli(a, like(count, a))


def shift_right(a: ir.Value, count: Operand) -> ir.Value:
    """A logical shift."""
    return arith.shrui(a, like(count, a))


def compare(predicate: str, a: ir.Value, b: Operand) -> ir.Value:
    """`predicate` is spelled as in IR: "olt" or "uno" for floats, "slt" or "eq" for integers."""
    if is_float(a):
        return arith.cmpf(_FLOAT_PREDICATES[predicate], a, like(b, a))
    return arith.cmpi(getattr(arith.CmpIPredicate, predicate), a, like(b, a))


def is_nan(a: ir.Value) -> ir.Value:
    return compare("uno", a, a)


def select(condition: ir.Value, a: Operand, b: Operand) -> ir.Value:
    """At least one of `a` and `b` is a value."""
    typed = a if isinstance(a, ir.Value) else b
    return arith.select(condition, like(a, typed), like(b, typed))


def clamp(a: ir.Value, low: float, high: float) -> ir.Value:
    """Limit a float, letting NaN through. An infinite bound costs nothing."""
    if low > -float("inf"):
        a = select(compare("olt", a, low), low, a)
    if high < float("inf"):
        a = select(compare("ogt", a, high), high, a)
    return a


def convert(value: ir.Value, to: ir.Type, *, signed: bool = True) -> ir.Value:
    """Convert as C does. `signed` says how to read an integer `value`; a float becomes a signed integer."""
    source = value.type
    if source == to:
        return value
    if isinstance(source, ir.IndexType) or isinstance(to, ir.IndexType):
        wide = ir.IntegerType.get_signless(64)
        if isinstance(to, ir.IndexType):
            return arith.index_cast(to, convert(value, wide, signed=signed))
        return convert(arith.index_cast(wide, value), to)
    f32 = ir.F32Type.get()
    if f32 not in (source, to) and any(is_float(t) and t.width < 32 for t in (source, to)):
        return convert(convert(value, f32, signed=signed), to)  # As PyTorch and ml_dtypes do.
    signed = signed and source.width > 1
    if is_float(source) and is_float(to):
        return (arith.extf if source.width < to.width else arith.truncf)(to, value)
    if is_float(source):
        return arith.fptosi(to, value)
    if is_float(to):
        return (arith.sitofp if signed else arith.uitofp)(to, value)
    if source.width > to.width:
        return arith.trunci(to, value)
    return (arith.extsi if signed else arith.extui)(to, value)
