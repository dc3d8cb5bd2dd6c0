"""What the standard's operator definitions tell: whether a node is well formed, and what it abbreviates."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sized

import onnx
from onnx.defs import OpSchema

from quantir.errors import InvalidModelError, ShapeError
from quantir.frontend.calls import Call
from quantir.frontend.onnx.ops import movement
from quantir.frontend.onnx.ops.unsupported import Schema, node_proto, type_proto
from quantir.graph import Value

_DOMAINS = ("", "ai.onnx.preview")


@functools.lru_cache(maxsize=1024)
def find_schema(domain: str, op: str, opset: int) -> Schema | None:
    if domain not in _DOMAINS or not isinstance(op, str) or not onnx.defs.has(op, opset, domain):
        return None
    return onnx.defs.get_schema(op, opset, domain)


def check_call(call: Call, attributes: Mapping[str, onnx.AttributeProto], schema: Schema) -> None:
    for what, count, least, most in (
        ("inputs", len(call.inputs), schema.min_input, schema.max_input),
        ("outputs", len(call.outputs), schema.min_output, schema.max_output),
    ):
        if not least <= count <= most:
            raise InvalidModelError(f"it has {count} {what}, but takes {least if count < least else most}")
    expected = schema.attributes
    for name, attribute in attributes.items():
        if name not in expected:
            raise InvalidModelError(f"it has no attribute {name!r} in opset {call.opset}")
        if attribute.type != int(expected[name].type):
            raise InvalidModelError(f"its attribute {name!r} must be of type {expected[name].type.name}")
    for name, definition in expected.items():
        if definition.required and name not in attributes:
            raise InvalidModelError(f"its attribute {name!r} is missing")
    formals = schema.inputs
    for index, value in enumerate(call.inputs):
        formal = formals[min(index, len(formals) - 1)]
        if value is None and formal.option != OpSchema.FormalParameterOption.Optional:
            raise InvalidModelError(f"its input {formal.name} is missing")
        # Exporters move fp8 tensors with operators that are not defined for them, which does no harm.
        if isinstance(value, Value) and call.op not in movement.OPERATORS:
            name = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(value.dtype)).lower()
            if f"tensor({name})" not in formal.types:
                raise ShapeError(
                    f"its input {formal.name} cannot be {value.dtype.name} in opset {call.opset}"
                )


def check_function_call(function: onnx.FunctionProto, attributes: Iterable[str], inputs: Sized) -> None:
    """Refuse what a function of the model does not declare, and so would never read."""
    declared = {*function.attribute, *(attribute.name for attribute in function.attribute_proto)}
    for name in attributes:
        if name not in declared:
            raise InvalidModelError(f"its function has no attribute {name!r}")
    if len(inputs) > len(function.input):
        raise InvalidModelError(f"it has {len(inputs)} inputs, but its function takes {len(function.input)}")


def function_body(call: Call, schema: Schema) -> onnx.FunctionProto | None:
    """The operator's definition in terms of others, if the standard gives one."""
    if versions := schema.function_opset_versions:
        body = onnx.FunctionProto.FromString(schema.get_function_with_opset_version(versions[0]))
    elif versions := schema.context_dependent_function_opset_versions:
        node = node_proto(call, schema).SerializeToString()
        types = [type_proto(call.operand(i)).SerializeToString() for i in range(len(call.inputs))]
        body = onnx.FunctionProto.FromString(
            schema.get_context_dependent_function_with_opset_version(versions[0], node, types)
        )
    else:
        return None
    if all(entry.domain for entry in body.opset_import):  # A preview does not say which operators it uses.
        body.opset_import.add(
            domain="", version=onnx.defs.onnx_opset_version() if call.domain else versions[0]
        )
    body.attribute_proto.extend(a.default_value for a in schema.attributes.values() if a.default_value.name)
    return body if body.node else None
