"""The inputs of a model, and the symbols that their dimensions are."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import onnx

from quantir.errors import InputError, InvalidModelError, UnsupportedError
from quantir.frontend.calls import OnnxBuilder
from quantir.frontend.onnx.model import as_text
from quantir.frontend.onnx.tensors import dtype_of
from quantir.graph import DType, Value
from quantir.shape_library import compatible, show
from quantir.shape_library.symbolic import Extent

Declared: TypeAlias = tuple[str, DType, Sequence[int | str] | None]
"""An input's name, its dtype, and if it has a rank, the size or the name of each axis."""

UNKNOWN = "-1"
UNNAMED = ("", "?", "None", UNKNOWN)  # What exporters write for a size that is related to no other.


def tensor_type(info: onnx.ValueInfoProto) -> onnx.TypeProto.Tensor:
    """That of a tensor, or of an optional one."""
    return _required(info.type).tensor_type


def _required(type_: onnx.TypeProto) -> onnx.TypeProto:
    return type_.optional_type.elem_type if type_.HasField("optional_type") else type_


def declaration(info: onnx.ValueInfoProto) -> Declared | None:
    """None unless the input is a tensor. An optional tensor is one that every call has to give."""
    if not _required(info.type).HasField("tensor_type"):
        return None
    tensor = tensor_type(info)
    dims = [
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else as_text(d.dim_param)
        for d in tensor.shape.dim
    ]
    return info.name, dtype_of(tensor.elem_type), dims if tensor.HasField("shape") else None


def declare_inputs(
    g: OnnxBuilder, declared: Sequence[Declared], given: Mapping[str, Sequence[int]]
) -> tuple[dict[str, Value], dict[str, Extent]]:
    """A dimension's name is one symbol wherever it appears, so fixing one input's shape may fix another's."""
    names = [name for name, *_ in declared]
    if unknown := [name for name in given if name not in names]:
        raise InputError(
            f"the model has no input {unknown[0]!r}; its inputs are {', '.join(map(repr, names))}"
        )
    if len(set(names)) < len(names):
        raise InvalidModelError("the model has two inputs of one name")
    sizes: dict[str, Extent] = {}
    inputs = {}
    for name, dtype, dims in sorted(declared, key=lambda each: each[0] not in given):
        shape: list[Any] = [sizes.get(dim, dim) if isinstance(dim, str) else dim for dim in dims or ()]
        if name in given:
            fixed = [int(size) for size in given[name]]
            if dims is not None and not compatible(shape, fixed):
                raise InputError(f"the input {name!r} has shape {show(shape)}, but {show(fixed)} was given")
            shape = fixed
        elif dims is None:
            raise UnsupportedError(f"the input {name!r} declares no rank. Give an example input or a shape.")
        hints = [f"{as_text(name)}_{axis}" if size in UNNAMED else size for axis, size in enumerate(shape)]
        with g.at(as_text(name), "input"):
            value = inputs[name] = g.unknown(dtype, hints)
        named = zip(dims or shape, value.shape, strict=True)
        value.shape = tuple(
            sizes.setdefault(d, n) if isinstance(d, str) and d not in UNNAMED else n for d, n in named
        )
        if name in given and list(value.shape) != shape:
            raise InputError(f"the input {name!r} has shape {show(dims or ())}, but {show(shape)} was given")
    for name in names:
        with g.at(as_text(name), "input"), g.emitting([inputs[name]]):
            g.emitter.declare(inputs[name], as_text(name))
    return {name: inputs[name] for name in names}, sizes
