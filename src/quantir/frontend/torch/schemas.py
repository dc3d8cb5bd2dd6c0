"""What an op's schema says about its arguments."""

from __future__ import annotations

import functools
import keyword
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
    """The names of the op's arguments. A tensor that comes first is `x`, and `from` is `from_`."""
    names = [p.name if i or str(p.type) != "Tensor" else "x" for i, p in enumerate(schema(op).arguments)]
    return [f"{name}_" if keyword.iskeyword(name) else name for name in names]


@functools.cache
def size_positions(op: OpOverload) -> frozenset[int]:
    """The arguments that are sizes, or decide them. The index of `select` and the shifts of `roll` do not."""
    aten, parameters = torch.ops.aten, enumerate(schema(op).arguments)
    if op.overloadpacket in (aten.select, aten.roll):
        return frozenset()
    kinds = ("int", "number") if op.overloadpacket is aten.arange else ("int",)
    return frozenset(at for at, p in parameters if any(kind in str(p.type) for kind in kinds))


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


def has_generator(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether a random op is given a `torch.Generator`."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    return dict(zip(keywords(op), bind(op, args, kwargs), strict=True)).get("generator") is not None


def updates_statistics(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether it is a normalization that writes to its running statistics, which its schema does not say."""
    aten = torch.ops.aten
    if op.overloadpacket not in (aten.batch_norm, aten.native_batch_norm, aten.instance_norm):
        return False
    mean, _variance, from_input = bind(op, args, kwargs)[3:6]
    return bool(from_input) and mean is not None


@functools.cache
def functional_form(op: OpOverload) -> OpOverload:
    """The op that returns what the in-place `op` writes."""
    name = op.overloadpacket.__name__
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    namespace = getattr(torch.ops, op.namespace)
    packet = getattr(namespace, f"{name}_functional" if name == "normal" else name, None)
    wanted = [str(p.type) for p in schema(op).arguments]
    if packet is not None and torch.Tag.inplace_view not in op.tags:
        for overload in (getattr(packet, each) for each in packet.overloads()):
            if (
                not schema(overload).is_mutable
                and [str(p.type) for p in schema(overload).arguments] == wanted
            ):
                return overload
    raise ImpureError(f"{op} works in place, and has no functional form")


def leaves_of(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves_of(item)
    else:
        yield value


def is_complex_call(arguments: Sequence[Any]) -> bool:
    """Whether one of an op's arguments is a complex tensor, number or dtype."""
    kinds = (leaf.dtype if isinstance(leaf, Tensor) else leaf for leaf in leaves_of(arguments))
    return any(kind.is_complex if isinstance(kind, torch.dtype) else type(kind) is complex for kind in kinds)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Over an op's arguments or results. These nest only in lists, so this beats a pytree map."""
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value) if isinstance(value, Tensor) else value
