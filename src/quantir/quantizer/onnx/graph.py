"""An ONNX model as its graph and, apart from that, the bytes of its large initializers."""

import io
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
import onnx.version_converter
import torch
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper

from quantir.errors import InvalidModelError, UnsupportedError
from quantir.files import atomic_write
from quantir.frontend.huggingface.tensors import (
    FileTensor,
    LazyTensor,
    as_bytes,
    byte_count,
    read,
    row_chunks,
)
from quantir.frontend.onnx.model import (
    all_tensors,
    domain_of,
    graph_inputs,
    in_order,
    names_read,
    opsets_of,
    read_model,
)
from quantir.frontend.onnx.tensors import Array, DataFolder, dtype_of, external_location, open_tensor
from quantir.quantizer.job import Job, inherit_permissions
from quantir.quantizer.onnx.wire import LARGE_BYTES, point_to, read_without_weights, write_with_weights

FLOAT_TYPES: dict[int, torch.dtype] = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.BFLOAT16: torch.bfloat16,
    TensorProto.DOUBLE: torch.float64,
}
HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)

_MAX_INLINE_BYTES = 2**31 - 2**26  # Protobuf's limit, less room for the graph.
_ALIGNMENT = 4096  # Lets a runtime map each external tensor.


@dataclass
class Graph:
    """`model` is a copy, with its nodes in order. `files` are the source's: the model, then its data."""

    model: onnx.ModelProto
    data: dict[str, LazyTensor]
    files: list[Path]

    def weight(self, tensor: TensorProto) -> LazyTensor:
        shape, dtype = tuple(tensor.dims), FLOAT_TYPES[tensor.data_type]
        stored = self.data[tensor.name] if tensor.name in self.data else _bytes_of(tensor, None)
        if isinstance(stored, FileTensor):
            return replace(stored, shape=shape, dtype=dtype)
        return read(stored).view(dtype).view(shape) if math.prod(shape) else torch.empty(shape, dtype=dtype)

    def array(self, tensor: TensorProto) -> Array:
        if tensor.name not in self.data:
            return numpy_helper.to_array(tensor)
        return np.frombuffer(as_bytes(read(self.data[tensor.name])), dtype_of(tensor.data_type)).reshape(
            tensor.dims
        )

    def add(self, name: str, data_type: int, shape: Sequence[int], contents: LazyTensor) -> str:
        tensor = self.model.graph.initializer.add(name=name, data_type=data_type, dims=shape)
        self.place(tensor, contents)
        return name

    def place(self, tensor: TensorProto, contents: LazyTensor) -> None:
        """Put a small tensor's bytes in the graph, and a large one's in `data`."""
        tensor.CopyFrom(TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims))
        if byte_count(contents) < LARGE_BYTES:
            tensor.raw_data = bytes(as_bytes(read(contents)))
        else:
            self.data[tensor.name] = contents
            point_to(tensor, "weights", 0, byte_count(contents))

    def inputs(self) -> list[onnx.ValueInfoProto]:
        return graph_inputs(self.model.graph)


def open_graph(source: onnx.ModelProto | Path, opset: int) -> Graph:
    """Read the model without its weights, and bring it up to at least `opset`."""
    model, folder, files = onnx.ModelProto(), None, []
    if isinstance(source, Path):
        folder, files = DataFolder(source.absolute().parent, source.resolve().parent), [source]
        try:
            model = read_without_weights(source)
        except (OSError, DecodeError):
            model = read_model(source).proto  # Says what is wrong with the file.
        if not model.graph.output or not model.opset_import:
            read_model(source)
    else:
        model.CopyFrom(source)
    read_model(model)
    if model.functions:
        model = onnx.inliner.inline_local_functions(model, convert_version=True)
    _lift_constants(model.graph)

    graph = Graph(model, {}, files)
    for position, tensor in enumerate(all_tensors(model.graph)):
        if tensor.data_type == TensorProto.STRING:
            continue
        contents = _bytes_of(tensor, folder)
        if isinstance(contents, FileTensor) and contents.path not in (*files, files[0].resolve()):
            files.append(contents.path)
        if position < len(model.graph.initializer):
            graph.place(tensor, contents)
        elif isinstance(contents, FileTensor):  # Those of attributes and subgraphs stay in the graph.
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
            tensor.raw_data = bytes(as_bytes(read(contents)))

    defined = {value.name for value in (*model.graph.input, *model.graph.initializer)}
    set_nodes(model.graph, in_order(model.graph.node, defined))
    graph.model = _upgrade(model, opset)
    return graph


