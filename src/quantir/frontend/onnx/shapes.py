"""The dtype and symbolic shape of every value of an ONNX model, found without loading its weights."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping, Sequence

import onnx
from onnx import helper

from quantir.arithmetic import numpy_dtype
from quantir.frontend.onnx.model import Model, ModelSource, as_text, read_model
from quantir.frontend.onnx.walker import translate_model
from quantir.runtime.signature import TensorSpec


def infer_shapes(
    model: ModelSource,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    *,
    data_folder: str | os.PathLike[str] | None = None,
    strict: bool = True,
) -> dict[str, TensorSpec]:
    """The type of each input, initializer and node output of the main graph, by name and in graph order.

    A size is an int, or a string: a symbol such as "batch", or an expression such as "(height + 1)//2".
    `input_shapes` fixes the shapes of some inputs. External data is looked for next to the model's file, or
    in `data_folder`, and only the small constants that decide a shape are read from it.
    Without `strict`, values that depend on an unknown or malformed node are left out instead of raising.
    """
    return shapes_of(read_model(model, data_folder), input_shapes, strict)


def shapes_of(
    model: Model, input_shapes: Mapping[str, Sequence[int]] | None = None, strict: bool = True
) -> dict[str, TensorSpec]:
    translated = translate_model(model, input_shapes, strict=strict)
    renamed = {str(size): name for name, size in translated.sizes.items() if not isinstance(size, int)}
    specs = {}
    for name, value in translated.values.items():
        shape = (size if isinstance(size, int) else renamed.get(str(size), str(size)) for size in value.shape)
        specs[as_text(name)] = TensorSpec(as_text(name), value.dtype.name, tuple(shape))
    return specs


def value_info(spec: TensorSpec) -> onnx.ValueInfoProto:
    element = helper.np_dtype_to_tensor_dtype(numpy_dtype(spec.dtype))
    return helper.make_tensor_value_info(spec.name, element, spec.shape)


def annotated(model: onnx.ModelProto, specs: Mapping[str, TensorSpec]) -> onnx.ModelProto:
    """A copy of the model that declares `specs` for its inputs, its outputs and all values between."""
    result = copy.deepcopy(model)
    graph = result.graph
    for info in (*graph.input, *graph.output):
        info.type.CopyFrom(value_info(specs[as_text(info.name)]).type)
    outputs = {info.name for info in graph.output}
    del graph.value_info[:]
    graph.value_info.extend(
        value_info(specs[name])
        for node in graph.node
        for name in node.output
        if name in specs and name not in outputs
    )
    return result
