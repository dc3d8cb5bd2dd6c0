"""Calibrate an ONNX graph on ONNX Runtime, as one block or as many that pass their values through files.

The runtime's graph optimizations are off, and 16-bit floats are widened. Either would make a node's result
depend on its neighbours, and so on where the graph is cut.
"""

import contextlib
import io
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper

from quantir.errors import InputError, InvalidModelError, UnsupportedError
from quantir.extras import require
from quantir.files import atomic_write
from quantir.frontend.onnx.model import names_read, subgraphs
from quantir.frontend.onnx.shapes import infer_shapes, value_info
from quantir.frontend.onnx.tensors import Array
from quantir.quantizer.calibration import Batch
from quantir.quantizer.engine import Calibration, release_memory
from quantir.quantizer.job import Job
from quantir.quantizer.onnx.cuts import cut
from quantir.quantizer.onnx.graph import HALVES, Graph, needed_for
from quantir.quantizer.onnx.inputs import as_type, feeds, widened
from quantir.quantizer.onnx.layers import Site, constant_values
from quantir.quantizer.statistics import Observer


def calibrate(
    graph: Graph,
    sites: Sequence[Site],
    batches: Sequence[Batch],
    with_gram: bool,
    budget: int | None,
    job: Job,
) -> Calibration:
    """With no `budget` of bytes for a block's weights, the whole graph is one block."""
    nodes, constants = graph.model.graph.node, constant_values(graph.model.graph)
    # A layer's own node is kept, so that its block is the one that holds its input.
    positions, _ = needed_for(nodes, [nodes[site.position].output[0] for site in sites])
    positions = [position for position in positions if constants.isdisjoint(nodes[position].output)]
    flow = [nodes[position] for position in positions]
    site_at = {site.position: site for site in sites}

    types = {value.name: value for value in graph.inputs()}
    blocks = [range(len(flow))]
    if budget is not None:
        types = _infer_types(graph.model) | types
        sizes = _constant_bytes(graph.model.graph, constants)
        costs = [
            sum(sizes.get(name, 0) for name in names_read(nodes[position]))
            + (_gram_bytes(site_at[position]) if with_gram and position in site_at else 0)
            for position in positions
        ]
        blocks = cut(flow, costs, budget, types)
    last_read = {name: index for index, node in enumerate(flow) for name in names_read(node)}
    constant_nodes = [node for node in nodes if not constants.isdisjoint(node.output)]

    for number, block in list(enumerate(blocks))[job.finished_blocks() :]:
        job.progress(f"Calibrating block {number + 1} of {len(blocks)}")
        here = [site_at[positions[index]] for index in block if positions[index] in site_at]
        handed_on = [
            name for index in block for name in flow[index].output if last_read.get(name, -1) >= block.stop
        ]
        wanted = [*handed_on, *(site.activation for site in here)]
        runner = _BlockRunner(graph, [*constant_nodes, *flow[block.start : block.stop]], wanted, types)
        observer = Observer(with_gram)
        for position, batch in enumerate(batches):
            values = feeds(graph, batch)
            values |= {
                name: np.load(job.path(name, position)) for name in runner.inputs if name not in values
            }
            values |= runner.run(values)
            for site in here:
                x = torch.from_numpy(values[site.activation])
                observer.observe(site.layer.name, x.T if site.activation_transposed else x)
            for name in handed_on:
                buffer = io.BytesIO()  # Writing to a file, NumPy would not say that the disk is full.
                np.save(buffer, values[name])
                with atomic_write(job.path(name, position)) as file:
                    file.write(buffer.getbuffer())
            if len(blocks) == 1:
                job.progress(f"Calibrated on batch {position + 1} of {len(batches)}")
        del runner, values
        release_memory()
        yield observer.statistics
        job.finish_blocks(number + 1)
        for name in {
            name for index in block for name in names_read(flow[index]) if last_read[name] < block.stop
        }:
            for position in range(len(batches)):
                job.path(name, position).unlink(missing_ok=True)