def _bytes_of(tensor: TensorProto, folder: DataFolder | None) -> LazyTensor:
    stored = open_tensor(tensor, folder)
    if tensor.data_location != TensorProto.EXTERNAL or folder is None or stored.dtype.itemsize == 1:
        raw = numpy_helper.from_array(stored.read()).raw_data
        return torch.from_numpy(np.frombuffer(raw, np.uint8).copy())
    path = folder.find(external_location(tensor), tensor.name)
    offset = next((int(entry.value) for entry in tensor.external_data if entry.key == "offset"), 0)
    size = math.prod(stored.shape) * stored.dtype.itemsize
    if offset + size > path.stat().st_size:
        raise InvalidModelError(f"tensor {tensor.name!r}: the data file {path} is cut off.")
    return FileTensor(path, offset, (size,), torch.uint8)


def _lift_constants(graph: onnx.GraphProto) -> None:
    """Some exporters keep weights in Constant nodes. Those become initializers."""
    kept = []
    for node in graph.node:
        value = node.attribute[0].t if is_op(node, "Constant") and node.attribute and node.output else None
        if value is not None and value.data_type in FLOAT_TYPES and len(value.dims) > 1:
            graph.initializer.append(value)
            graph.initializer[-1].name = node.output[0]
        else:
            kept.append(node)
    set_nodes(graph, kept)


def _upgrade(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    if any(tensor.data_type in HALVES for tensor in model.graph.initializer):
        opset = max(opset, 19)  # The first with 16-bit scales.
    if model.ir_version < 4:  # Initializers had to be listed as inputs, which now would make them variables.
        inputs = graph_inputs(model.graph)
        model.graph.ClearField("input")
        model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, helper.find_min_ir_version_for([helper.make_opsetid("", opset)]))
    if (current := opsets_of(model).get("", opset)) >= opset:
        return model
    try:
        return onnx.version_converter.convert_version(model, opset)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise UnsupportedError(
            f"This scheme needs opset {opset}, and onnx cannot convert the model from {current}: {error}. "
            f"Export it with opset {opset} or later."
        ) from error


def is_op(node: onnx.NodeProto, *op_types: str) -> bool:
    return node.op_type in op_types and not domain_of(node.domain)


def set_nodes(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> None:
    replacement = onnx.GraphProto(node=list(nodes))
    graph.ClearField("node")
    graph.MergeFrom(replacement)


def needed_for(nodes: Sequence[onnx.NodeProto], values: Iterable[str]) -> tuple[list[int], set[str]]:
    """The positions of the nodes that the values depend on, and the names of all that those nodes read."""
    needed, positions = set(values), []
    for position in reversed(range(len(nodes))):
        if not needed.isdisjoint(nodes[position].output):
            positions.append(position)
            needed |= names_read(nodes[position])
    return positions[::-1], needed


def data_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.data")


def to_proto(graph: Graph) -> onnx.ModelProto:
    buffer = io.BytesIO()
    write_with_weights(buffer, graph.model, graph.data)
    return onnx.ModelProto.FromString(buffer.getvalue())


def write_graph(graph: Graph, job: Job, output: Path) -> None:
    """The weights go in OUTPUT.data if the source has external data too, or if they must."""
    external = len(graph.files) > 1 or sum(map(byte_count, graph.data.values())) > _MAX_INLINE_BYTES
    job.progress(f"Writing {output.name}")
    with job.staging() as staging:
        if external:
            with atomic_write(staging / "data") as file:
                for tensor in graph.model.graph.initializer:
                    if (contents := graph.data.get(tensor.name)) is not None:
                        file.write(bytes(-file.tell() % _ALIGNMENT))
                        point_to(tensor, data_path(output).name, file.tell(), byte_count(contents))
                        file.writelines(map(as_bytes, row_chunks(contents)))
        with atomic_write(staging / "model") as file:
            write_with_weights(file, graph.model, {} if external else graph.data)

        inherit_permissions(output, staging / "model")
        if external:
            inherit_permissions(data_path(output), staging / "data")
        # An old model must never be left beside new data, nor the new model appear before its data.
        output.unlink(missing_ok=True)
        data_path(output).unlink(missing_ok=True)
        if external:
            (staging / "data").rename(data_path(output))
        (staging / "model").rename(output)
