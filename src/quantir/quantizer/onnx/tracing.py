"""Follow the channels of an ONNX graph, with the sizes that shape inference gives for one batch."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from quantir.frontend.onnx.graphs import constant_values, literal, name_of, operand, values_read
from quantir.frontend.onnx.shapes import infer_shapes
from quantir.quantizer.calibration import Batch
from quantir.quantizer.channels import Flow, Known, Parameter, Readers, Shape, Tag, Vector
from quantir.quantizer.onnx.graph import Graph
from quantir.quantizer.onnx.inputs import feeds
from quantir.quantizer.onnx.layers import Site


@dataclass(frozen=True)
class _Op:
    """A node, what is known of each of its operands, and the shapes of its results."""

    node: ir.Node
    known: Sequence[Known]
    shapes: Sequence[Shape]

    def attribute(self, name: str, default: Any) -> Any:
        return self.node.attributes[name].value if name in self.node.attributes else default

    def integers(self, position: int) -> list[int] | None:
        """An operand's elements, if it is a small constant."""
        tensor = literal(operand(self.node, position))
        return (
            None
            if tensor is None or isinstance(tensor, ir.ExternalTensor)
            else tensor.numpy().ravel().tolist()
        )


def _moving(move: Callable[[Any, _Op], Any]) -> Callable[[Flow, _Op], list[Known]]:
    """A rule for an op that rearranges its first operand. `move` does so to the channels, or returns None."""

    def rule(flow: Flow, op: _Op) -> list[Known]:
        if isinstance(x := op.known[0], Tag) and (moved := move(x.channels, op)) is not None:
            return [replace(x, channels=each) for each in (moved if isinstance(moved, tuple) else [moved])]
        flow.pin(x)
        return []

    return rule


def _transpose(channels: Any, op: _Op) -> Any:
    return channels.permute(*op.attribute("perm", range(channels.dim())[::-1]))


def _split(channels: Any, op: _Op) -> Any:
    axis = op.attribute("axis", 0)
    return channels.split([shape[axis] for shape in op.shapes], axis)


def _gather(channels: Any, op: _Op) -> Any:
    if len(indices := op.integers(1) or []) != 1:
        return None
    return channels.select(op.attribute("axis", 0), indices[0]).reshape(op.shapes[0])


def _slice(channels: Any, op: _Op) -> Any:
    starts, axes = op.integers(1), op.integers(3)
    if starts is None or axes is None or (operand(op.node, 4) and set(op.integers(4) or ()) != {1}):
        return None
    for start, axis in zip(starts, axes, strict=True):
        channels = channels.narrow(
            axis, slice(start, None).indices(channels.shape[axis])[0], op.shapes[0][axis]
        )
    return channels


def _norm(flow: Flow, op: _Op) -> list[Known]:
    is_last = op.node.op_type in ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
    affine = op.known[1 : 2 + (operand(op.node, 2) is not None)]
    return [flow.normalize(op.known[0], affine, op.shapes[0], -1 if is_last else 1)]


def _pool(flow: Flow, op: _Op) -> list[Known]:
    return [flow.scaled(op.known[0], op.shapes[0], range(2, len(op.shapes[0])))]


def _product(flow: Flow, op: _Op) -> list[Known]:
    values = op.known[1]
    if isinstance(values, Tag) and values.channels.dim() == len(op.shapes[0]) > 1:
        return [flow.scaled(values, op.shapes[0], [-2])]
    flow.pin(values)
    return []


# For each op, the positions of the operands that its rule accounts for, and the rule. The rest are pinned.
_RULES: dict[str, tuple[Sequence[int], Callable[[Flow, _Op], list[Known]]]] = {
    name: (positions, rule)
    for names, positions, rule in [
        ("Shape Size", [0], lambda flow, op: []),
        ("Identity Reshape Flatten Squeeze Unsqueeze", [0], _moving(lambda x, op: x.reshape(op.shapes[0]))),
        ("Expand", [0], _moving(lambda x, op: x.expand(op.shapes[0]))),
        ("Transpose", [0], _moving(_transpose)),
        ("Split", [0], _moving(_split)),
        ("Gather", [0], _moving(_gather)),
        ("Slice", [0], _moving(_slice)),
        ("Relu LeakyRelu PRelu Neg", [0], lambda flow, op: [flow.scaled(op.known[0], op.shapes[0])]),
        ("MaxPool AveragePool GlobalAveragePool GlobalMaxPool", [0], _pool),
        ("Mul", [0, 1], lambda flow, op: [flow.multiply(op.known[0], op.known[1], op.shapes[0])]),
        ("Add", [0, 1], lambda flow, op: [flow.add(op.known[0], op.known[1], op.shapes[0])]),
        ("MatMul", [1], _product),
        ("LayerNormalization RMSNormalization SimplifiedLayerNormalization", [0, 1, 2], _norm),
        ("BatchNormalization InstanceNormalization", [0, 1, 2], _norm),
    ]
    for name in names.split()
}


def trace_channels(
    graph: Graph, sites: Sequence[Site], batch: Batch, pinned: Collection[str]
) -> list[Readers]:
    """Which layers read the same values. The values named in `pinned` must keep their meaning."""
    body, flow = graph.model.graph, Flow()
    shapes, constants = _shapes(graph, batch), constant_values(body)
    site_at, results = {site.position: site for site in sites}, {site.result: site for site in sites}
    last_read = {value: node for node in body for value in values_read(node)}
    tags: dict[ir.Value | None, Known] = {}

    def known(position: int, index: int, value: ir.Value | None) -> Known:
        stored = graph.stored(value) if value in constants else None
        return tags.get(value) if stored is None else Vector(Parameter((position, index)), stored.shape)

    for position, node in enumerate(body):
        made = [shapes.get(name_of(value)) for value in node.outputs if value.name]
        positions, rule = _RULES.get(node.op_type, ((), None))
        if site := site_at.get(position):
            value = (site.activation, site.axis, site.activation_transposed)
            flow.read(site.name, value, tags.get(node.inputs[0]), site.axis)
            positions = [0]
        elif rule and not node.domain and made and None not in made and constants.isdisjoint(node.outputs):
            operands = [known(position, index, value) for index, value in enumerate(node.inputs)]
            found = rule(flow, _Op(node, operands, [shape for shape in made if shape is not None]))
            tags |= zip(node.outputs, found, strict=False)
        else:
            positions = []
        flow.pin(*(tags.get(value) for index, value in enumerate(node.inputs) if index not in positions))
        flow.pin(*(tags.get(value) for value in values_read(node) if value not in node.inputs))

        for output in node.outputs:
            if (site := results.get(name_of(output))) and (shape := shapes.get(site.result)):
                tags[output] = flow.written(site.name, shape, site.axis)
            if output.is_graph_output() or output.name in pinned:
                flow.pin(tags.get(output))
        for spent in values_read(node):
            if last_read[spent] is node:
                tags.pop(spent, None)
    return flow.readers()


def _shapes(graph: Graph, batch: Batch) -> Mapping[str, Shape]:
    """Those that are known and not empty."""
    inputs = {name: array.shape for name, array in feeds(graph.model.graph, batch).items()}
    specs = infer_shapes(ir.to_proto(graph.model), inputs, strict=False)
    sizes = {name: tuple(x for x in spec.shape if isinstance(x, int) and x) for name, spec in specs.items()}
    return {name: shape for name, shape in sizes.items() if len(shape) == len(specs[name].shape)}
