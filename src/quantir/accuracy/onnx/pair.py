"""Two ONNX models, simulated by ONNX Runtime."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantir import arithmetic
from quantir.accuracy.folds import Fold, read_folds
from quantir.accuracy.onnx.graph import Session
from quantir.accuracy.onnx.layers import (
    Cut,
    Graph,
    activations,
    channel_axis,
    cut_out,
    match,
    possible_ends,
    recorded_names,
)
from quantir.accuracy.pair import Call, Layer, Pair, Simulation, Trace
from quantir.api.compiler import compile
from quantir.arithmetic import Array
from quantir.errors import InputError, InvalidModelError
from quantir.frontend.checkpoint_files import FOLDS
from quantir.frontend.onnx.graphs import Builder, label, literal, name_of, operand, required_inputs, submodel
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
    arrays = (values[name] for name in names)
    return [each for each in arrays if isinstance(each, np.ndarray) and each.dtype.kind == "f"]


def _feeds(graph: Graph, batch: Batch) -> dict[str, Array]:
    inputs = required_inputs(graph.model.graph)
    names = list(map(name_of, inputs))
    given = dict(zip(names, batch.args, strict=False)) | batch.kwargs
    if given.keys() != set(names) or len(batch.args) + len(batch.kwargs) != len(names):
        found = f"{len(batch.args)} by position and {list(batch.kwargs)} by name"
        raise InputError(f"The model takes {names}, but was given {found}.")
    feeds = {}
    for name, value in zip(names, inputs, strict=True):
        array, dtype = np.asarray(given[name]), dtype_of(value.dtype or 0)
        feeds[name] = array.astype(dtype) if array.dtype.kind == dtype.kind == "f" else array
    return feeds


def _outputs(graph: Graph) -> list[str]:
    return list(map(name_of, graph.model.graph.outputs))


def _tapped(graph: Graph, names: Iterable[str]) -> ir.Model:
    """A copy of the whole model, which also returns the values that are named."""
    return submodel(graph.model, required_inputs(graph.model.graph), [*_outputs(graph), *names])


def _tensor_type(array: Array) -> ir.TensorType:
    return ir.TensorType(ir.DataType.from_numpy(array.dtype))


def _layer_feeds(cut: Cut, fold: Fold, inputs: Iterable[Array]) -> dict[str, Array]:
    return dict(zip(cut.inputs, map(fold.input, inputs), strict=True))


def _layer_model(cut: Cut, feeds: dict[str, Array], static: bool) -> ir.Model:
    """Unless it is `static`, for the compiler, it also returns what its quantizers read after smoothing."""
    smoothed = [] if static else [name for name in cut.input_quantizers if name not in feeds]
    model = submodel(cut.model, feeds, [cut.output, *smoothed])
    for value, array in zip(model.graph.inputs, feeds.values(), strict=True):
        value.type, value.shape = _tensor_type(array), ir.Shape(array.shape) if static else None
    return model


class OnnxPair(Pair):
    """`batch` shows which float tensor each layer computes: a batch norm or a ReLU may be folded in."""

    def __init__(self, exact: ir.Model, quantized: ir.Model, batch: Batch) -> None:
        self._exact, self._quantized = Graph(exact), Graph(quantized)
        self._links: dict[Layer, _Link] = {}
        self.notes, self.folds = [], {}
        values = self._link_layers(batch)

        links = self._links.values()
        self._no_errors = {
            _error_input(link.output): np.zeros((), values[link.output].dtype) for link in links
        }
        self._float_session = Session(self._with_errors())
        self._quantized_session = Session(_tapped(self._quantized, [link.cut.output for link in links]))

    def _link_layers(self, batch: Batch) -> dict[str, Array]:
        """Fill `_links` and `folds`, and return the float values that decided them."""
        exact, candidates = self._exact, []
        names = recorded_names(exact)
        axes = {name: channel_axis(exact, node) for node, name in names.items()}
        folds = read_folds(self._quantized.model.metadata_props.get(FOLDS), axes)
        for node, partner in match(exact, self._quantized):
            inputs = list(map(name_of, activations(exact, node).values()))
            cut = None if partner is None else cut_out(self._quantized, partner, inputs, bool(folds))
            if cut is None:
                self.notes.append(f"{label(node)} is left out: the quantized graph has no layer like it.")
            elif cut.is_quantized:
                fold = folds.get(names[node], Fold())
                candidates.append((node, cut, fold, inputs, possible_ends(exact, node)))

        taps = [name for *_, inputs, ends in candidates for name in (*inputs, *ends)]
        values = Session(_tapped(exact, taps)).run(_feeds(exact, batch))
        for node, cut, fold, inputs, ends in candidates:
            feeds = _layer_feeds(cut, fold, (values[name] for name in inputs))
            try:
                session = Session(_layer_model(cut, feeds, static=False))
                output = fold.restored(session.run(feeds)[cut.output]).ravel()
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
                layer = Layer(f"{layer.name}:{node.outputs[0].name}", node.op_type)
            self._links[layer] = _Link(cut, session, inputs, min(distances, key=distances.__getitem__))
            self.folds[layer] = fold
        return values

    def _with_errors(self) -> ir.Model:
        """The float model, with a new input added to each layer's output, so that one session serves all."""
        links = self._links.values()
        model = _tapped(self._exact, [name for link in links for name in (*link.inputs, link.output)])
        builder, values = Builder(model.graph), {value.name: value for value in model.graph.outputs}

        def add_error(value: ir.Value) -> ir.Value:
            name = _error_input(name_of(value))
            model.graph.inputs.append(error := ir.Value(name=name, type=_tensor_type(self._no_errors[name])))
            return builder.node("Add", [value, error], name)[0]

        for name in dict.fromkeys(link.output for link in links):
            builder.transform(values[name], add_error)
        model.graph.sort()
        return model

    def trace(self, batch: Batch) -> tuple[Trace, Trace]:
        values = self._float_session.run(_feeds(self._exact, batch) | self._no_errors)
        seen = self._quantized_session.run(_feeds(self._quantized, batch))
        exact = Trace(_floats(values, _outputs(self._exact)), {})
        quantized = Trace(_floats(seen, _outputs(self._quantized)), {})
        for layer, link in self._links.items():
            exact.calls[layer] = [Call(tuple(values[name] for name in link.inputs), values[link.output])]
            quantized.calls[layer] = [Call((), seen[link.cut.output])]
        return exact, quantized

    def perturb(self, batch: Batch, layer: Layer, errors: Sequence[Array]) -> list[Array]:
        (error,), outputs = errors, _outputs(self._exact)
        added = self._no_errors | {_error_input(self._links[layer].output): error}
        return _floats(self._float_session.run(_feeds(self._exact, batch) | added, outputs), outputs)

    def simulate(self, layer: Layer, call: Call) -> Simulation:
        cut, session, fold = self._links[layer].cut, self._links[layer].session, self.folds[layer]
        values = _layer_feeds(cut, fold, call.inputs)
        values |= session.run(values)
        clipped = [self._clipped(node, values[name]) for name, node in cut.input_quantizers.items()]
        step = 0.0
        if cut.output_quantizer is not None:
            clipped.append(self._clipped(cut.output_quantizer, fold.output(call.output)))
            scale = literal(operand(cut.output_quantizer, 1))
            step = 0.0 if scale is None else float(scale.numpy().max())
        return Simulation(values[cut.output], clipped, step)

    def _clipped(self, quantize: ir.Node, values: Array) -> float:
        """The share beyond a quantizer's range. One that takes its range from the values clips none."""
        tensors = (literal(operand(quantize, at)) for at in (1, 2))
        scale, zero_point = (None if each is None else each.numpy() for each in tensors)
        if scale is None or not values.size:
            return 0.0
        attributes = {name: each.value for name, each in quantize.attributes.items()}
        if zero_point is None:
            zero_point = np.zeros(scale.shape, dtype_of(attributes.get("output_dtype") or ir.DataType.UINT8))
        along_axis = np.arange(values.ndim) == attributes.get("axis", 1) % max(values.ndim, 1)
        block: list[int] = np.where(along_axis, attributes.get("block_size", 0), 1).tolist()
        if scale.size == 1 or not attributes.get("block_size"):
            shape, block = np.where(along_axis, scale.size, 1), []
            scale, zero_point = scale.reshape(shape), zero_point.reshape(shape)
        scheme = arithmetic.Scheme(arithmetic.storage_of(zero_point.dtype))
        return float(np.mean(~arithmetic.in_range(values, scale, zero_point, scheme, block)))

    def run_compiled(self, layer: Layer, call: Call) -> Array:
        cut = self._links[layer].cut
        feeds = _layer_feeds(cut, self.folds[layer], call.inputs)
        (output,) = compile(ir.to_proto(_layer_model(cut, feeds, static=True)), cache=False)(*feeds.values())
        return np.asarray(output)
