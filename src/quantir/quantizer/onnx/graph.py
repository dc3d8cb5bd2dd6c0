"""An ONNX model as its graph and, apart from that, the bytes of its large initializers."""

import copy
import io
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
import onnx.version_converter
import onnx_ir as ir
import torch
from onnx import TensorProto, helper, numpy_helper

from quantir.errors import UnsupportedError
from quantir.files import atomic_write
from quantir.frontend.huggingface.tensors import (
    FileTensor,
    LazyTensor,
    as_bytes,
    byte_count,
    read,
    row_chunks,
)
from quantir.frontend.onnx.graphs import deserialize, is_op, literal, name_of, operand, set_sorted_nodes
from quantir.frontend.onnx.model import all_tensors, as_text, domain_of, graph_inputs, opsets_of, read_model
from quantir.frontend.onnx.tensors import DataFolder, dtype_of, locate, open_tensor, point_to
from quantir.frontend.onnx.wire import LARGE_BYTES, write_with_weights
from quantir.quantizer.job import Job, inherit_permissions

FLOAT_TYPES: dict[int, torch.dtype] = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.BFLOAT16: torch.bfloat16,
    TensorProto.DOUBLE: torch.float64,
}
HALVES: tuple[int, ...] = (TensorProto.FLOAT16, TensorProto.BFLOAT16)

_MAX_INLINE_BYTES = 2**31 - 2**26  # Protobuf's limit, less room for the graph.
_ALIGNMENT = 4096  # Lets a runtime map each external tensor.


@dataclass
class Graph:
    """A copy of a model, in which the large initializers are external tensors whose bytes are in `data`.

    `files` are the source's: the model, then its data. `outline` is the model as it was read, serialized.
    """

    model: ir.Model
    data: dict[str, LazyTensor]
    files: list[Path]
    outline: bytes

    def copy(self) -> "Graph":
        """The graph as it was read."""
        return replace(
            self, model=deserialize(onnx.ModelProto.FromString(self.outline)), data=dict(self.data)
        )

    def stored(self, value: ir.Value | None) -> LazyTensor | None:
        """The floats of an initializer or a Constant node, or of one behind Identity nodes."""
        while value and (node := value.producer()) and is_op(node, "Identity"):
            value = operand(node, 0)
        tensor = literal(value)
        return (
            None if tensor is None or tensor.dtype not in FLOAT_TYPES else self.weight(name_of(value), tensor)
        )

    def weight(self, name: str, tensor: ir.TensorProtocol) -> LazyTensor:
        shape, dtype = tuple(tensor.shape.numpy()), FLOAT_TYPES[tensor.dtype]
        stored = self.data[name] if name in self.data else _as_tensor(tensor.tobytes())
        if isinstance(stored, FileTensor):
            return replace(stored, shape=shape, dtype=dtype)
        return read(stored).view(dtype).view(shape) if math.prod(shape) else torch.empty(shape, dtype=dtype)

    def chunks(self) -> dict[str, Iterable[memoryview]]:
        return {name: map(as_bytes, row_chunks(contents)) for name, contents in self.data.items()}

    def tensor(self, name: str, dtype: ir.DataType, shape: Sequence[int], contents: LazyTensor) -> ir.Value:
        """A new initializer."""
        proto = TensorProto(name=name, data_type=dtype, dims=shape)
        _place(proto, contents, self.data)
        value = ir.Value(name=name, const_value=ir.serde.deserialize_tensor(proto))
        self.model.graph.register_initializer(value)
        return value


def _place(tensor: TensorProto, contents: LazyTensor, data: dict[str, LazyTensor]) -> None:
    """Put a small tensor's bytes in the graph, and a large one's in `data`."""
    tensor.CopyFrom(TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims))
    if byte_count(contents) < LARGE_BYTES:
        tensor.raw_data = bytes(as_bytes(read(contents)))
    else:
        data[as_text(tensor.name)] = contents
        point_to(tensor, "weights", 0, byte_count(contents))


