"""Gives exported graphs the modules that export flattened, so that they can be paired like any other model.

    x -> quantize -> dequantize -> conv2d -> relu        x -> layer_0 -> relu
          weight -> dequantize ----^
    x -> conv2d -> batch_norm -> relu                    x -> layer_0 -> relu

Quantizers rename nodes but keep their order, so contractions are matched by aligning the two sequences.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterator
from difflib import SequenceMatcher

import torch
from torch import fx

from quantir.accuracy.pair import Layer
from quantir.torch_internals import OpOverload

_CONTRACTIONS = {"addmm", "bmm", "convolution", "embedding", "linear", "matmul", "mm"}
_CONTRACTIONS |= {f"{kind}{rank}d" for kind in ("conv", "conv_transpose") for rank in (1, 2, 3)}


def _op_name(node: fx.Node) -> str:
    return node.target.overloadpacket.__name__ if isinstance(node.target, OpOverload) else ""


def _quantizes(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _quantizes(node.all_input_nodes[0])
    namespace = getattr(node.target, "namespace", "")
    return namespace in ("quantized_decomposed", "torchao") or "fake_quant" in _op_name(node)


def _batch_norm_after(node: fx.Node) -> fx.Node | None:
    """The batch norm that alone uses `node`, perhaps by way of quantizers."""
    while len(node.users) == 1:
        (node,) = node.users
        if "batch_norm" in _op_name(node):
            return next(iter(node.users)) if isinstance(node.meta.get("val"), tuple | list) else node
        if not _quantizes(node):
            break
    return None


class _Graph:
    def __init__(self, module: fx.GraphModule) -> None:
        self.module = module
        self.constants: set[fx.Node] = set()
        for node in module.graph.nodes:
            if node.op != "placeholder" and self.constants.issuperset(node.all_input_nodes):
                self.constants.add(node)
        self.contractions = [
            node
            for node in module.graph.nodes
            if _op_name(node) in _CONTRACTIONS and node not in self.constants
        ]

    def keys(self) -> list[tuple[str, int]]:
        """Each contraction's op and the size of its weight, both of which quantization keeps."""

        def weight_size(node: fx.Node) -> int:
            values = (each.meta.get("val") for each in node.all_input_nodes if each in self.constants)
            return max((value.numel() for value in values if torch.is_tensor(value)), default=0)

        return [(_op_name(node), weight_size(node)) for node in self.contractions]

    def cut(self, contraction: fx.Node, end: fx.Node) -> tuple[fx.GraphModule, list[fx.Node]]:
        """The layer from the quantizers ahead of `contraction` to `end`, and the nodes that it reads."""
        graph = fx.Graph()
        inside: dict[fx.Node, None] = {}
        inputs: dict[fx.Node, fx.Node] = {}

        def visit(node: fx.Node) -> None:
            if node in inside or node in inputs:
                return
            if node >= contraction or node in self.constants or _quantizes(node):
                for operand in node.all_input_nodes:
                    visit(operand)
                inside[node] = None
            else:
                inputs[node] = graph.placeholder(f"input_{len(inputs)}")

        visit(end)
        copies = dict(inputs)
        for node in inside:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta = {}
        graph.output(copies[end])
        return fx.GraphModule(self.module, graph), list(inputs)

    def replace(self, end: fx.Node, path: str, layer: fx.GraphModule, inputs: list[fx.Node]) -> None:
        self.module.add_submodule(path, layer)
        with self.module.graph.inserting_after(end):
            call = self.module.graph.call_module(path, tuple(inputs))
        call.meta["val"] = end.meta.get("val")
        end.replace_all_uses_with(call)


def _names(nodes: list[fx.Node]) -> Iterator[str]:
    """The path of each node's module, and the node's own name where the path alone is not enough."""
    paths = [next(reversed(node.meta.get("nn_module_stack", {}).values()), ("",))[0] for node in nodes]
    uses = Counter(paths)
    for node, path in zip(nodes, paths, strict=True):
        yield path if path and uses[path] == 1 else f"{path}:{node.name}".lstrip(":")


def _dtypes(nodes: list[fx.Node]) -> list[torch.dtype | None]:
    return [getattr(node.meta.get("val"), "dtype", None) for node in nodes]


def outline_layers(
    float_module: fx.GraphModule, quantized_module: fx.GraphModule
) -> tuple[dict[Layer, str], list[str]]:
    """Edit both modules. Returns the path that each layer has in them, and notes on those left unpaired."""
    exact, quantized = _Graph(float_module), _Graph(quantized_module)
    names = list(_names(exact.contractions))
    blocks = SequenceMatcher(None, exact.keys(), quantized.keys(), autojunk=False).get_matching_blocks()
    partners = {at + offset: other + offset for at, other, size in blocks for offset in range(size)}

    paths, notes = {}, []
    for index, node in enumerate(exact.contractions):
        if index not in partners:
            notes.append(f"{names[index]} is left out: the quantized graph has no {_op_name(node)} like it.")
            continue
        partner = quantized.contractions[partners[index]]
        end = node if _batch_norm_after(partner) else _batch_norm_after(node) or node
        layer, inputs = exact.cut(node, end)
        partner_layer, partner_inputs = quantized.cut(partner, partner)
        if _dtypes(inputs) != _dtypes(partner_inputs):
            notes.append(f"{names[index]} is left out: its quantized form takes other inputs.")
            continue
        path = paths[Layer(names[index], _op_name(node))] = f"quantir_layer_{index}"
        exact.replace(end, path, layer, inputs)
        quantized.replace(partner, path, partner_layer, partner_inputs)
    for module in (float_module, quantized_module):
        module.graph.eliminate_dead_code()
        module.recompile()
    return paths, notes
