"""Schemes and windows as dictionary attributes. Fields that have their default are left out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from torch_mlir import ir

from quantir.arithmetic import Scheme
from quantir.errors import InvalidModelError
from quantir.shape_library import Window


def encode(value: Any) -> ir.Attribute:
    """A bool, int, float, string, sequence of ints or mapping of these, as an attribute."""
    if isinstance(value, bool):
        return ir.BoolAttr.get(value)
    if isinstance(value, int):
        return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
    if isinstance(value, float):
        return ir.FloatAttr.get(ir.F32Type.get(), value)
    if isinstance(value, str):
        return ir.StringAttr.get(value)
    if isinstance(value, Mapping):
        return ir.DictAttr.get({key: encode(item) for key, item in value.items()})
    return ir.DenseI64ArrayAttr.get(list(value))


def decode(attribute: ir.Attribute) -> Any:
    """The inverse of `encode`. Sequences come back as tuples."""
    if isinstance(attribute, ir.DictAttr):
        return {entry.name: decode(entry.attr) for entry in (attribute[i] for i in range(len(attribute)))}
    if isinstance(attribute, ir.DenseI64ArrayAttr):
        return tuple(attribute)
    if isinstance(attribute, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr | ir.StringAttr):
        return attribute.value
    raise InvalidModelError(f"{attribute} is not a bool, number, string, i64 array or dictionary")


def scheme_attribute(scheme: Scheme) -> ir.Attribute:
    return encode(scheme.overrides())


def window_attribute(window: Window, rank: int) -> ir.Attribute:
    default = asdict(Window().completed(rank))
    return encode(
        {key: value for key, value in asdict(window.completed(rank)).items() if value != default[key]}
    )


def scheme_from(attribute: ir.Attribute) -> Scheme:
    try:
        return Scheme(**decode(attribute))
    except (TypeError, ValueError) as error:
        raise InvalidModelError(f"{attribute} is not a scheme: {error}") from error


def window_from(attribute: ir.Attribute, rank: int) -> Window:
    try:
        return Window(**decode(attribute)).completed(rank)
    except TypeError as error:
        raise InvalidModelError(f"{attribute} is not a window: {error}") from error
