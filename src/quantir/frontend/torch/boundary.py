"""The signature of an exported program: its flat tensors, and how a caller's values nest around them."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from quantir.errors import UnsupportedError
from quantir.frontend.torch.dtypes import name_of
from quantir.frontend.torch.symbols import SYMBOLIC, Size, Symbols
from quantir.runtime.nesting import class_name
from quantir.runtime.signature import Dim, Signature, TensorSpec, Tree
from quantir.torch_internals import original_expression

SCALAR_DTYPES = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One flat argument or result. `example` is a traced tensor, a symbolic number or a constant."""

    name: str
    example: Any

    @property
    def is_constant(self) -> bool:
        return not isinstance(self.example, (torch.Tensor, *SYMBOLIC))


def signature_of(
    program: ExportedProgram, inputs: Sequence[Leaf], outputs: Sequence[Leaf], symbols: Symbols
) -> Signature:
    call = program.module_call_graph[0].signature
    assert call is not None
    positional, by_name = call.in_spec.children()
    names = list(call.forward_arg_names or ())[: positional.num_children]
    names += [f"input_{index}" for index in range(len(names), positional.num_children)]
    leaves = iter(inputs)
    children = tuple(_tree(spec, leaves) for spec in (*positional.children(), *by_name.children()))
    dimensions = {symbol for leaf in inputs for symbol in _symbols(leaf)}

    def dim(size: Size) -> Dim:
        if isinstance(size, int):
            return size
        expression = original_expression(size)  # As it was when the IR's type was made.
        return symbols.show(expression) if expression.free_symbols <= dimensions else None

    def spec(leaf: Leaf) -> TensorSpec:
        if isinstance(leaf.example, SYMBOLIC):
            return TensorSpec(leaf.name, name_of(SCALAR_DTYPES[type(leaf.example)]), ())
        shape = (*map(dim, leaf.example.shape), *[2] * leaf.example.is_complex())
        return TensorSpec(leaf.name, name_of(leaf.example.dtype.to_real()), shape)

    return Signature(
        inputs=tuple(spec(leaf) for leaf in inputs if not leaf.is_constant),
        outputs=tuple(spec(leaf) for leaf in outputs if not leaf.is_constant),
        ranges={name: symbols.ranges[name] for name in sorted(map(symbols.show, dimensions))},
        arguments=Tree("dict", children, (*names, *by_name.context)),
        results=_tree(call.out_spec, iter(outputs)),
    )


def named_arguments(program: ExportedProgram, inputs: Sequence[Leaf]) -> dict[str, Any]:
    """The nested arguments of `forward` by parameter. Export numbers the items of `*args`."""
    call = program.module_call_graph[0].signature
    assert call is not None
    args, named = call.in_spec.unflatten([leaf.example for leaf in inputs])
    named = dict(zip(call.forward_arg_names or (), args, strict=False)) | named
    starred: dict[str, dict[int, Any]] = collections.defaultdict(dict)
    for name, value in named.items():
        stem, _, position = name.rpartition("_")
        if position.isdecimal():
            starred[stem][int(position)] = value
    return {"kwargs": named, "args": args, "flat_args": [leaf.example for leaf in inputs], **starred, **named}


def _symbols(leaf: Leaf) -> Iterator[Any]:
    for size in getattr(leaf.example, "shape", ()):
        if isinstance(size, torch.SymInt):
            yield from original_expression(size).free_symbols


def _tree(spec: Any, leaves: Iterator[Leaf]) -> Tree:
    if spec.is_leaf():
        return _leaf(next(leaves))
    children = tuple(_tree(child, leaves) for child in spec.children())
    if spec.type in (tuple, torch.Size):
        return Tree("tuple", children)
    if spec.type in (list, collections.deque, torch.fx.immutable_collections.immutable_list):
        return Tree("list", children)
    cls = spec.context if spec.type is collections.namedtuple else spec.type
    keys = _keys(cls, spec.context)
    if keys is None or len(keys) != len(children) or not all(isinstance(key, str | int) for key in keys):
        raise UnsupportedError(
            f"The model takes or returns a {cls.__name__} that Quantir cannot take apart. Use tuples, lists, "
            "named tuples, dataclasses, and dicts whose keys are strings or integers."
        )
    if cls in (dict, torch.fx.immutable_collections.immutable_dict, collections.defaultdict):
        return Tree("dict", children, tuple(keys))
    return Tree("object", children, tuple(keys), class_name(cls))


def _keys(cls: type, context: Any) -> Sequence[Any] | None:
    if issubclass(cls, tuple):
        return getattr(cls, "_fields", None) or getattr(cls, "__match_args__", None)
    if cls is collections.defaultdict:
        return context[1]
    if issubclass(cls, dict) and isinstance(context, list) and not any(isinstance(k, list) for k in context):
        return context
    return context[0] if dataclasses.is_dataclass(cls) and isinstance(context, list) else None


def _leaf(leaf: Leaf) -> Tree:
    if isinstance(leaf.example, torch.Tensor) and leaf.example.is_complex():
        return Tree("complex", value=name_of(leaf.example.dtype))
    if not leaf.is_constant:
        return Tree("tensor" if isinstance(leaf.example, torch.Tensor) else "scalar")
    if not isinstance(leaf.example, int | float | str | None):
        raise UnsupportedError(
            f"`{leaf.name}` is a {type(leaf.example).__name__}. A compiled model takes and returns tensors, "
            "numbers, strings and None."
        )
    return Tree("constant", value=leaf.example)
