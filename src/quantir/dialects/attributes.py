"""Schemes and windows as dictionary attributes. Fields that have their default are left out."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from torch_mlir import ir

from quantir.arithmetic import Scheme
from quantir.errors import InvalidModelError
from quantir.shape_library import Window

# A model has few schemes, and checking one takes longer than the rest of building or reading its op.
_scheme, _overrides = lru_cache(256, typed=True)(Scheme), lru_cache(256)(Scheme.overrides)


def encode(value: Any) -> ir.Attribute:
    """A bool, int, float, string, sequence of numbers or mapping of these, as an attribute."""
    if isinstance(value, bool):
        return ir.BoolAttr.get(value)
    if isinstance(value, int):
        return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
    if isinstance(value, float):
        return ir.FloatAttr.get(ir.F64Type.get(), value)
    if isinstance(value, str):
        return ir.StringAttr.get(value)
    if isinstance(value, Mapping):
        return ir.DictAttr.get({key: encode(item) for key, item in value.items()})
    holds_floats = any(isinstance(item, float) for item in value)
    return (ir.DenseF32ArrayAttr if holds_floats else ir.DenseI64ArrayAttr).get(list(value))


def decode(attribute: ir.Attribute) -> Any:
    """The inverse of `encode`. Sequences come back as tuples."""
    if isinstance(attribute, (ir.StringAttr, ir.BoolAttr, ir.IntegerAttr, ir.FloatAttr)):
        return attribute.value
    if isinstance(attribute, (ir.DenseI64ArrayAttr, ir.DenseF32ArrayAttr)):
        return tuple(attribute)
    if isinstance(attribute, ir.DictAttr):
        return {entry.name: decode(entry.attr) for entry in (attribute[i] for i in range(len(attribute)))}
    raise InvalidModelError(f"{attribute} is not a bool, number, string, i64 or f32 array, or dictionary")


def attribute_for(field: Any, rank: int) -> ir.Attribute:
    """A field of an op whose first operand has `rank` axes."""
    if isinstance(field, Window):
        given, default = (vars(window.completed(rank - 2)) for window in (field, Window()))
        return encode({key: value for key, value in given.items() if value != default[key]})
    return encode(_overrides(field) if isinstance(field, Scheme) else field)


def field_of(op: ir.OpView, name: str) -> Any:
    """The inverse of `attribute_for`."""
    attribute = op.attributes[name]
    try:
        if not isinstance(attribute, ir.DictAttr):
            return decode(attribute)
        if "storage" in attribute or name == "scheme":
            return _scheme(**decode(attribute))
        return Window(**decode(attribute)).completed(op.operands[0].type.rank - 2)
    except (TypeError, ValueError) as error:
        raise InvalidModelError(f"{attribute} is not a {name}: {error}") from error
