"""Casts between torch-mlir's tensors and builtin ones. They vanish when the torch ops are lowered."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from torch_mlir import ir

from quantir.ir.traversal import name_of, producer
from quantir.ir.types import Shape, element_of, shape_of, tensor_type

_VTENSOR = re.compile(r"!torch\.vtensor<\[([\d?,]*)\],(.+)>")


def torch_type(shape: Sequence[object], element: ir.Type) -> ir.Type:
    """A `!torch.vtensor`, dynamic where `shape` holds no int. Signless integers become signed."""
    if isinstance(element, ir.IntegerType) and element.is_signless and element.width > 1:
        element = ir.IntegerType.get_signed(element.width)
    sizes = ",".join(str(size) if isinstance(size, int) else "?" for size in shape)
    return ir.Type.parse(f"!torch.vtensor<[{sizes}],{element}>")


def unpack(type_: ir.Type) -> tuple[Shape, ir.Type] | None:
    """The shape and element type (with its sign) of a `!torch.vtensor` that has both, or else None."""
    match = _VTENSOR.fullmatch(str(type_))
    if match is None or match[2] == "unk":
        return None
    shape = tuple(None if size == "?" else int(size) for size in match[1].split(",") if size)
    return shape, ir.Type.parse(match[2], type_.context)


def builtin_type(type_: ir.Type) -> ir.RankedTensorType:
    """The builtin tensor type that a `!torch.vtensor` lowers to."""
    unpacked = unpack(type_)
    if unpacked is None:
        raise TypeError(f"{type_} is not a tensor of known rank and dtype")
    shape, element = unpacked
    if isinstance(element, ir.IntegerType):
        element = ir.IntegerType.get_signless(element.width)
    return tensor_type(shape, element)


def to_builtin(value: ir.Value) -> ir.Value:
    """`value` as a builtin tensor. A builtin tensor passes through, and a cast from one is undone."""
    if isinstance(value.type, ir.RankedTensorType):
        return value
    if isinstance(value, ir.OpResult) and value.owner.name == "torch_c.from_builtin_tensor":
        return value.owner.operands[0]
    return ir.Operation.create("torch_c.to_builtin_tensor", [builtin_type(value.type)], [value]).result


def from_builtin(value: ir.Value, type_: ir.Type | None = None) -> ir.Value:
    """A builtin tensor as a torch tensor: a signed one, or of `type_`, which may know other sizes."""
    type_ = type_ or torch_type(shape_of(value), element_of(value))
    if value.type != (expected := builtin_type(type_)):
        value = ir.Operation.create("tensor.cast", [expected], [value]).result
    return ir.Operation.create("torch_c.from_builtin_tensor", [type_], [value]).result


UNKNOWN = object()
"""What `torch_constant` returns for a value that is computed at run time."""


def torch_constant(value: ir.Value) -> Any:
    """A constant torch number, bool, string, None or list of these, or else `UNKNOWN`."""
    op = producer(value)
    name = "" if op is None else name_of(op)
    if op is None or not name.startswith(("torch.constant.", "torch.prim.ListConstruct")):
        return UNKNOWN
    if name == "torch.prim.ListConstruct":
        items = [torch_constant(item) for item in op.operands]
        return UNKNOWN if UNKNOWN in items else items
    return None if name == "torch.constant.none" else op.attributes["value"].value
