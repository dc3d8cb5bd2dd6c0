"""IREE's virtual machine keeps only 32 bits of a scalar that one of its functions passes to another.

So a wider scalar crosses as two words, the low one first.
"""

from __future__ import annotations

from collections.abc import Iterable

from torch_mlir import ir
from torch_mlir.dialects import arith

from quantir.ir.scalars import convert, shift_left, shift_right

_BITS = 32


def _integer(bits: int) -> ir.Type:
    return ir.IntegerType.get_signless(bits)


def _is_wide(type_: ir.Type) -> bool:
    return type_ in (_integer(2 * _BITS), ir.IndexType.get(), ir.F64Type.get())


def word_types(types: Iterable[ir.Type]) -> list[ir.Type]:
    return [word for type_ in types for word in ([_integer(_BITS)] * 2 if _is_wide(type_) else [type_])]


def _recast(value: ir.Value, type_: ir.Type) -> ir.Value:
    return arith.bitcast(type_, value) if ir.F64Type.get() in (value.type, type_) else convert(value, type_)


def _split(value: ir.Value) -> list[ir.Value]:
    whole = _recast(value, _integer(2 * _BITS))
    return [convert(part, _integer(_BITS)) for part in (whole, shift_right(whole, _BITS))]


def _joined(low: ir.Value, high: ir.Value, type_: ir.Type) -> ir.Value:
    low, high = (convert(word, _integer(2 * _BITS), signed=False) for word in (low, high))
    return _recast(arith.ori(low, shift_left(high, _BITS)), type_)


def to_words(values: Iterable[ir.Value]) -> list[ir.Value]:
    return [word for value in values for word in (_split(value) if _is_wide(value.type) else [value])]


def from_words(words: Iterable[ir.Value], types: Iterable[ir.Type]) -> list[ir.Value]:
    rest = iter(words)
    return [_joined(next(rest), next(rest), type_) if _is_wide(type_) else next(rest) for type_ in types]
