"""Operators that are not compiled. The onnx package gives their shapes, so that shape inference goes on."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeAlias

import onnx
from onnx import helper, numpy_helper

from quantir.errors import ShapeError, UnsupportedError
from quantir.frontend.calls import Call, OnnxBuilder
from quantir.frontend.onnx.subgraphs import Subgraph
from quantir.frontend.onnx.tensors import dtype_of
from quantir.graph import Value
from quantir.shape_library.symbolic import Extent, at_most

Schema: TypeAlias = Any
"""An `onnx.defs.OpSchema`, whose annotations leave out half of it."""

_MOST_READ = 64  # Elements of a constant that may decide a shape.


def type_proto(value: Value | None) -> onnx.TypeProto:
    if not isinstance(value, Value):
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else str(size) for size in value.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), shape)


def node_proto(call: Call, schema: Schema) -> onnx.NodeProto:
    """The call as a node whose values are named by position."""
    inputs = ["" if value is None else f"input{i}" for i, value in enumerate(call.inputs)]
    outputs = [f"output{i}" if wanted else "" for i, wanted in enumerate(call.outputs)]
    node = helper.make_node(call.op, inputs, outputs, domain=call.domain)
    for name, value in call.attributes.items():
        if isinstance(value, Value):
            value = numpy_helper.from_array(value.contents())
        elif isinstance(value, Subgraph):
            value = value.graph
        node.attribute.append(helper.make_attribute(name, value, attr_type=int(schema.attributes[name].type)))
    return node


def value_of_type(g: OnnxBuilder, declared: onnx.TypeProto | None, known: Iterable[Value]) -> Value | None:
    """A new value of a tensor type, whose named sizes may be those of `known`. None if it has no rank."""
    if declared is None or not declared.tensor_type.elem_type or not declared.tensor_type.HasField("shape"):
        return None
    sizes: dict[str, Extent] = {str(size): size for value in known for size in value.shape}
    shape = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else sizes.get(dim.dim_param)
        for dim in declared.tensor_type.shape.dim
    ]
    return g.unknown(dtype_of(declared.tensor_type.elem_type), shape)


def refuse(g: OnnxBuilder, call: Call, reason: str) -> list[Value]:
    """Results of the types that the standard gives them, which a model cannot be compiled to need."""
    if not all(isinstance(value, Value | None) for value in call.inputs):
        raise UnsupportedError(reason)
    schema = onnx.defs.get_schema(call.op, call.opset, call.domain)
    node = node_proto(call, schema)
    operands = [call.optional(i) for i in range(len(call.inputs))]
    given = {name: value for name, value in zip(node.input, operands, strict=True) if value is not None}
    data = {
        name: numpy_helper.from_array(value.read(), name)
        for name, value in given.items()
        if value.read is not None and value.rank <= 1 and at_most(value.count, _MOST_READ)
    }
    types = {name: type_proto(value) for name, value in given.items()}
    for index, name in enumerate(node.output):
        node.output[index] = name or f"unused{index}"
    try:
        inferred = onnx.shape_inference.infer_node_outputs(
            schema, node, types, data, opset_imports=[helper.make_opsetid(call.domain, call.opset)]
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise ShapeError(str(error)) from error
    results = []
    for name in node.output:
        if (result := value_of_type(g, inferred.get(name), given.values())) is None:
            raise UnsupportedError(reason)
        results.append(result)
    call.ignore(*call.attributes)
    g.refuse(results, reason)
    return results
