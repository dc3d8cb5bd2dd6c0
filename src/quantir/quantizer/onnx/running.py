"""Run an ONNX graph on ONNX Runtime, as one block or as many that pass their values through files.

The runtime's graph optimizations are off, and 16-bit floats are widened. Either would make a node's result
depend on its neighbours, and so on where the graph is cut.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import cast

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
from quantir.quantizer.engine import Calibration
from quantir.quantizer.job import Job, release_memory
from quantir.quantizer.layers import Feed
from quantir.quantizer.onnx.cuts import cut
from quantir.quantizer.onnx.graph import FLOAT_TYPES, HALVES, Graph
from quantir.quantizer.onnx.inputs import feeds
from quantir.quantizer.onnx.layers import Site
from quantir.quantizer.onnx.session import Session
from quantir.quantizer.onnx.taps import value_of
from quantir.quantizer.recipe import Recipe
from quantir.quantizer.statistics import Observer, statistics_bytes

# ONNX Runtime takes no NumPy array of these.
_NARROW = (ir.DataType.INT4, ir.DataType.FLOAT8E4M3FN)


def calibrate(
    graph: Graph,
    observed_feeds: Sequence[Feed],
    batches: Sequence[Batch],
    recipe: Recipe,
    budget: int | None,
    job: Job,
) -> Calibration:
    """With no `budget` of bytes, the whole graph is one block."""
    nodes = list(graph.model.graph)
    # A feed is observed at its first layer, whose node is kept so that its block holds the input.
    observed: dict[str, list[tuple[str, Feed]]] = {}
    for value, feed in ((value_of(feed), feed) for feed in observed_feeds):
        site = cast(Site, feed.layers[0]) if feed.layers else None
        observed.setdefault(name_of(nodes[site.position].outputs[0]) if site else value, []).append(
            (value, feed)
        )
    costs = {name: sum(statistics_bytes(feed, recipe) for _, feed in each) for name, each in observed.items()}
    blocks = Blocks(graph, list(observed), budget, costs, job, "calibration")

    for number in range(job.finished_blocks(), len(blocks.ranges)):
        job.progress(f"Calibrating block {number + 1} of {len(blocks.ranges)}")
        here = [each for name in blocks.made(number) for each in observed.get(name, ())]
        observer = Observer([feed for _, feed in here], recipe, len(batches))
        for position, values in enumerate(blocks.run(number, batches, [value for value, _ in here])):
            for value, feed in here:
                x = torch.from_numpy(values[value])
                is_transposed = any(cast(Site, site).activation_transposed for site in feed.layers)
                observer.observe(feed.name, x.T if is_transposed else x)
            if len(blocks.ranges) == 1:
                job.progress(f"Calibrated on batch {position + 1} of {len(batches)}")
            values.clear()
        release_memory()
        yield observer.statistics
        job.finish_blocks(number + 1)
        blocks.forget(number, len(batches))


def outputs(graph: Graph, batches: Sequence[Batch], budget: int | None, job: Job) -> Iterator[list[Array]]:
    """The float outputs of the model for each batch."""
    names = [name_of(value) for value in graph.model.graph.outputs if value.dtype in FLOAT_TYPES]
    blocks = Blocks(graph, names, budget, {}, job, "trial")
    results: list[dict[str, Array]] = [{} for _ in batches]
    for number in range(len(blocks.ranges)):
        here = [name for name in names if name in blocks.made(number)]
        for result, values in zip(results, blocks.run(number, batches, here), strict=True):
            result |= {name: values[name] for name in here}
        release_memory()
        blocks.forget(number, len(batches))
    return ([x for name in names if isinstance(x := result.get(name), np.ndarray)] for result in results)


class Blocks:
    """The part of a graph that computes `wanted`, cut so that each block holds `budget` bytes.

    Those are of its weights, and of the `costs` of its values. Its files in the job are under `key`.
    """

    def __init__(
        self,
        graph: Graph,
        wanted: Sequence[str],
        budget: int | None,
        costs: Mapping[str, int],
        job: Job,
        key: str,
    ) -> None:
        self._graph, self._job, self._key = graph, job, key
        self._model = model = submodel(graph.model, required_inputs(graph.model.graph), wanted)
        self._constants = constant_values(model.graph)
        self._flow = flow = [node for node in model.graph if self._constants.isdisjoint(node.outputs)]
        self.ranges = [range(len(flow))]
        if budget is not None:
            types = _infer_types(ir.to_proto(graph.model))
            for value in (value for node in flow for value in node.outputs if value.name in types):
                ir.serde.deserialize_value_info_proto(types[name_of(value)], value)
            sizes = _constant_bytes(model.graph, self._constants)
            needs = [
                sum(sizes.get(value, 0) for value in values_read(node))
                + sum(costs.get(name_of(value), 0) for value in node.outputs)
                for node in flow
            ]
            portable = {
                name for name, each in types.items() if each.type.tensor_type.elem_type not in _NARROW
            }
            self.ranges = cut(flow, needs, budget, portable)
        _widen(model.graph)
        self._last_read = {name_of(value): at for at, node in enumerate(flow) for value in values_read(node)}

    def made(self, number: int) -> list[str]:
        return [name_of(value) for at in self.ranges[number] for value in self._flow[at].outputs]

    def _used(self, number: int) -> list[str]:
        read = (value for at in self.ranges[number] for value in values_read(self._flow[at]))
        return list(dict.fromkeys(name_of(value) for value in read if value not in self._constants))

    def run(self, number: int, batches: Sequence[Batch], wanted: Sequence[str]) -> Iterator[dict[str, Array]]:
        """For each batch, the block's inputs and the `wanted` values. It saves what later blocks read."""
        made = dict.fromkeys(self.made(number))
        inputs = [name for name in self._used(number) if name not in made]
        handed_on = [name for name in made if self._last_read.get(name, -1) >= self.ranges[number].stop]
        computed = [name for name in (*handed_on, *wanted) if name in made]
        run = _runner(self._graph, submodel(self._model, inputs, computed)) if computed else None
        for position, batch in enumerate(batches):
            values = feeds(self._model.graph, batch)
            values |= {name: np.load(self._path(name, position)) for name in inputs if name not in values}
            values |= run({name: values[name] for name in inputs}) if run else {}
            for name in handed_on:
                self._job.save(partial(np.save, arr=values[name]), self._key, name, position)
            yield values

    def forget(self, number: int, batches: int) -> None:
        """Remove the values that no block after this one reads."""
        for name in self._used(number):
            for position in range(batches if self._last_read[name] < self.ranges[number].stop else 0):
                self._path(name, position).unlink(missing_ok=True)

    def _path(self, name: str, position: int) -> Path:
        return self._job.path(self._key, name, position)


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


def _runner(graph: Graph, block: ir.Model) -> Callable[[dict[str, Array]], dict[str, Array]]:
    """Large weights are fed as inputs, which the runtime neither copies nor limits to 2 GB."""
    weights = {}
    for name, value in list(block.graph.initializers.items()):
        if isinstance(tensor := value.const_value, ir.ExternalTensor) and tensor.dtype in _NARROW:
            contents = bytes(as_bytes(read(graph.data[name])))
            proto = onnx.TensorProto(
                name=name, data_type=tensor.dtype, dims=tensor.shape.numpy(), raw_data=contents
            )
            value.const_value = ir.serde.deserialize_tensor(proto)
        elif isinstance(tensor, ir.ExternalTensor):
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
