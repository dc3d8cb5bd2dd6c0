"""Analysing and editing an ONNX model as an `onnx_ir` graph, whose values know their producers and uses."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence

import onnx
import onnx_ir as ir
from google.protobuf.message import Message

from quantir.arithmetic import Array
from quantir.errors import InvalidModelError, UnsupportedError
from quantir.frontend.onnx.model import as_text, in_order

_UNLISTED_INITIALIZERS = 4  # The first IR version in which an initializer need not be an input.


def deserialize(proto: onnx.ModelProto) -> ir.Model:
    """The model takes over `proto`, in which it keeps its tensors."""
    _escape_bytes(proto)
    try:
        model = ir.serde.deserialize_model(proto)
        model.graph.sort()  # Its subgraphs too.
    except (ir.serde.SerdeError, ValueError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        kind = UnsupportedError if isinstance(cause, NotImplementedError) else InvalidModelError
        raise kind(f"The model cannot be read: {cause}") from error
    for value in model.graph.outputs:
        if not (value.producer() or value.is_graph_input() or value.is_initializer()):
            raise InvalidModelError(
                f"the output {value.name!r} is missing: nothing in the graph has that name"
            )
    return model


def set_sorted_nodes(graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto]) -> None:
    """Unlike `ir.Graph.sort`, this names the nodes at fault if an input is missing or there is a cycle."""
    defined = {value.name for value in (*graph.input, *graph.initializer)}
    replacement = onnx.GraphProto(node=in_order(nodes, defined))
    graph.ClearField("node")
    graph.MergeFrom(replacement)


def _escape_bytes(message: Message) -> None:
    """Protobuf reads a name that is not UTF-8, but would refuse to write it again."""
    for field, value in message.ListFields():
        if field.type == field.TYPE_STRING and isinstance(value, bytes):
            setattr(message, field.name, as_text(value))
        elif field.type == field.TYPE_STRING and not isinstance(value, str):
            value[:] = [as_text(each) for each in value]
        elif field.type == field.TYPE_MESSAGE:
            for each in [value] if isinstance(value, Message) else value:
                _escape_bytes(each)


def name_of(value: ir.Value | None) -> str:
    """An operand that is left out has the empty name."""
    return (value and value.name) or ""


def operand(node: ir.Node, position: int) -> ir.Value | None:
    return node.inputs[position] if position < len(node.inputs) else None


def only_consumer(value: ir.Value) -> ir.Node | None:
    """The node that reads the value, if there is just one and it is in the same graph."""
    consumers = value.consumers()
    return consumers[0] if len(consumers) == 1 and consumers[0].graph is value.graph else None


def literal(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The tensor of an initializer or of a Constant node."""
    return ir.convenience.get_const_tensor(value) if value else None


def label(node: ir.Node) -> str:
    """The node's name, or for want of one its first output's."""
    return node.name or name_of(next(iter(node.outputs), None)) or node.op_type


def is_op(node: ir.Node, *op_types: str) -> bool:
    return node.op_type in op_types and not node.domain


def required_inputs(graph: ir.Graph) -> list[ir.Value]:
    """What a caller must supply. Old exporters list the initializers as inputs too."""
    return [value for value in graph.inputs if not value.is_initializer()]


def fixed_sizes(graph: ir.Graph) -> tuple[int | None, int | None]:
    """The sizes of the first input's first two axes, where the model fixes them."""
    dims = [dim for value in required_inputs(graph)[:1] for dim in value.shape or ()]
    batch, length, *_ = [*(dim if isinstance(dim, int) and dim > 0 else None for dim in dims), None, None]
    return batch, length


def nested_nodes(node: ir.Node) -> list[ir.Node]:
    """Those in the node's branches or body, at any depth."""
    return list(ir.traversal.RecursiveGraphIterator(ir.GraphView((), (), nodes=[node])))[1:]


def values_read(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, and the values that its subgraphs take from outside."""
    values = (value for each in (node, *nested_nodes(node)) for value in each.inputs)
    return [value for value in dict.fromkeys(values) if value and value.graph is node.graph]


def constant_values(graph: ir.Graph) -> set[ir.Value]:
    """The initializers, and all that is computed from nothing else."""
    constants = set(graph.initializers.values())
    for node in graph:
        if constants.issuperset(values_read(node)):
            constants.update(node.outputs)
    return constants


def submodel(
    model: ir.Model, inputs: Iterable[ir.Value | str], outputs: Iterable[ir.Value | str]
) -> ir.Model:
    """A copy of the part that computes `outputs` from `inputs`. Raises `ValueError` if that needs more.

    It shares the model's tensors. What its nodes give is left untyped, so that its inputs' types may change.
    """
    graph = ir.convenience.extract(model.graph, list(dict.fromkeys(inputs)), list(dict.fromkeys(outputs)))
    graph.name = graph.name or "graph"
    for node in graph:
        for value in node.outputs:
            value.type = value.shape = None
    version = max(model.ir_version, _UNLISTED_INITIALIZERS)
    return ir.Model(graph, ir_version=version, functions=list(model.functions.values()))


class Builder:
    """Adds nodes and initializers under names that are not taken. `graph.sort()` then puts nodes in place."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self._taken = {*ir.convenience.create_value_mapping(graph), *(n.name for n in graph.all_nodes())}

    def node(
        self,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        stem: str,
        results: int = 1,
        **attributes: int | Sequence[int],
    ) -> list[ir.Value]:
        name = self.fresh(f"{stem}_{op_type}")
        outputs = [ir.Value(name=self.fresh(f"{name}_output_{index}")) for index in range(results)]
        self.graph.append(ir.node(op_type, inputs, attributes, outputs=outputs, name=name))
        return outputs

    def constant(self, array: Array) -> ir.Value:
        value = ir.Value(name=self.fresh("constant"), const_value=ir.Tensor(array))
        self.graph.register_initializer(value)
        return value

    def transform(self, value: ir.Value, build: Callable[[ir.Value], ir.Value]) -> None:
        """Give all that reads `value` the result of `build(value)` in its place, under its name and type."""
        stand_in = ir.Value()
        value.replace_all_uses_with(stand_in, replace_graph_outputs=True)
        result = build(value)
        stand_in.replace_all_uses_with(result, replace_graph_outputs=True)
        value.name, result.name = result.name, value.name
        result.type, result.shape, value.type, value.shape = value.type, value.shape, None, None

    def fresh(self, base: str) -> str:
        names = itertools.chain([base], (f"{base}_{number}" for number in itertools.count(1)))
        name = next(name for name in names if name not in self._taken)
        self._taken.add(name)
        return name
