"""Two ONNX models, simulated by ONNX Runtime."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from quantir import arithmetic
from quantir.accuracy.onnx.graph import Graph, Session, declare
from quantir.accuracy.onnx.layers import Cut, activations, cut_out, match, possible_ends
from quantir.accuracy.pair import Call, Layer, Pair, Simulation, Trace
from quantir.api.compiler import compile
from quantir.arithmetic import Array
from quantir.errors import InputError, InvalidModelError
from quantir.frontend.onnx.model import label
from quantir.frontend.onnx.tensors import dtype_of
from quantir.quantizer.calibration import Batch


@dataclass(frozen=True)
class _Link:
    """A quantized layer, and the tensors of the float graph that its inputs and output stand for."""

    cut: Cut
    session: Session
    inputs: list[str]
    output: str


def _error_input(tensor: str) -> str:
    return f"{tensor}/error"


def _floats(values: dict[str, Array], names: Sequence[str]) -> list[Array]:
    return [
        values[name]
        for name in names
        if isinstance(values[name], np.ndarray) and values[name].dtype.kind == "f"
    ]


def _feeds(graph: Graph, batch: Batch) -> dict[str, Array]:
    names = [value.name for value in graph.inputs]
    given = dict(zip(names, batch.args, strict=False)) | batch.kwargs
    if given.keys() != set(names) or len(batch.args) + len(batch.kwargs) != len(names):
        found = f"{len(batch.args)} by position and {list(batch.kwargs)} by name"
        raise InputError(f"The model takes {names}, but was given {found}.")
    feeds = {}
    for value in graph.inputs:
        array, dtype = np.asarray(given[value.name]), dtype_of(value.type.tensor_type.elem_type)
        feeds[value.name] = array.astype(dtype) if array.dtype.kind == dtype.kind == "f" else array
    return feeds


class OnnxPair(Pair):
    """`batch` shows which float tensor each layer computes: a batch norm or a ReLU may be folded in."""

    def __init__(self, exact: Graph, quantized: Graph, batch: Batch) -> None:
        self._exact, self._quantized = exact, quantized
        self._links: dict[Layer, _Link] = {}
        self.notes = []
        values = self._link_layers(batch)

        self._no_errors = {
            _error_input(link.output): np.zeros((), values[link.output].dtype)
            for link in self._links.values()
        }
        self._taps = [name for link in self._links.values() for name in (*link.inputs, link.output)]
        error_inputs = [declare(name, zero) for name, zero in self._no_errors.items()]
        self._float_session = Session(
            exact.model(
                self._nodes_with_errors(), [*exact.inputs, *error_inputs], [*exact.outputs, *self._taps]
            )
        )
        cuts = [link.cut for link in self._links.values()]
        nodes = [*quantized.nodes, *(node for cut in cuts for node in cut.added)]
        self._quantized_taps = [*quantized.outputs, *(cut.output for cut in cuts)]
        self._quantized_session = Session(quantized.model(nodes, quantized.inputs, self._quantized_taps))

    def _link_layers(self, batch: Batch) -> dict[str, Array]:
        """Fill `_links`, and return the float values that decided them."""
        exact, candidates = self._exact, []
        for node, partner in match(exact, self._quantized):
            cut = None if partner is None else cut_out(self._quantized, partner)
            inputs = [node.input[at] for at in activations(exact, node)]
            if cut is None or len(cut.inputs) != len(inputs):
                self.notes.append(f"{label(node)} is left out: the quantized graph has no layer like it.")
            elif cut.is_quantized:
                candidates.append((node, cut, inputs, possible_ends(exact, node)))

        taps = [*exact.outputs, *(name for _, _, inputs, ends in candidates for name in (*inputs, *ends))]
        values = Session(exact.model(exact.nodes, exact.inputs, taps)).run(_feeds(exact, batch), taps)
        for node, cut, inputs, ends in candidates:
            feeds = {name: values[source] for name, source in zip(cut.inputs, inputs, strict=True)}
            try:
                session = Session(self._layer_model(cut, feeds, static=False))
                output = session.run(feeds, [cut.output])[cut.output].ravel()
            except (InputError, InvalidModelError):
                ends = []
            distances = {
                end: float(np.square(values[end].ravel() - output, dtype=np.float64).sum())
                for end in ends
                if values[end].size == output.size and values[end].dtype.kind == "f"
            }
            if not distances:
                self.notes.append(
                    f"{label(node)} is left out: its quantized form has other inputs or outputs."
                )
                continue
            layer = Layer(label(node), node.op_type)
            if any(other.name == layer.name for other in self._links):
                layer = Layer(f"{layer.name}:{node.output[0]}", node.op_type)
            self._links[layer] = _Link(cut, session, inputs, min(distances, key=distances.__getitem__))
        return values

    def _layer_model(self, cut: Cut, feeds: dict[str, Array], static: bool) -> onnx.ModelProto:
        inputs = [declare(name, value, value.shape if static else None) for name, value in feeds.items()]
        return self._quantized.model(cut.nodes, inputs, [cut.output])

    def _nodes_with_errors(self) -> list[onnx.NodeProto]:
        """The float graph, with a new input added to each layer's output, so that one session serves all."""
        nodes = []
        for node in self._exact.nodes:
            name = node.output[0] if node.output else ""
            if _error_input(name) in self._no_errors:
                renamed = copy.deepcopy(node)
                renamed.output[0] = f"{name}/exact"
                nodes += [renamed, helper.make_node("Add", [renamed.output[0], _error_input(name)], [name])]
            else:
                nodes.append(node)
        return nodes

    def trace_float(self, batch: Batch) -> Trace:
        feeds = _feeds(self._exact, batch) | self._no_errors
        values = self._float_session.run(feeds, [*self._exact.outputs, *self._taps])
        calls = {
            layer: [Call(tuple(values[name] for name in link.inputs), values[link.output])]
            for layer, link in self._links.items()
        }
        return Trace(_floats(values, self._exact.outputs), calls)

    def trace_quantized(self, batch: Batch) -> Trace:
        values = self._quantized_session.run(_feeds(self._quantized, batch), self._quantized_taps)
        calls = {layer: [Call((), values[link.cut.output])] for layer, link in self._links.items()}
        return Trace(_floats(values, self._quantized.outputs), calls)

    def perturb(self, batch: Batch, layer: Layer, errors: Sequence[Array]) -> list[Array]:
        (error,) = errors
        feeds = (
            _feeds(self._exact, batch) | self._no_errors | {_error_input(self._links[layer].output): error}
        )
        return _floats(self._float_session.run(feeds, self._exact.outputs), self._exact.outputs)

    def simulate(self, layer: Layer, call: Call) -> Simulation:
        cut, session = self._links[layer].cut, self._links[layer].session
        feeds = dict(zip(cut.inputs, call.inputs, strict=True))
        clipped = [self._clipped(node, feeds[name]) for name, node in cut.input_quantizers.items()]
        step = 0.0
        if cut.output_quantizer is not None:
            clipped.append(self._clipped(cut.output_quantizer, call.output))
            scale = self._quantized.literal(cut.output_quantizer.input[1])
            step = 0.0 if scale is None else float(scale.max())
        return Simulation(session.run(feeds, [cut.output])[cut.output], clipped, step)

    def _clipped(self, quantize: onnx.NodeProto, values: Array) -> float:
        """The share beyond a quantizer's range. One that takes its range from the values clips none."""
        scale, zero_point = (self._quantized.literal(name) for name in [*quantize.input, "", ""][1:3])
        if scale is None or not values.size:
            return 0.0
        attributes = {each.name: each.i for each in quantize.attribute}
        if zero_point is None:
            zero_point = np.zeros(
                scale.shape, dtype_of(attributes.get("output_dtype") or onnx.TensorProto.UINT8)
            )
        along_axis = np.arange(values.ndim) == attributes.get("axis", 1) % max(values.ndim, 1)
        block: list[int] = np.where(along_axis, attributes.get("block_size", 0), 1).tolist()
        if scale.size == 1 or not attributes.get("block_size"):
            shape, block = np.where(along_axis, scale.size, 1), []
            scale, zero_point = scale.reshape(shape), zero_point.reshape(shape)
        scheme = arithmetic.Scheme(arithmetic.storage_of(zero_point.dtype))
        return float(np.mean(~arithmetic.in_range(values, scale, zero_point, scheme, block)))

    def run_compiled(self, layer: Layer, call: Call) -> Array:
        cut = self._links[layer].cut
        feeds = dict(zip(cut.inputs, call.inputs, strict=True))
        (output,) = compile(self._layer_model(cut, feeds, static=True), cache=False)(*feeds.values())
        return np.asarray(output)