def _infer_types(model: onnx.ModelProto) -> dict[str, onnx.ValueInfoProto]:
    """Behind a node for which we have no rule, such as a Loop, onnx may still know the element types."""
    types = {name: value_info(spec) for name, spec in infer_shapes(model, strict=False).items()}
    if any(name and name not in types for node in model.graph.node for name in node.output):
        for value in onnx.shape_inference.infer_shapes(model).graph.value_info:
            if element := value.type.tensor_type.elem_type:
                types.setdefault(value.name, helper.make_tensor_value_info(value.name, element, None))
    return types


def _constant_bytes(graph: onnx.GraphProto, constants: set[str]) -> dict[str, int]:
    """For each constant value, the float32 size of the largest initializer that it is made from."""
    sizes = {tensor.name: 4 * math.prod(tensor.dims) for tensor in graph.initializer}
    for node in graph.node:
        if not constants.isdisjoint(node.output):
            sizes |= dict.fromkeys(node.output, max((sizes.get(name, 0) for name in node.input), default=0))
    return sizes


def _gram_bytes(site: Site) -> int:
    return 4 * site.layer.weight.shape[0 if site.layer.transposed else 1] ** 2


class _BlockRunner:
    """Computes the `wanted` values with those of the nodes that they need."""

    def __init__(
        self,
        graph: Graph,
        nodes: Sequence[onnx.NodeProto],
        wanted: Sequence[str],
        types: Mapping[str, onnx.ValueInfoProto],
    ) -> None:
        positions, read = needed_for(nodes, wanted)
        nodes = [nodes[position] for position in positions]
        made = {name for node in nodes for name in node.output}
        tensors = [tensor for tensor in graph.model.graph.initializer if tensor.name in read]
        self.inputs = sorted(read - made - {tensor.name for tensor in tensors})
        self._outputs = sorted(made.intersection(wanted))
        if undefined := [name for name in self.inputs if name not in types]:
            raise InvalidModelError(f"The value {undefined[0]!r} is read, but nothing defines it.")

        # Large weights are fed as inputs, which the runtime neither copies nor limits to 2 GB.
        large = [tensor for tensor in tensors if tensor.name in graph.data]
        self._weights = {tensor.name: as_type(graph.array(tensor), tensor.data_type) for tensor in large}
        body = helper.make_graph(
            nodes,
            "block",
            [types[name] for name in self.inputs]
            + [helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims) for tensor in large],
            [onnx.ValueInfoProto(name=name) for name in self._outputs],
            [tensor for tensor in tensors if tensor.name not in graph.data],
        )
        _widen(body)
        opsets = list(graph.model.opset_import)
        version = helper.find_min_ir_version_for(opsets, ignore_unknown=True)
        self._session = (
            _session(helper.make_model(body, opset_imports=opsets, ir_version=version)) if nodes else None
        )

    def run(self, values: Mapping[str, Array]) -> dict[str, Array]:
        if self._session is None:
            return {}
        with _runtime_errors(InputError, "The model fails on a calibration batch"):
            results = self._session.run(
                self._outputs, self._weights | {name: values[name] for name in self.inputs}
            )
        return dict(zip(self._outputs, results, strict=True))


def _session(model: onnx.ModelProto) -> Any:
    runtime = require("onnxruntime")
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = torch.get_num_threads()
    options.enable_cpu_mem_arena = False
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # PyTorch computes in between.
    with _runtime_errors(UnsupportedError, "ONNX Runtime, on which calibration runs, cannot load the model"):
        return runtime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )


@contextlib.contextmanager
def _runtime_errors(kind: type[Exception], message: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors have no common base.
        raise kind(f"{message}: {error}") from error


def _widen(graph: onnx.GraphProto) -> None:
    tensors = list(graph.initializer)
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.name in ("to", "dtype"):
                attribute.i = widened(attribute.i)
            tensors += [attribute.t] if attribute.HasField("t") else []
        for subgraph in subgraphs(node):
            _widen(subgraph)
    for tensor in tensors:
        if tensor.data_type in HALVES:
            tensor.CopyFrom(
                numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name)
            )
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.type.tensor_type.elem_type in HALVES:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
