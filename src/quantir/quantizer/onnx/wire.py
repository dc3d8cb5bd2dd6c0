"""Read and write an ONNX file's protobuf framing, so that weights stored inside it need not be in memory.

A message is a run of fields, each a varint of `number << 3 | wire type` and then a payload, which for nested
messages and bytes starts with its length. Parsing two runs one after another merges them.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError

from quantir.frontend.huggingface.tensors import LazyTensor, as_bytes, byte_count, row_chunks

# Smaller tensors stay in the graph, where shape inference and runtimes read them as constants.
LARGE_BYTES = 1024

_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
_VARINT, _FIXED_64, _DELIMITED, _FIXED_32 = 0, 1, 2, 5


@dataclass(frozen=True)
class _Field:
    number: int
    delimited: bool
    payload: int
    end: int


def read_without_weights(path: Path) -> onnx.ModelProto:
    """Parse a model, turning each large initializer into external data that lies in the model's own file."""
    model = onnx.ModelProto()
    with path.open("rb") as file:
        for graph in _merge_all_but(model, _GRAPH, file, 0, path.stat().st_size):
            for initializer in _merge_all_but(model.graph, _INITIALIZER, file, graph.payload, graph.end):
                tensor = model.graph.initializer.add()
                for data in _merge_all_but(tensor, _RAW_DATA, file, initializer.payload, initializer.end):
                    if data.end - data.payload >= LARGE_BYTES:
                        point_to(tensor, path.name, data.payload, data.end - data.payload)
                    else:
                        file.seek(data.payload)
                        tensor.raw_data = file.read(data.end - data.payload)
    return model


def point_to(tensor: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.ClearField("external_data")
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def write_with_weights(file: BinaryIO, model: onnx.ModelProto, data: Mapping[str, LazyTensor]) -> None:
    """Write the model as one file, taking its large initializers from `data` a chunk at a time."""
    rest = onnx.ModelProto()
    rest.CopyFrom(model)
    rest.graph.ClearField("initializer")
    pieces: list[bytes | LazyTensor] = [rest.graph.SerializeToString()]
    for tensor in model.graph.initializer:
        if tensor.name in data:
            size = byte_count(data[tensor.name])
            head = onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
            prefix = head.SerializeToString() + _header(_RAW_DATA, size)
            pieces += [_header(_INITIALIZER, len(prefix) + size) + prefix, data[tensor.name]]
        else:
            pieces.append(_header(_INITIALIZER, tensor.ByteSize()) + tensor.SerializeToString())
    rest.ClearField("graph")

    length = sum(len(piece) if isinstance(piece, bytes) else byte_count(piece) for piece in pieces)
    file.write(rest.SerializeToString() + _header(_GRAPH, length))
    for piece in pieces:
        file.writelines([piece] if isinstance(piece, bytes) else map(as_bytes, row_chunks(piece)))


def _merge_all_but(
    message: onnx.ModelProto | onnx.GraphProto | onnx.TensorProto,
    number: int,
    file: BinaryIO,
    start: int,
    end: int,
) -> Iterator[_Field]:
    """Parse the fields between two offsets into the message, but yield those of one number instead."""
    while start < end:
        field = _read_field(file, start)
        if field.end > end:
            raise DecodeError("a field runs past the end of its message")
        if field.number == number and field.delimited:
            yield field
        else:
            file.seek(start)
            message.MergeFromString(file.read(field.end - start))
        start = field.end


def _read_field(file: BinaryIO, start: int) -> _Field:
    file.seek(start)
    number, wire_type = divmod(_read_varint(file), 8)
    if wire_type in (_VARINT, _DELIMITED):
        value = _read_varint(file)
        length = value if wire_type == _DELIMITED else 0
    elif wire_type in (_FIXED_32, _FIXED_64):
        length = 4 if wire_type == _FIXED_32 else 8
    else:
        raise DecodeError(f"unknown wire type {wire_type}")
    return _Field(number, wire_type == _DELIMITED, file.tell(), file.tell() + length)


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise DecodeError("a varint does not end")


def _header(number: int, length: int) -> bytes:
    header = bytearray([number << 3 | _DELIMITED])  # One byte, as the numbers used here are below 16.
    while length >= 0x80:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*header, length])
