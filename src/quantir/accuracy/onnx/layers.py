"""Cuts each layer out of a quantized ONNX graph as a function of floats, and finds its float partner.

Q/DQ        x -> Q -> DQ -> Conv -> Q -> DQ                             cut as it stands
QOperator   codes -> QLinearConv -> codes                               gets a Q ahead and a DQ behind
dynamic     x -> DynamicQuantizeLinear -> MatMulInteger -> Cast -> Mul  ends where the sum is scaled
weights     x -> MatMulNBits
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher

import onnx
from onnx import helper

from quantir.accuracy.onnx.graph import Graph
from quantir.frontend.onnx.model import in_order, names_read

_QUANTIZERS = ("QuantizeLinear", "DynamicQuantizeLinear")


@dataclass(frozen=True)
class Contraction:
    """Where an op has its two operands. With an `output_scale`, each has its scale and zero point next."""

    kind: str
    operands: tuple[int, int] = (0, 1)
    output_scale: int | None = None


FLOAT_OPS = {
    "Conv": Contraction("conv"),
    "ConvTranspose": Contraction("conv"),
    "MatMul": Contraction("matmul"),
    "Gemm": Contraction("matmul"),
    "FusedMatMul": Contraction("matmul"),
    "Gather": Contraction("embedding"),
}
_OPS = FLOAT_OPS | {
    "QLinearConv": Contraction("conv", (0, 3), output_scale=6),
    "QLinearMatMul": Contraction("matmul", (0, 3), output_scale=6),
    "QGemm": Contraction("matmul", (0, 3), output_scale=7),
    "ConvInteger": Contraction("conv"),
    "MatMulInteger": Contraction("matmul"),
    "MatMulIntegerToFloat": Contraction("matmul"),
    "DynamicQuantizeMatMul": Contraction("matmul"),
    "MatMulNBits": Contraction("matmul"),
    "GatherBlockQuantized": Contraction("embedding"),
}


def contractions(graph: Graph) -> list[onnx.NodeProto]:
    """Those that depend on an input. A Gather counts if it reads a table of weights."""

    def counts(node: onnx.NodeProto) -> bool:
        if node.op_type not in _OPS or node.output[0] in graph.constants:
            return False
        table = graph.initializers.get(_weight_name(graph, node))
        return node.op_type != "Gather" or (
            node.input[0] in graph.constants and table is not None and len(table.dims) == 2
        )

    return list(filter(counts, graph.nodes))


def _weight_name(graph: Graph, node: onnx.NodeProto) -> str:
    """The initializer behind the constant operand, or "" if both operands vary."""
    name = next(
        (node.input[at] for at in _OPS[node.op_type].operands if node.input[at] in graph.constants), ""
    )
    while name in graph.producers and graph.producers[name].input:
        name = graph.producers[name].input[0]
    return name


def activations(graph: Graph, node: onnx.NodeProto) -> list[int]:
    return [at for at in _OPS[node.op_type].operands if node.input[at] not in graph.constants]


def _stems(name: str) -> Iterator[str]:
    """The name, and what it may have been before a quantizer added suffixes, longest first."""
    while name:
        yield name
        name = name[: max(*map(name.rfind, "_./"), 0)]


def match(exact: Graph, quantized: Graph) -> list[tuple[onnx.NodeProto, onnx.NodeProto | None]]:
    """Each float contraction with its partner: by the name of node, output or weight, or else by order."""
    floats, others = contractions(exact), contractions(quantized)
    partners: dict[int, int] = {}
    for key in (lambda _, node: node.name, lambda _, node: node.output[0], _weight_name):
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


def _adds_bias(graph: Graph, node: onnx.NodeProto) -> bool:
    return node.op_type == "Add" and any(name in graph.constants for name in node.input)


def _only_consumer(graph: Graph, name: str) -> onnx.NodeProto | None:
    consumers = graph.consumers[name]
    return consumers[0] if len(consumers) == 1 else None


def possible_ends(graph: Graph, node: onnx.NodeProto) -> list[str]:
    """A float contraction's output, and those of the ops after it that a quantizer may fold into it."""
    ends = [node.output[0]]
    while (after := _only_consumer(graph, ends[-1])) is not None and (
        after.op_type in ("BatchNormalization", "Relu", "Clip") or _adds_bias(graph, after)
    ):
        ends.append(after.output[0])
    return ends


