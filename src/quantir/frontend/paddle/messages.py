"""The part of Paddle's protobuf schema that inference needs. Protobuf skips the other fields."""

from __future__ import annotations

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Each field is a name, a number, and a type in which "[]" means repeated. Strings are read as bytes,
# because nothing makes a file's names valid UTF-8.
ATTRIBUTE_FIELDS = {
    0: ("int", 3, "int32"),
    1: ("float", 4, "float"),
    2: ("string", 5, "bytes"),
    3: ("ints", 6, "int32[]"),
    4: ("floats", 7, "float[]"),
    6: ("bool", 10, "bool"),
    7: ("bools", 11, "bool[]"),
    9: ("long", 13, "int64"),
    11: ("longs", 15, "int64[]"),
    12: ("doubles", 16, "double[]"),
    13: ("variable", 17, "bytes"),
    14: ("variables", 18, "bytes[]"),
    15: ("double", 19, "double"),
    16: ("scalar", 20, "Scalar"),
    17: ("scalars", 21, "Scalar[]"),
}
"""The field that holds an attribute's value, by its type code."""

_SCHEMA = {
    "Program": [("blocks", 1, "Block[]"), ("version", 4, "Version")],
    "Version": [("number", 1, "int64")],
    "Block": [("variables", 3, "Variable[]"), ("ops", 4, "Op[]")],
    "Variable": [("name", 1, "bytes"), ("type", 2, "Type"), ("persistable", 3, "bool")],
    "Type": [("kind", 1, "int32"), ("dense", 3, "Dense")],
    "Dense": [("tensor", 1, "Tensor")],
    "Tensor": [("dtype", 1, "int32"), ("dims", 2, "int64[]")],
    "Op": [
        ("inputs", 1, "Slot[]"),
        ("outputs", 2, "Slot[]"),
        ("type", 3, "bytes"),
        ("attributes", 4, "Attribute[]"),
    ],
    "Slot": [("name", 1, "bytes"), ("variables", 2, "bytes[]")],
    "Scalar": [("bool", 2, "bool"), ("integer", 3, "int64"), ("real", 4, "double")],
    "Attribute": [("name", 1, "bytes"), ("type", 2, "int32"), *ATTRIBUTE_FIELDS.values()],
}

DENSE_TENSOR = 7


def _message_classes(*names: str) -> list[Any]:
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="paddle.proto", syntax="proto2")
    for message, fields in _SCHEMA.items():
        descriptor = file.message_type.add(name=message)
        for name, number, spelling in fields:
            kind = spelling.removesuffix("[]")
            label = kinds.LABEL_OPTIONAL if kind == spelling else kinds.LABEL_REPEATED
            field = descriptor.field.add(name=name, number=number, label=label)
            if kind in _SCHEMA:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return [message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in names]


ProgramMessage, TensorMessage = _message_classes("Program", "Tensor")
