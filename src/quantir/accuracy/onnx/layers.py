"""Cuts each layer out of a quantized ONNX graph as a function of floats, and finds its float partner.

Q/DQ        x -> Q -> DQ -> Conv -> Q -> DQ                             cut as it stands
QOperator   codes -> QLinearConv -> codes                               gets a Q ahead and a DQ behind
dynamic     x -> DynamicQuantizeLinear -> MatMulInteger -> Cast -> Mul  ends where the sum is scaled
weights     x -> MatMulNBits
smoothed    x -> Sub -> Mul -> Q -> DQ -> MatMul                        starts at the float layer's input
by token    x -> Div -> DynamicQuantizeLinear -> DQ -> MatMul -> Mul    ends where the Div is undone
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

import onnx_ir as ir

from quantir.frontend.onnx.graphs import (
    Builder,
    constant_values,
    is_op,
    label,
    literal,
    name_of,
    only_consumer,
    operand,
    submodel,
)

_QUANTIZERS = ("QuantizeLinear", "DynamicQuantizeLinear")
_ROUNDING = (*_QUANTIZERS, "DequantizeLinear", "Cast")
_BEFORE_A_LAYER = (*_ROUNDING, "Sub", "Mul", "Div")


@dataclass(frozen=True)
class Contraction:
    """Which inputs of an op are its two operands, their zero points if it has any, and its output's scale.

    With an `output_scale`, every scale follows its operand and precedes its zero point.
    """

    kind: str
    operands: tuple[int, int] = (0, 1)
    zero_points: tuple[int | None, int | None] = (None, None)
    output_scale: int | None = None


_FLOAT_OPS = {
    **dict.fromkeys(("Conv", "ConvTranspose"), Contraction("conv")),
    **dict.fromkeys(("FusedMatMul", "Gemm", "MatMul"), Contraction("matmul")),
    "Gather": Contraction("embedding"),
}
QUANTIZED_OPS = {
    "QLinearConv": Contraction("conv", (0, 3), (2, 5), output_scale=6),
    "QLinearMatMul": Contraction("matmul", (0, 3), (2, 5), output_scale=6),
    "QGemm": Contraction("matmul", (0, 3), (2, 5), output_scale=7),
    "ConvInteger": Contraction("conv", zero_points=(2, 3)),
    "MatMulInteger": Contraction("matmul", zero_points=(2, 3)),
    "MatMulIntegerToFloat": Contraction("matmul", zero_points=(4, 5)),
    "DynamicQuantizeMatMul": Contraction("matmul", zero_points=(None, 3)),
    "MatMulNBits": Contraction("matmul"),
    "GatherBlockQuantized": Contraction("embedding"),
}
_OPS = _FLOAT_OPS | QUANTIZED_OPS


class Graph:
    """A model, with what is known of it as a whole. Looking for layers may add nodes that nothing reads."""

    def __init__(self, model: ir.Model) -> None:
        self.model, self.builder = model, Builder(model.graph)
        self.constants = {*constant_values(model.graph), None}


def contractions(graph: Graph) -> list[ir.Node]:
    """Those that depend on an input. A Gather counts if it reads a table of weights."""

    def counts(node: ir.Node) -> bool:
        if node.op_type not in _OPS or node.outputs[0] in graph.constants:
            return False
        weight = _weight(graph, node)
        table = weight.const_value if weight else None
        return node.op_type != "Gather" or (
            node.inputs[0] in graph.constants and table is not None and len(table.shape) == 2
        )

    return list(filter(counts, graph.model.graph))


def _weight(graph: Graph, node: ir.Node) -> ir.Value | None:
    """The initializer behind the constant operand, or None if both operands vary."""
    operands = (operand(node, at) for at in _OPS[node.op_type].operands)
    value = next((each for each in operands if each in graph.constants), None)
    while value and (producer := value.producer()) and producer.inputs:
        value = producer.inputs[0]
    return value


def activations(graph: Graph, node: ir.Node) -> dict[int, ir.Value]:
    """The operands that vary, by position."""
    operands = {at: operand(node, at) for at in _OPS[node.op_type].operands}
    return {at: value for at, value in operands.items() if value and value not in graph.constants}


def recorded_names(graph: Graph) -> dict[ir.Node, str]:
    """The quantizer's name for each contraction: its label, with its position if the label repeats."""
    names: dict[str, ir.Node] = {}
    layers = set(contractions(graph))
    for position, node in enumerate(graph.model.graph):
        if node in layers:
            names[f"{label(node)}#{position}" if label(node) in names else label(node)] = node
    return {node: name for name, node in names.items()}


