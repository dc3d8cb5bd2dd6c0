"""Find the nodes of an ONNX graph that multiply an activation by a stored weight."""

import collections
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

import onnx_ir as ir

from quantir.errors import InvalidModelError, UsageError
from quantir.frontend.onnx.graphs import (
    constant_values,
    is_op,
    label,
    name_of,
    nested_nodes,
    only_consumer,
    operand,
)
from quantir.quantizer.layers import Layer, Window, large_tables, select
from quantir.quantizer.onnx.graph import FLOAT_TYPES, Graph
from quantir.quantizer.recipe import Recipe
from quantir.quantizer.rounding import WeightFormat

_CONTRACTIONS = ("MatMul", "Gemm", "Conv", "ConvTranspose")
_QUANTIZED = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "MatMulNBits")

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Site(Layer):
    """A layer and where it is, in terms that hold in any copy of the graph.

    `position` is its node's, which wants the weight's outputs on `output_axis`. `activation` and `result`
    name its input and its output, and `bias_at` is the node and the operand that hold its bias.
    A Gemm `is_unusual` if it transposes its input, has factors of its own, or adds more than a vector.
    """

    position: int
    activation: str
    result: str
    bias_at: tuple[int, int] | None = None
    activation_transposed: bool
    weight_name: str
    output_axis: int
    is_unusual: bool = False

    @property
    def takes_token_scales(self) -> bool:
        return self.window is None and not self.is_unusual


def find_sites(graph: Graph, recipe: Recipe) -> list[Site]:
    nodes = graph.model.graph
    if quantized := next((node for node in nodes if node.op_type in _QUANTIZED), None):
        raise UsageError(
            f"`{label(quantized)}` ({quantized.op_type}): the model is quantized already. "
            "Start from the float model."
        )
    constants, positions = constant_values(nodes), {node: position for position, node in enumerate(nodes)}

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
            site = Site(
                name,
                graph.weight(stored, weight),
                recipe.weight_format(),
                transposed=bool(axis) != flipped,
                window=_window(node, tuple(weight.shape.numpy()[2:])) if node.op_type == "Conv" else None,
                position=position,
                activation=name_of(left),
                result=name_of(node.outputs[0]),
                activation_transposed=bool(_attribute(node, "transA", 0)),
                weight_name=stored,
                output_axis=axis,
            )
            sites[name] = _with_bias(site, node, graph, positions)
    tables = list(_tables(graph)) if recipe.embeddings != "float" else []
    recipe.check_exclusions(sorted(names.union(*((each.name, each.weight_name) for each in tables))))
    users = collections.Counter(site.weight_name for site in sites.values())
    marked = [
        replace(site, is_shared=True) if users[site.weight_name] > 1 else site for site in sites.values()
    ]
    if recipe.embeddings != "float":
        marked += large_tables([each for each in tables if not recipe.excludes(each.name, each.weight_name)])
    return select(marked, obstacles)


def _tables(graph: Graph) -> Iterator[Site]:
    """Each Gather of rows from a stored matrix that nothing else reads."""
    for position, node in enumerate(graph.model.graph):
        table = operand(node, 0)
        if not (is_op(node, "Gather") and table and sole_user(table) and _attribute(node, "axis", 0) == 0):
            continue
        if table.is_initializer() and (weight := graph.stored(table)) is not None and len(weight.shape) == 2:
            yield Site(
                name_of(table),
                weight,
                WeightFormat("int8"),
                is_table=True,
                position=position,
                activation=name_of(operand(node, 1)),
                result=name_of(node.outputs[0]),
                activation_transposed=False,
                weight_name=name_of(table),
                output_axis=0,
            )


def sole_user(value: ir.Value) -> ir.Node | None:
    """The one node that reads the value, if nothing else does."""
    return None if value.is_graph_output() else only_consumer(value)


def _with_bias(site: Site, node: ir.Node, graph: Graph, positions: dict[ir.Node, int]) -> Site:
    """A MatMul's bias is in the Add after it. The weight of an unusual Gemm keeps its meaning."""
    holder, index = node, 2
    if node.op_type == "MatMul":
        if not ((user := sole_user(node.outputs[0])) and is_op(user, "Add") and len(user.inputs) == 2):
            return site
        holder, index = user, int(user.inputs[0] is node.outputs[0])
    if site.activation_transposed or any(_attribute(node, name, 1.0) != 1 for name in ("alpha", "beta")):
        return replace(site, is_shared=True, is_unusual=True)
    if operand(holder, index) is None:
        return replace(site, gains_bias=True)
    if (bias := graph.stored(operand(holder, index))) is None or tuple(bias.shape) != (site.outputs,):
        return replace(site, is_shared=holder is node, is_unusual=holder is node)
    return replace(site, bias=bias, bias_at=(positions[holder], index), result=name_of(holder.outputs[0]))


def _window(node: ir.Node, kernel: tuple[int, ...]) -> Window:
    """Automatic padding is taken as even, which is close enough for statistics."""
    rank = len(kernel)
    stride, dilation = (_attribute(node, name, (1,) * rank) for name in ("strides", "dilations"))
    pads, groups = _attribute(node, "pads", (0,) * 2 * rank), _attribute(node, "group", 1)
    if (len(stride), len(dilation), len(pads)) != (rank, rank, 2 * rank) or groups < 1:
        raise InvalidModelError(f"`{label(node)}` (Conv): its attributes do not fit a kernel of rank {rank}")
    if _attribute(node, "auto_pad", "").startswith("SAME"):
        spans = [step * (size - 1) for step, size in zip(dilation, kernel, strict=True)]
        pads = (*(span // 2 for span in spans), *(span - span // 2 for span in spans))
    return Window(kernel, stride, dilation, tuple(zip(pads[:rank], pads[rank:], strict=True)), groups)


def _attribute(node: ir.Node, name: str, default: T) -> T:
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
