"""Import an ONNX model: translate its nodes into `@main`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from quantir.dialects.emitter import IrEmitter, finish_function, new_function, type_of
from quantir.errors import InputError
from quantir.frontend.imported import Imported
from quantir.frontend.onnx.model import Model, ModelSource, as_text, graph_inputs, read_model
from quantir.frontend.onnx.walker import Operators, Translated, translate_model
from quantir.frontend.seeding import SeedingEmitter
from quantir.graph import Value
from quantir.runtime.signature import Signature, TensorSpec


def import_onnx(
    model: ModelSource,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    data_folder: str | os.PathLike[str] | None = None,
    operators: Operators | None = None,
) -> Imported:
    """Example inputs fix the shapes that they cover; other symbolic dimensions stay dynamic.

    `operators` adds translations by domain and name, written as those in `quantir.frontend.onnx.ops` are.
    """
    source = read_model(model, data_folder)
    names = [info.name for info in graph_inputs(source.proto.graph)]
    return import_model(source, example_shapes(names, args, kwargs or {}), operators)


def import_model(
    source: Model, shapes: Mapping[str, Sequence[int]] | None = None, operators: Operators | None = None
) -> Imported:
    return import_with(
        lambda emitter: translate_model(source, shapes, operators, emitter=emitter),
        as_text(source.proto.graph.name),
    )


def import_with(translate: Callable[[IrEmitter], Translated], name: str = "") -> Imported:
    with new_function(name or "main") as module:
        emitter = SeedingEmitter()
        translated = translate(emitter)
        for key, value in translated.outputs:
            type_of(value, f"the model's value {key!r}")
        finish_function([emitter.value(value) for _, value in translated.outputs])
    return Imported(module, emitter.completed(_signature(translated)))


def example_shapes(
    names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, tuple[int, ...]]:
    if len(args) > len(names):
        raise InputError(
            f"{len(args)} example inputs were given, but the model takes {len(names)}: {list(names)}"
        )
    examples = dict(zip(names, args, strict=False))
    if twice := examples.keys() & kwargs.keys():
        raise InputError(f"the input {min(twice)!r} was given both by position and by name")
    return {name: tuple(np.shape(example)) for name, example in {**examples, **kwargs}.items()}


def _signature(translated: Translated) -> Signature:
    symbols = {size for value in translated.inputs.values() for size in value.shape}

    def spec(name: str, value: Value) -> TensorSpec:
        shape = [
            size if isinstance(size, int) else str(size) if size in symbols else None for size in value.shape
        ]
        return TensorSpec(as_text(name), value.dtype.name, tuple(shape))

    inputs = tuple(spec(name, value) for name, value in translated.inputs.items())
    return Signature(inputs, tuple(spec(name, value) for name, value in translated.outputs))
