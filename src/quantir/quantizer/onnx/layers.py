"""Find the nodes of an ONNX graph that multiply an activation by a stored weight."""

from dataclasses import dataclass

import onnx_ir as ir

from quantir.errors import InvalidModelError, UsageError
from quantir.frontend.onnx.graphs import constant_values, is_op, label, name_of, nested_nodes, operand
from quantir.quantizer.engine import Layer, select
from quantir.quantizer.onnx.graph import FLOAT_TYPES, Graph
from quantir.quantizer.recipe import Recipe

_CONTRACTIONS = ("MatMul", "Gemm", "Conv", "ConvTranspose")
_QUANTIZED = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "MatMulNBits")


@dataclass(frozen=True, kw_only=True)
class Site(Layer):
    """A layer and where it is: its node, and the axis on which that node wants the weight's outputs."""

    node: ir.Node
    activation: ir.Value
    activation_transposed: bool
    weight_name: str
    output_axis: int


def find_sites(graph: Graph, recipe: Recipe) -> list[Site]:
    nodes = graph.model.graph
    if quantized := next((node for node in nodes if node.op_type in _QUANTIZED), None):
        raise UsageError(
            f"`{label(quantized)}` ({quantized.op_type}): the model is quantized already. "
            "Start from the float model."
        )
    constants = constant_values(nodes)

    sites: dict[str, Site] = {}
    obstacles, names = {}, set()
    for position, node in enumerate(nodes):
        if (name := label(node)) in sites or name in obstacles:
            name = f"{name}#{position}"
        if any(is_op(each, *_CONTRACTIONS) for each in nested_nodes(node)):
            obstacles[name] = "they are in the branch or body of a control-flow node"
        left, right = operand(node, 0), operand(node, 1)
        if not (is_op(node, *_CONTRACTIONS) and left and right and len(constants & {left, right}) == 1):
            continue
        source, flipped = _trace_weight(right)
        stored, weight = name_of(source), source.const_value
        names |= {name, stored}
        if recipe.excludes(name, stored):
            continue
        if left in constants:
            obstacles[name] = "the weight is the left operand"
        elif weight is None or weight.dtype not in FLOAT_TYPES:
            obstacles[name] = "the weight is not a stored float tensor"
        elif node.op_type == "ConvTranspose" or (len(weight.shape) == 2) == (node.op_type == "Conv"):
            obstacles[name] = f"{node.op_type} with a weight of rank {len(weight.shape)} is not supported"
        elif len(weight.shape) < 2 or (flipped and node.op_type == "Conv"):
            obstacles[name] = "the weight is not a matrix or a stored filter"
        else:
            axis = int(node.op_type != "Conv" and not _attribute(node, "transB", 0))
            sites[name] = Site(
                name,
                graph.weight(stored, weight),
                recipe.weight_format(),
                transposed=bool(axis) != flipped,
                node=node,
                activation=left,
                activation_transposed=bool(_attribute(node, "transA", 0)),
                weight_name=stored,
                output_axis=axis,
            )
    recipe.check_exclusions(sorted(names))
    return select(sites.values(), obstacles)


def _attribute(node: ir.Node, name: str, default: object) -> object:
    value = node.attributes[name].value if name in node.attributes else default
    if type(value) is not type(default):
        raise InvalidModelError(
            f"`{label(node)}` ({node.op_type}): its attribute {name!r} has the wrong type"
        )
    return value


def _trace_weight(value: ir.Value) -> tuple[ir.Value, bool]:
    """Look through the Identity and matrix Transpose nodes by which exporters share a weight."""
    flipped = False
    while (
        (node := value.producer()) and is_op(node, "Identity", "Transpose") and (source := operand(node, 0))
    ):
        if node.op_type == "Transpose":
            if _attribute(node, "perm", (1, 0)) != (1, 0):
                break
            flipped = not flipped
        value = source
    return value, flipped
