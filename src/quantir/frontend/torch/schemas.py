"""What an op's schema says about its arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch_mlir.extras.fx_importer import TORCH_DTYPE_TO_INT

from quantir.errors import UnsupportedError
from quantir.torch_internals import OpOverload, schema

_DTYPES = {number: dtype for dtype, number in TORCH_DTYPE_TO_INT.items()}


@functools.cache
def _parameters(op: OpOverload) -> list[tuple[str, bool, Any]]:
    return [(p.name, p.kwarg_only, _default(p)) for p in schema(op).arguments]


def _default(parameter: Any) -> Any:
    """Schemas give dtypes and memory formats as the numbers of C++ enumerations."""
    value, kind = parameter.default_value, str(parameter.real_type)
    if isinstance(value, int) and "ScalarType" in kind:
        return _DTYPES[value]
    return torch.contiguous_format if isinstance(value, int) and "MemoryFormat" in kind else value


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
        raise UnsupportedError("it draws random numbers")
    raise UnsupportedError(f"{op} works in place, and has no functional form")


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