def channel_axis(graph: Graph, node: ir.Node) -> int:
    """In a float contraction's input and output, counted from the end."""
    weight = literal(_weight(graph, node))
    return 1 - len(weight.shape) if node.op_type == "Conv" and weight is not None else -1


def _stems(name: str) -> Iterator[str]:
    """The name, and what it may have been before a quantizer added suffixes, longest first."""
    while name:
        yield name
        name = name[: max(*map(name.rfind, "_./"), 0)]


_NAMES: tuple[Callable[[Graph, ir.Node], str], ...] = (
    lambda _, node: node.name or "",
    lambda _, node: name_of(node.outputs[0]),
    lambda graph, node: name_of(_weight(graph, node)),
)


def match(exact: Graph, quantized: Graph) -> list[tuple[ir.Node, ir.Node | None]]:
    """Each float contraction with its partner: by the name of node, output or weight, or else by order."""
    floats, others = contractions(exact), contractions(quantized)
    partners: dict[int, int] = {}
    for key in _NAMES:
        free = {key(exact, node): at for at, node in reversed(list(enumerate(floats))) if at not in partners}
        for other, node in enumerate(others):
            at = next((free[stem] for stem in _stems(key(quantized, node)) if stem in free), None)
            if at is None or at in partners or other in partners.values():
                continue
            if _OPS[floats[at].op_type].kind == _OPS[node.op_type].kind:
                partners[at] = other

    left = [at for at in range(len(floats)) if at not in partners]
    right = sorted(set(range(len(others))) - set(partners.values()))
    left_kinds, right_kinds = (
        [(_OPS[nodes[at].op_type].kind, len(activations(graph, nodes[at]))) for at in unmatched]
        for graph, nodes, unmatched in ((exact, floats, left), (quantized, others, right))
    )
    matcher = SequenceMatcher(None, left_kinds, right_kinds, autojunk=False)
    for first, second, size in matcher.get_matching_blocks():
        partners.update(zip(left[first : first + size], right[second : second + size], strict=True))
    return [(node, others[partners[at]] if at in partners else None) for at, node in enumerate(floats)]


def _adds_bias(graph: Graph, node: ir.Node) -> bool:
    return node.op_type == "Add" and not graph.constants.isdisjoint(node.inputs)


def possible_ends(graph: Graph, node: ir.Node) -> list[str]:
    """A float contraction's output, and those of the ops after it that a quantizer may fold into it."""
    ends = [node.outputs[0]]
    while (after := only_consumer(ends[-1])) is not None and (
        after.op_type in ("BatchNormalization", "Relu", "Clip") or _adds_bias(graph, after)
    ):
        ends.append(after.outputs[0])
    return list(map(name_of, ends))


@dataclass(frozen=True)
class Cut:
    """A quantized layer as a model of its own, from the floats named `inputs` to the float `output`.

    `input_quantizers` has the inputs' QuantizeLinear nodes, by the value that each reads. `output_quantizer`
    is a node with the output's scale and zero point.
    """

    model: ir.Model
    inputs: list[str]
    output: str
    input_quantizers: dict[str, ir.Node]
    output_quantizer: ir.Node | None

    @property
    def is_quantized(self) -> bool:
        """A float op does not become so by the Q/DQ pair after it, which serves what comes next."""
        count = sum("uantize" in node.op_type or node.op_type in QUANTIZED_OPS for node in self.model.graph)
        return count > (0 if self.output_quantizer is None else 2)


def _find_input(node: ir.Node, at: int, value: ir.Value) -> tuple[ir.Value, ir.Node | None, int]:
    """Where the layer starts. If that is at codes, also the node that reads them and at which position."""
    reader = node if _OPS[node.op_type].output_scale is not None else None
    producer = value.producer()
    if not reader and producer and producer.op_type == "DequantizeLinear" and (codes := operand(producer, 0)):
        value, reader, at, producer = codes, producer, 0, codes.producer()
    if producer and producer.op_type in _QUANTIZERS and (source := operand(producer, 0)):
        return source, None, 0
    return value, reader, at


def _before_smoothing(value: ir.Value, float_input: str) -> ir.Value:
    """Only its name tells the float layer's input from the result of a Mul that the quantizer added."""
    source: ir.Value | None = value
    while source and source.name != float_input:
        producer = source.producer()
        source = operand(producer, 0) if producer and producer.op_type in _BEFORE_A_LAYER else None
    return source or value


