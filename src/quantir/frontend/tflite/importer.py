"""Import a TFLite model: declare its inputs, walk its main subgraph, and make state of its variables."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from quantir.errors import InvalidModelError, UnsupportedError
from quantir.frontend.dimensions import Dims, resolve
from quantir.frontend.imported import Imported
from quantir.frontend.onnx.importer import example_shapes, import_with
from quantir.frontend.onnx.inputs import UNKNOWN, Declared, declare_inputs
from quantir.frontend.onnx.walker import Translated, new_builder
from quantir.frontend.refusals import require_supported
from quantir.frontend.tflite.model import Model
from quantir.frontend.tflite.reader import read_model
from quantir.frontend.tflite.walker import Variable, Walker
from quantir.graph import Value
from quantir.graph.sizes import Emitter
from quantir.runtime.signature import Buffer, TensorSpec, Update


def import_tflite(
    path: str | os.PathLike[str],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    dims: Dims | None = None,
) -> Imported:
    """Example inputs fix the shapes that they cover; other sizes of -1 in a shape signature stay dynamic."""
    model = read_model(Path(path))
    shapes = example_shapes(model.input_names, args, kwargs or {})
    variables: list[Variable] = []

    def translate(emitter: Emitter) -> Translated:
        walker, inputs, outputs = _walk(model, _declared(model, dims or {}), shapes, emitter)
        variables.extend(walker.variables.values())
        for number, variable in enumerate(variables):
            name = f"{variable.name}#{number}"  # Variables may share a name.
            inputs[name] = variable.input
            outputs.append((name, variable.value))
        return Translated(inputs, outputs, values={}, sizes={})

    imported = import_with(translate)
    updates = [Update(len(model.input_names) + i, len(model.output_names) + i) for i in range(len(variables))]
    buffers = [Buffer(variable.initial.tobytes()) for variable in variables]
    signature = replace(imported.signature, updates=tuple(updates), buffers=tuple(buffers))
    return replace(imported, signature=signature)


def infer_shapes(
    path: str | os.PathLike[str], input_shapes: Mapping[str, Sequence[int]] | None = None
) -> list[tuple[str, TensorSpec]]:
    """Each tensor of the main subgraph, behind what makes it: "input", "constant" or the type of an op."""
    model = read_model(Path(path))
    walker, inputs, _ = _walk(model, _declared(model, {}), input_shapes or {}, None)
    main = model.subgraphs[0]
    makers = {tensor: op.type for op in main.operators for tensor in op.outputs}
    makers |= dict.fromkeys(main.inputs, "input")
    names = dict(zip((*main.outputs, *main.inputs), (*model.output_names, *inputs), strict=True))
    return [
        (makers.get(tensor, "constant"), TensorSpec(names.get(tensor, tensor.name), x.dtype.name, _shown(x)))
        for tensor, x in walker.values.items()
        if isinstance(x, Value)
    ]


def _shown(x: Value) -> tuple[int | str, ...]:
    return tuple(size if isinstance(size, int) else str(size) for size in x.shape)


def _declared(model: Model, dims: Dims) -> list[Declared]:
    """The inputs, with the sizes and names that `dims` gives to their axes."""
    tensors = dict(zip(model.input_names, model.subgraphs[0].inputs, strict=True))
    if refusal := next((tensor.refusal for tensor in tensors.values() if tensor.refusal), None):
        raise UnsupportedError(refusal)
    declared: list[Any] = [
        (name, tensor.dtype, [UNKNOWN if size < 0 else size for size in tensor.signature])
        for name, tensor in tensors.items()
    ]
    if dims:
        inputs, _ = declare_inputs(new_builder({}, None), declared, {})
        for (name, axis), size in resolve(dims, {name: _shown(x) for name, x in inputs.items()}).items():
            declared[model.input_names.index(name)][2][axis] = size
    return declared


def _walk(
    model: Model, declared: Sequence[Declared], shapes: Mapping[str, Sequence[int]], emitter: Emitter | None
) -> tuple[Walker, dict[str, Value], list[tuple[str, Value]]]:
    walker = Walker(new_builder({}, emitter), model)
    inputs, _ = declare_inputs(walker.g, declared, shapes)
    for tensor, x in zip(model.subgraphs[0].inputs, inputs.values(), strict=True):
        if x.rank and tensor.signature[0] not in (-1, x.shape[0]):
            walker.batches[x.shape[0]] = tensor.signature[0]
    results = walker.run(0, list(inputs.values()))
    states = [variable.value for variable in walker.variables.values()]
    require_supported([*walker.refusals, *results, *states])
    if not results or not all(isinstance(result, Value) for result in results):
        raise InvalidModelError("the model must have outputs, and each must be a tensor")
    return walker, inputs, list(zip(model.output_names, results, strict=True))
