"""What an op's schema says about its arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch_mlir.extras import fx_importer

from quantir.errors import UnsupportedError
from quantir.torch_internals import OpOverload, schema

_ENUMERATIONS = {
    "ScalarType": fx_importer.TORCH_DTYPE_TO_INT,
    "MemoryFormat": fx_importer.TORCH_MEMORY_FORMAT_TO_INT,
    "Layout": fx_importer.TORCH_LAYOUT_TO_INT,
}


class ImpureError(UnsupportedError):
    """The program must go through `functionalize`, which most are spared because it is slow."""


def decoded(parameter: Any, value: Any) -> Any:
    """Schemas and the torch dialect give dtypes, layouts and memory formats as C++ numbers them."""
    numbers = _ENUMERATIONS.get(str(parameter.real_type).removeprefix("Optional[").removesuffix("]"))
    return {n: member for member, n in numbers.items()}[value] if numbers and value is not None else value


@functools.cache
def _parameters(op: OpOverload) -> list[tuple[str, bool, Any]]:
    return [(p.name, p.kwarg_only, decoded(p, p.default_value)) for p in schema(op).arguments]


def keywords(op: OpOverload) -> list[str]:
    """The names of the op's arguments. A tensor that comes first is `x`, whatever the schema calls it."""
    return [p.name if i or str(p.type) != "Tensor" else "x" for i, p in enumerate(schema(op).arguments)]


def bind(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """All of the op's arguments in the order of its schema, defaults included."""
    rest = _parameters(op)[len(args) :]
    bound = [*args, *(kwargs.get(name, default) for name, _, default in rest)]
    return [_normalized(value) for value in bound]


def _normalized(argument: Any) -> Any:
    """A model that was exported on another device is imported all the same."""
    if isinstance(argument, torch.device):
        return torch.device("cpu")
    return list(argument) if isinstance(argument, list | tuple) else argument


def split(op: OpOverload, arguments: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    """The inverse of `bind`. Keywords that have their default are left out, as the dispatcher leaves them."""
    pairs = list(zip(_parameters(op), arguments, strict=True))
    args = [value for (_, by_name, _), value in pairs if not by_name]
    return args, {
        name: value for (name, by_name, default), value in pairs if by_name and value is not default
    }


@functools.cache
def is_view(op: OpOverload) -> bool:
    """Whether the result may share memory with the first argument."""
    first = schema(op).arguments[0] if schema(op).arguments else None
    may_pass_through = op is torch.ops.aten.dropout.default
    return may_pass_through or bool(first and first.alias_info and not first.alias_info.is_write)


@functools.cache
def writes_first_argument(op: OpOverload) -> bool:
    return any(p.alias_info and p.alias_info.is_write for p in schema(op).arguments[:1])


@functools.cache
def functional_form(op: OpOverload) -> OpOverload:
    """The op that returns what the in-place `op` writes."""
    name = op.overloadpacket.__name__
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    wanted = [str(p.type) for p in schema(op).arguments]
    if packet is not None and torch.Tag.inplace_view not in op.tags:
        for overload in (getattr(packet, each) for each in packet.overloads()):
            if (
                not schema(overload).is_mutable
                and [str(p.type) for p in schema(overload).arguments] == wanted
            ):
                return overload
    if torch.Tag.nondeterministic_seeded in op.tags:
        raise ImpureError("it draws random numbers")
    raise ImpureError(f"{op} works in place, and has no functional form")


def leaves_of(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves_of(item)
    else:
        yield value


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Over an op's arguments or results. These nest only in lists, so this beats a pytree map."""
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value) if isinstance(value, Tensor) else value