def _quantize_input(graph: ir.Graph, position: int, reader: ir.Node, at: int) -> None:
    """The input's codes come from an op on codes. Quantizing the float model's values stands in for it."""
    codes, values = graph.inputs[position], ir.convenience.create_value_mapping(graph)
    parameters = [values.get(name_of(each)) for each in reader.inputs[at + 1 : at + 3]]
    like = reader.op_type == "DequantizeLinear"
    attributes = {
        key: each for key, each in reader.attributes.items() if like and key in ("axis", "block_size")
    }
    graph.inputs[position] = source = ir.Value(name=f"{codes.name}/float")
    quantize = ir.node(
        "QuantizeLinear", [source, *parameters], attributes, domain=reader.domain if like else ""
    )
    quantize.outputs[0].name = codes.name
    codes.replace_all_uses_with(quantize.outputs[0])
    graph.append(quantize)
    graph.sort()


def _dequantized(value: ir.Value) -> tuple[ir.Value, ir.Node] | None:
    """The result of the Q/DQ pair that alone reads `value`, and its QuantizeLinear."""
    if (quantize := only_consumer(value)) is not None and quantize.op_type == "QuantizeLinear":
        for reader in quantize.outputs[0].consumers():
            if reader.op_type == "DequantizeLinear" and reader.graph is quantize.graph:
                return reader.outputs[0], quantize
    return None


def _product(node: ir.Node) -> ir.Value:
    """Its output, or if its tokens were divided before they were quantized, that output multiplied back."""
    after, source = only_consumer(node.outputs[0]), operand(node, 0)
    while (before := source.producer() if source else None) and is_op(before, *_ROUNDING):
        source = operand(before, 0)
    divisor = operand(before, 1) if before and is_op(before, "Div") else None
    if divisor and after and is_op(after, "Mul") and operand(after, 1) is divisor:
        return after.outputs[0]
    return node.outputs[0]


def _is_own_bias(node: ir.Node, add: ir.Node) -> bool:
    """Whether `add` gives a bare product its bias vector. The quantizer records the output after that."""
    stored = (
        operand(source, 0)
        if value and (source := value.producer()) and is_op(source, "DequantizeLinear")
        else value
        for value in add.inputs
    )
    rows = [math.prod(tensor.shape.numpy()[:-1]) for tensor in map(literal, stored) if tensor is not None]
    product = _product(node)
    is_bare = node.op_type == "MatMul" or product is not node.outputs[0]
    return is_bare and product in add.inputs and rows == [1]


def _find_output(graph: Graph, node: ir.Node, has_folds: bool) -> tuple[ir.Value, ir.Node | None]:
    """A pair after a rectifier is the layer's, unless another layer reads it and so answers for it.

    In a model that `has_folds`, an Add after the layer's own bias may hold a shift for the next layer.
    """
    value, scale = _product(node), _OPS[node.op_type].output_scale
    if scale is not None and (parameters := [each for each in node.inputs[scale : scale + 2] if each]):
        (output,) = graph.builder.node("DequantizeLinear", [value, *parameters], name_of(value))
        return output, output.producer()
    scaling = ["Cast", "Mul"] if node.op_type.endswith("Integer") else []
    while (after := only_consumer(value)) is not None:
        if scaling and after.op_type == scaling[0]:
            scaling.pop(0)
        elif rounded := _dequantized(value):
            return rounded
        elif after.op_type in ("Relu", "Clip") and (rounded := _dequantized(after.outputs[0])):
            if any(reader.op_type in _OPS for reader in rounded[0].consumers()):
                break
        elif _adds_bias(graph, after):
            if has_folds and not _is_own_bias(node, after):
                break
        elif after.op_type != "DequantizeLinear":
            break
        value = after.outputs[0]
    return value, None


def cut_out(graph: Graph, node: ir.Node, float_inputs: Sequence[str], has_folds: bool) -> Cut | None:
    """The layer around `node`, or None if it needs other values than those that stand for `float_inputs`."""
    starts = [_find_input(node, at, value) for at, value in activations(graph, node).items()]
    if len(starts) != len(float_inputs):
        return None
    starts = [
        (value if reader else _before_smoothing(value, name), reader, at)
        for (value, reader, at), name in zip(starts, float_inputs, strict=True)
    ]
    output, output_quantizer = _find_output(graph, node, has_folds)
    readers = {value: (reader, at) for value, reader, at in starts}
    try:
        model = submodel(graph.model, readers, [output])
    except ValueError:
        return None
    for position, (reader, at) in enumerate(readers.values()):
        if reader:
            _quantize_input(model.graph, position, reader, at)
    names = dict(zip(readers, map(name_of, model.graph.inputs), strict=True))
    constants = constant_values(model.graph)
    quantizers = {
        name_of(each.inputs[0]): each
        for each in model.graph
        if each.op_type in _QUANTIZERS and each.inputs[0] not in constants
    }
    if output_quantizer is not None:
        quantizers.pop(name_of(output_quantizer.inputs[0]), None)
    return Cut(model, [names[value] for value, _, _ in starts], name_of(output), quantizers, output_quantizer)