def open_graph(source: onnx.ModelProto | Path, opset: int) -> Graph:
    """Read the model without its weights, and bring it up to at least `opset`."""
    files = [source] if isinstance(source, Path) else []
    model, folder = read_model(source if files else copy.deepcopy(source))
    if model.functions:
        model = onnx.inliner.inline_local_functions(model, convert_version=True)
    _lift_constants(model.graph)

    data: dict[str, LazyTensor] = {}
    nested = [tensor for node in model.graph.node for tensor in all_tensors(node)]
    for position, tensor in enumerate([*model.graph.initializer, *nested]):
        if tensor.data_type == TensorProto.STRING:
            continue
        contents = _bytes_of(tensor, folder)
        if isinstance(contents, FileTensor) and contents.path not in (*files, files[0].resolve()):
            files.append(contents.path)
        if position < len(model.graph.initializer):
            _place(tensor, contents, data)
        elif tensor.data_location == tensor.EXTERNAL:  # Those of attributes and subgraphs stay in the graph.
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
            tensor.raw_data = bytes(as_bytes(read(contents)))
    model = _upgrade(model, opset)
    outline = model.SerializeToString()
    return Graph(deserialize(model), data, files, outline)


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def _bytes_of(tensor: TensorProto, folder: DataFolder | None) -> LazyTensor:
    read_array = open_tensor(tensor, folder)
    if tensor.data_location != TensorProto.EXTERNAL or dtype_of(tensor.data_type).itemsize == 1:
        return _as_tensor(numpy_helper.from_array(read_array()).raw_data)
    path, offset, size = locate(tensor, folder)
    return FileTensor(path, offset, (size,), torch.uint8)


def _lift_constants(graph: onnx.GraphProto) -> None:
    """Some exporters keep weights in Constant nodes. Those become initializers, and the rest are sorted."""
    kept = []
    for node in graph.node:
        is_constant = (domain_of(node.domain), node.op_type) == ("", "Constant")
        value = node.attribute[0].t if is_constant and node.attribute and node.output else None
        if value is not None and value.data_type in FLOAT_TYPES and len(value.dims) > 1:
            graph.initializer.append(value)
            graph.initializer[-1].name = node.output[0]
        else:
            kept.append(node)
    set_sorted_nodes(graph, kept)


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


def data_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.data")


def to_proto(graph: Graph) -> onnx.ModelProto:
    buffer = io.BytesIO()
    write_with_weights(buffer, ir.to_proto(graph.model), graph.chunks())
    return onnx.ModelProto.FromString(buffer.getvalue())


def write_graph(graph: Graph, job: Job, output: Path) -> None:
    """The weights go in OUTPUT.data if the source has external data too, or if they must."""
    model = ir.to_proto(graph.model)
    external = len(graph.files) > 1 or sum(map(byte_count, graph.data.values())) > _MAX_INLINE_BYTES
    job.progress(f"Writing {output.name}")
    with job.staging() as staging:
        if external:
            with atomic_write(staging / "data") as file:
                for tensor in model.graph.initializer:
                    if (contents := graph.data.get(tensor.name)) is not None:
                        file.write(bytes(-file.tell() % _ALIGNMENT))
                        point_to(tensor, data_path(output).name, file.tell(), byte_count(contents))
                        file.writelines(map(as_bytes, row_chunks(contents)))
        with atomic_write(staging / "model") as file:
            write_with_weights(file, model, {} if external else graph.chunks())

        inherit_permissions(output, staging / "model")
        if external:
            inherit_permissions(data_path(output), staging / "data")
        # An old model must never be left beside new data, nor the new model appear before its data.
        output.unlink(missing_ok=True)
        data_path(output).unlink(missing_ok=True)
        if external:
            (staging / "data").rename(data_path(output))
        (staging / "model").rename(output)
