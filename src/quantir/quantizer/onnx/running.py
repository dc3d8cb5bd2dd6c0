"""Calibrate an ONNX graph on ONNX Runtime, as one block or as many that pass their values through files.

The runtime's graph optimizations are off, and 16-bit floats are widened. Either would make a node's result
depend on its neighbours, and so on where the graph is cut.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import onnx
import onnx_ir as ir
import torch

from quantir.arithmetic import Array
from quantir.errors import InvalidModelError, UnsupportedError
from quantir.frontend.huggingface.tensors import as_bytes, read
from quantir.frontend.onnx.graphs import constant_values, name_of, required_inputs, submodel, values_read
from quantir.frontend.onnx.shapes import infer_shapes, value_info
from quantir.quantizer.calibration import Batch
from quantir.quantizer.engine import Calibration, release_memory
from quantir.quantizer.job import Job
from quantir.quantizer.onnx.cuts import cut
from quantir.quantizer.onnx.graph import HALVES, Graph
from quantir.quantizer.onnx.inputs import feeds
from quantir.quantizer.onnx.layers import Site
from quantir.quantizer.onnx.session import Session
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
    # A layer's own node is kept, so that its block is the one that holds its input.
    site_at = {site.node.outputs[0].name: site for site in sites}
    model = submodel(
        graph.model, required_inputs(graph.model.graph), [site.node.outputs[0] for site in sites]
    )
    constants = constant_values(model.graph)
    flow = [node for node in model.graph if constants.isdisjoint(node.outputs)]
    layers = [site_at.get(node.outputs[0].name) for node in flow]

    blocks = [range(len(flow))]
    if budget is not None:
        types = _infer_types(ir.to_proto(graph.model))
        for value in (value for node in flow for value in node.outputs if value.name in types):
            ir.serde.deserialize_value_info_proto(types[name_of(value)], value)
        sizes = _constant_bytes(model.graph, constants)
        costs = [
            sum(sizes.get(value, 0) for value in values_read(node))
            + (_gram_bytes(site) if with_gram and site else 0)
            for node, site in zip(flow, layers, strict=True)
        ]
        blocks = cut(flow, costs, budget, types)
    _widen(model.graph)
    last_read = {value: index for index, node in enumerate(flow) for value in values_read(node)}

    for number, block in list(enumerate(blocks))[job.finished_blocks() :]:
        job.progress(f"Calibrating block {number + 1} of {len(blocks)}")
        nodes, here = flow[block.start : block.stop], list(filter(None, layers[block.start : block.stop]))
        made = {name_of(value): value for node in nodes for value in node.outputs}
        used = {name_of(v): v for node in nodes for v in values_read(node) if v not in constants}
        inputs = [name for name in used if name not in made]
        handed_on = [name for name, value in made.items() if last_read.get(value, -1) >= block.stop]
        wanted = [name for name in (*handed_on, *(name_of(site.activation) for site in here)) if name in made]
        run = _runner(graph, submodel(model, inputs, wanted)) if wanted else None
        observer = Observer(with_gram)
        for position, batch in enumerate(batches):
            values = feeds(model.graph, batch)
            values |= {name: np.load(job.path(name, position)) for name in inputs if name not in values}
            values |= run({name: values[name] for name in inputs}) if run else {}
            for site in here:
                x = torch.from_numpy(values[name_of(site.activation)])
                observer.observe(site.name, x.T if site.activation_transposed else x)
            for name in handed_on:
                job.save(partial(np.save, arr=values[name]), name, position)
            if len(blocks) == 1:
                job.progress(f"Calibrated on batch {position + 1} of {len(batches)}")
        del run, values
        release_memory()
        yield observer.statistics
        job.finish_blocks(number + 1)
        for name in (name for name, value in used.items() if last_read[value] < block.stop):
            for position in range(len(batches)):
                job.path(name, position).unlink(missing_ok=True)


def _infer_types(model: onnx.ModelProto) -> dict[str, onnx.ValueInfoProto]:
    """Behind a node for which we have no rule, such as a Loop, onnx may still know the element types."""
    types = {name: value_info(spec) for name, spec in infer_shapes(model, strict=False).items()}
    if any(name and name not in types for node in model.graph.node for name in node.output):
        try:
            inferred = onnx.shape_inference.infer_shapes(model)
        except onnx.shape_inference.InferenceError as error:
            raise InvalidModelError(f"The model is malformed: {error}") from error
        for value in inferred.graph.value_info:
            if element := value.type.tensor_type.elem_type:
                types.setdefault(value.name, onnx.helper.make_tensor_value_info(value.name, element, None))
    return types


def _constant_bytes(graph: ir.Graph, constants: set[ir.Value]) -> dict[ir.Value | None, int]:
    """For each constant value, the float32 size of the largest initializer that it is made from."""
    sizes: dict[ir.Value | None, int] = {
        value: 4 * value.const_value.size
        for value in graph.initializers.values()
        if value.const_value is not None
    }
    for node in graph:
        if not constants.isdisjoint(node.outputs):
            sizes |= dict.fromkeys(node.outputs, max((sizes.get(each, 0) for each in node.inputs), default=0))
    return sizes


def _gram_bytes(site: Site) -> int:
    return 4 * site.weight.shape[0 if site.transposed else 1] ** 2


def _runner(graph: Graph, block: ir.Model) -> Callable[[dict[str, Array]], dict[str, Array]]:
    """Large weights are fed as inputs, which the runtime neither copies nor limits to 2 GB."""
    weights = {}
    for name, value in list(block.graph.initializers.items()):
        if isinstance(tensor := value.const_value, ir.ExternalTensor):
            dtype = _widened(tensor.dtype)
            stored = np.frombuffer(as_bytes(read(graph.data[name])), tensor.dtype.numpy())
            weights[name] = stored.reshape(tensor.shape.numpy()).astype(dtype.numpy(), copy=False)
            value.type, value.shape = ir.TensorType(dtype), tensor.shape
            block.graph.inputs.append(block.graph.initializers.pop(name))
    session = Session(block, torch.get_num_threads(), UnsupportedError)
    return lambda values: session.run(weights | values)


def _widened(dtype: ir.DataType) -> ir.DataType:
    return ir.DataType.FLOAT if dtype in HALVES else dtype


def _widen(graph: ir.Graph) -> None:
    """Make every 16-bit float a float32, but for the large weights, which are widened as they are read."""

    def wide(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        keep = tensor.dtype not in HALVES or isinstance(tensor, ir.ExternalTensor)
        return tensor if keep else ir.Tensor(tensor.numpy().astype(np.float32))

    for node in graph.all_nodes():
        for name, attribute in node.attributes.items():
            if name in ("to", "dtype") and attribute.value in HALVES:
                node.attributes[name] = ir.AttrInt64(name, ir.DataType.FLOAT)
            elif attribute.type == ir.AttributeType.TENSOR:
                node.attributes[name] = ir.AttrTensor(name, wide(attribute.as_tensor()))
    for each in (graph, *graph.subgraphs()):
        for value in ir.convenience.create_value_mapping(each, include_subgraphs=False).values():
            if isinstance(value.type, ir.TensorType):
                value.type = ir.TensorType(_widened(value.type.dtype))
            if value.const_value is not None:
                value.const_value = wide(value.const_value)
