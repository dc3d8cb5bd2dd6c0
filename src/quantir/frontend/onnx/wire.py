"""Read and write an ONNX file's protobuf framing, so that weights stored inside it need not be in memory.

A message is a run of fields, each a varint of `number << 3 | wire type` and then a payload, which for nested
messages and bytes starts with its length. Parsing two runs one after another merges them.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError, Message

from quantir.frontend.onnx.tensors import OWN_FILE, point_to, stored_bytes

# Smaller tensors stay in the graph, where shape inference and runtimes read them as constants.
LARGE_BYTES = 1024

_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
_VARINT, _DELIMITED = 0, 2
_MOST_NUMBERS = 100


def read_without_weights(file: BinaryIO) -> onnx.ModelProto:
    """Parse a model, turning each large initializer into external data that lies in the model's own file."""
    model = onnx.ModelProto()
    for graph in _merge_all_but(model, _GRAPH, file, range(file.seek(0, os.SEEK_END))):
        for initializer in _merge_all_but(model.graph, _INITIALIZER, file, graph):
            _read_tensor(model.graph.initializer.add(), file, initializer)
    return model


def _read_tensor(tensor: onnx.TensorProto, file: BinaryIO, place: range) -> None:
    if len(place) > LARGE_BYTES:
        *_, data = range(0), *_merge_all_but(tensor, _RAW_DATA, file, place)
        is_elsewhere = tensor.data_location == tensor.EXTERNAL or tensor.HasField("raw_data")
        if not is_elsewhere and LARGE_BYTES <= len(data) == stored_bytes(tensor):
            point_to(tensor, OWN_FILE, data.start, len(data))
            return
    tensor.ParseFromString(_read(file, place))


def write_with_weights(
    file: BinaryIO, model: onnx.ModelProto, weights: Mapping[str, Iterable[memoryview]]
) -> None:
    """Write the model as one file, with the chunks of `weights` in those initializers. It is emptied."""
    initializers, length = [], 0
    for tensor in model.graph.initializer:
        head, size = tensor.SerializeToString(), 0
        if tensor.name in weights:
            bare = onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
            head = bare.SerializeToString() + _header(_RAW_DATA, size := stored_bytes(tensor))
        head = _header(_INITIALIZER, len(head) + size) + head
        initializers.append((head, weights.get(tensor.name, ())))
        length += len(head) + size
    model.graph.ClearField("initializer")
    graph = model.graph.SerializeToString()
    model.ClearField("graph")

    file.write(model.SerializeToString() + _header(_GRAPH, len(graph) + length) + graph)
    for head, chunks in initializers:
        file.write(head)
        file.writelines(chunks)


def _merge_all_but(message: Message, number: int, file: BinaryIO, place: range) -> Iterator[range]:
    """Parse the fields at `place` into the message, but yield the place of each payload of one number.

    From a rare wire type or a long run of numbers on, protobuf parses all. A file of zeros is such a run.
    """
    start, end, numbers = place.start, place.start, 0
    while numbers < _MOST_NUMBERS and (field := file.seek(end)) < place.stop:
        if (wire_type := (key := _read_varint(file)) & 7) not in (_VARINT, _DELIMITED):
            break
        value = _read_varint(file)
        length, numbers = (value, numbers) if wire_type == _DELIMITED else (0, numbers + 1)
        if (end := file.tell() + length) > place.stop:
            raise DecodeError("a field runs past the end of its message")
        if key == number << 3 | _DELIMITED:
            message.MergeFromString(_read(file, range(start, field)))
            yield range(end - length, start := end)
    message.MergeFromString(_read(file, range(start, place.stop)))


def _read(file: BinaryIO, place: range) -> bytes:
    file.seek(place.start)
    return file.read(len(place))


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
