"""Find the nodes of an ONNX graph that multiply an activation by a stored weight."""

from dataclasses import dataclass

import onnx
from onnx import TensorProto

from quantir.errors import UsageError
from quantir.frontend.onnx.model import label, names_read, subgraphs
from quantir.quantizer.engine import Layer, select
from quantir.quantizer.onnx.graph import FLOAT_TYPES, Graph, is_op
from quantir.quantizer.recipe import Recipe

_CONTRACTIONS = ("MatMul", "Gemm", "Conv", "ConvTranspose")
_QUANTIZED = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "MatMulNBits")


@dataclass(frozen=True)
class Site:
    """Where a layer is: its node's position, and the axis on which that node wants the weight's outputs."""

    layer: Layer
    position: int
    activation: str
    activation_transposed: bool
    weight: TensorProto
    output_axis: int


def constant_values(graph: onnx.GraphProto) -> set[str]:
    """The initializers, and all that is computed from nothing else."""
    constants = {tensor.name for tensor in graph.initializer}
    for node in graph.node:
        if names_read(node) <= constants:
            constants.update(node.output)
    return constants - {""}


def find_sites(graph: Graph, recipe: Recipe) -> dict[str, Site]:
    nodes = graph.model.graph.node
    if quantized := next((node for node in nodes if node.op_type in _QUANTIZED), None):
        raise UsageError(
            f"`{label(quantized)}` ({quantized.op_type}): the model is quantized already. "
            "Start from the float model."
        )
    constants = constant_values(graph.model.graph)
    initializers = {tensor.name: tensor for tensor in graph.model.graph.initializer}
    producers = {name: node for node in nodes for name in node.output}

    sites: dict[str, Site] = {}
    obstacles, names = {}, set()
    for position, node in enumerate(nodes):
        name = (
            f"{label(node)}#{position}" if label(node) in sites or label(node) in obstacles else label(node)
        )
        if any(map(_has_contraction, subgraphs(node))):
            obstacles[name] = "they are in the branch or body of a control-flow node"
        if (
            not is_op(node, *_CONTRACTIONS)
            or len(node.input) < 2
            or len(constants & set(node.input[:2])) != 1
        ):
            continue
        stored, flipped = _trace_weight(node.input[1], producers)
        names |= {name, stored}
        if recipe.excludes(name, stored):
            continue
        weight = initializers.get(stored)
        if node.input[0] in constants:
            obstacles[name] = "the weight is the left operand"
        elif weight is None or weight.data_type not in FLOAT_TYPES:
            obstacles[name] = "the weight is not a stored float tensor"
        elif node.op_type == "ConvTranspose" or (len(weight.dims) == 2) == (node.op_type == "Conv"):
            obstacles[name] = f"{node.op_type} with a weight of rank {len(weight.dims)} is not supported"
        elif len(weight.dims) < 2 or (flipped and node.op_type == "Conv"):
            obstacles[name] = "the weight is not a matrix or a stored filter"
        else:
            axis = int(node.op_type != "Conv" and not _flag(node, "transB"))
            layer = Layer(
                name, graph.weight(weight), recipe.weight_format(), transposed=bool(axis) != flipped
            )
            sites[name] = Site(layer, position, node.input[0], _flag(node, "transA"), weight, axis)
    recipe.check_exclusions(sorted(names))
    return {
        layer.name: sites[layer.name] for layer in select([site.layer for site in sites.values()], obstacles)
    }


def _trace_weight(name: str, producers: dict[str, onnx.NodeProto]) -> tuple[str, bool]:
    """Look through the Identity and matrix Transpose nodes by which exporters share a weight."""
    flipped = False
    while (node := producers.get(name)) is not None and is_op(node, "Identity", "Transpose") and node.input:
        if node.op_type == "Transpose":
            if node.attribute and list(node.attribute[0].ints) != [1, 0]:
                break
            flipped = not flipped
        name = node.input[0]
    return name, flipped


def _flag(node: onnx.NodeProto, name: str) -> bool:
    return any(attribute.name == name and attribute.i for attribute in node.attribute)


def _has_contraction(graph: onnx.GraphProto) -> bool:
    return any(
        is_op(node, *_CONTRACTIONS) or any(map(_has_contraction, subgraphs(node))) for node in graph.node
    )
