"""An ONNX model indexed by tensor name, from which smaller or instrumented models are made and run."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx
import onnxruntime
from onnx import helper, numpy_helper

from quantir.accuracy.onnx.unsigned import with_unsigned_codes
from quantir.arithmetic import Array
from quantir.errors import InputError, InvalidModelError, UnsupportedError
from quantir.frontend.onnx.model import (
    MAX_FILE_BYTES,
    ModelSource,
    all_tensors,
    in_order,
    names_read,
    read_model,
)
from quantir.frontend.onnx.tensors import open_tensor

_UNLISTED_INITIALIZERS = 4  # The first IR version in which an initializer need not be an input.


def _load_with_data(source: ModelSource) -> onnx.ModelProto:
    model = read_model(source)
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    tensors = all_tensors(proto.graph)
    external = [
        (each, open_tensor(each, model.folder)) for each in tensors if each.data_location == each.EXTERNAL
    ]
    if (
        size := sum(math.prod(stored.shape) * stored.dtype.itemsize for _, stored in external)
    ) >= MAX_FILE_BYTES:
        raise UnsupportedError(
            f"The model has {size / 2**30:.1f} GiB of weights, and ONNX models are compared up to 2 GiB. "
            "Compare a part of it, cut out with onnx.utils.extract_model."
        )
    for tensor, stored in external:
        tensor.CopyFrom(numpy_helper.from_array(stored.read(), tensor.name))
    return proto


class Graph:
    def __init__(self, source: ModelSource) -> None:
        self._proto = _load_with_data(source)
        graph = self._proto.graph
        self.initializers = {tensor.name: tensor for tensor in graph.initializer}
        self.inputs = [value for value in graph.input if value.name not in self.initializers]
        self.outputs = [value.name for value in graph.output]
        self.nodes = in_order(graph.node, {*self.initializers, *(value.name for value in self.inputs)})
        self.producers = {name: node for node in self.nodes for name in node.output if name}
        self.consumers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        self.constants = {*self.initializers, ""}
        for node in self.nodes:
            reads = names_read(node)
            for name in reads:
                self.consumers[name].append(node)
            if reads <= self.constants:
                self.constants.update(node.output)

    def literal(self, name: str) -> Array | None:
        """The value of an initializer or of a Constant node."""
        if name in self.initializers:
            return numpy_helper.to_array(self.initializers[name])
        node = self.producers.get(name)
        if node is not None and node.op_type == "Constant" and node.attribute[0].HasField("t"):
            return numpy_helper.to_array(node.attribute[0].t)
        return None

    def model(
        self, nodes: Sequence[onnx.NodeProto], inputs: Iterable[onnx.ValueInfoProto], outputs: Iterable[str]
    ) -> onnx.ModelProto:
        """A model of `nodes`, with the initializers that they read."""
        results = [helper.make_empty_tensor_value_info(name) for name in dict.fromkeys(outputs)]
        read = {result.name for result in results}.union(*map(names_read, nodes))
        initializers = [tensor for name, tensor in self.initializers.items() if name in read]
        return helper.make_model(
            helper.make_graph(nodes, self._proto.graph.name or "graph", list(inputs), results, initializers),
            ir_version=max(self._proto.ir_version, _UNLISTED_INITIALIZERS),
            opset_imports=self._proto.opset_import,
            functions=self._proto.functions,
        )


def declare(name: str, like: Array, shape: Sequence[int] | None = None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(like.dtype), shape)


class Session:
    """ONNX Runtime as a simulator: it fuses nothing, and its integer kernels do not saturate."""

    def __init__(self, model: onnx.ModelProto) -> None:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # There is a session for each layer, and each would keep threads and an arena of its own.
        options.intra_op_num_threads = 1
        options.enable_cpu_mem_arena = False
        options.log_severity_level = 4
        try:
            self._session = onnxruntime.InferenceSession(
                with_unsigned_codes(model).SerializeToString(), options, ["CPUExecutionProvider"]
            )
        except Exception as error:  # ONNX Runtime's exceptions share no base class.
            raise InvalidModelError(
                f"ONNX Runtime, which simulates the model, cannot load it: {error}"
            ) from error

    def run(self, feeds: Mapping[str, Array], outputs: Iterable[str]) -> dict[str, Any]:
        names = list(dict.fromkeys(outputs))
        try:
            return dict(zip(names, self._session.run(names, feeds), strict=True))
        except Exception as error:
            raise InputError(f"The model does not run on these inputs: {error}") from error