@dataclass
class Cut:
    """A quantized layer, from the floats named `inputs` to the float `output`.

    `added` is the node that makes `output`, if the whole graph has only its codes. `input_quantizers` has the
    QuantizeLinear for each input that has one, and `output_quantizer` is that of the output.
    """

    inputs: list[str] = field(default_factory=list)
    output: str = ""
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    added: list[onnx.NodeProto] = field(default_factory=list)
    input_quantizers: dict[str, onnx.NodeProto] = field(default_factory=dict)
    output_quantizer: onnx.NodeProto | None = None

    @property
    def is_quantized(self) -> bool:
        return any(
            "uantize" in node.op_type or node.op_type in _OPS.keys() - FLOAT_OPS for node in self.nodes
        )


def _quantize(
    source: str, parameters: Sequence[str], codes: str, like: onnx.NodeProto | None = None
) -> onnx.NodeProto:
    node = helper.make_node(
        "QuantizeLinear", [source, *parameters], [codes], domain=like.domain if like else ""
    )
    node.attribute.extend(
        each for each in (like.attribute if like else ()) if each.name in ("axis", "block_size")
    )
    return node


def _find_input(graph: Graph, node: onnx.NodeProto, operand: int, cut: Cut) -> None:
    name, parameters, dequantize = node.input[operand], None, None
    if _OPS[node.op_type].output_scale is not None:
        parameters = node.input[operand + 1 : operand + 3]
    elif name in graph.producers and graph.producers[name].op_type == "DequantizeLinear":
        dequantize = graph.producers[name]
        name, *parameters = dequantize.input
    quantize = graph.producers.get(name)
    if quantize is None or quantize.op_type not in _QUANTIZERS:
        # The codes come from an op on codes. Quantizing the float model's values stands in for it.
        quantize = _quantize(f"{name}/float", parameters, name, dequantize) if parameters else None
    cut.inputs.append(quantize.input[0] if quantize else name)
    if quantize:
        cut.input_quantizers[quantize.input[0]] = quantize


def _find_output(graph: Graph, node: onnx.NodeProto, cut: Cut) -> None:
    name, scale = node.output[0], _OPS[node.op_type].output_scale
    if scale is not None and (parameters := [each for each in node.input[scale : scale + 2] if each]):
        cut.output = f"{name}/dequantized"
        cut.added = [helper.make_node("DequantizeLinear", [name, *parameters], [cut.output])]
        cut.output_quantizer = _quantize(cut.output, parameters, name)
        return
    scaling = ["Cast", "Mul"] if node.op_type.endswith("Integer") else []
    while (after := _only_consumer(graph, name)) is not None:
        if scaling and after.op_type == scaling[0]:
            scaling.pop(0)
        elif after.op_type == "QuantizeLinear":
            readers = graph.consumers[after.output[0]]
            if dequantize := next((each for each in readers if each.op_type == "DequantizeLinear"), None):
                name, cut.output_quantizer = dequantize.output[0], after
            break
        elif after.op_type != "DequantizeLinear" and not _adds_bias(graph, after):
            break
        name = after.output[0]
    cut.output = name


def cut_out(graph: Graph, node: onnx.NodeProto) -> Cut | None:
    """The layer around `node`, or None if it needs more of the graph than its operands."""
    cut = Cut()
    for operand in activations(graph, node):
        _find_input(graph, node, operand, cut)
    _find_output(graph, node, cut)

    made = {name: each for each in (*cut.input_quantizers.values(), *cut.added) for name in each.output}
    needed: dict[str, onnx.NodeProto] = {}
    pending = [cut.output]
    while pending:
        name = pending.pop()
        if name in cut.inputs or name in graph.initializers:
            continue
        producer = made.get(name) or graph.producers.get(name)
        if producer is None:
            return None
        if producer.output[0] not in needed:
            needed[producer.output[0]] = producer
            pending += names_read(producer)
    cut.nodes = in_order(list(needed.values()), {*cut.inputs, *graph.initializers})
    return cut
