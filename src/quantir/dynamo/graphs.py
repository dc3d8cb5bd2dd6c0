"""From a graph of AOTAutograd's, whose weights are inputs, back to a module that owns its weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.fx import GraphModule, Node

from quantir.errors import UnsupportedError

aten = torch.ops.aten

_CONTRACTIONS = ("mm", "mv", "dot", "conv", "linear", "matmul", "embedding")
_FUSED_OBSERVER = aten._fused_moving_avg_obs_fq_helper_functional.default


def examples(nodes: Sequence[Any]) -> list[Any]:
    """What Dynamo knows of each node's value: a fake tensor, a symbol or a constant."""
    return [node.meta.get("val") if isinstance(node, Node) else node for node in nodes]


def placeholders(graph: GraphModule) -> list[Node]:
    return list(graph.graph.find_nodes(op="placeholder"))


def prepare(graph: GraphModule) -> None:
    """Rewrite the graph so that it can be traced again, on contiguous inputs, without Dynamo's symbols.

    Dynamo passes each dynamic size as an integer of its own. Reading it from a tensor keeps the two equal.
    """
    inputs = placeholders(graph)
    axes = {
        size.node.expr: (node, axis)
        for node, example in zip(inputs, examples(inputs), strict=True)
        for axis, size in enumerate(getattr(example, "shape", ()))
        if isinstance(size, torch.SymInt)
    }
    for node, example in zip(inputs, examples(inputs), strict=True):
        if isinstance(example, torch.SymInt) and example.node.expr in axes:
            with graph.graph.inserting_after(inputs[-1]):
                node.replace_all_uses_with(
                    graph.graph.call_function(aten.sym_size.int, axes[example.node.expr])
                )
    for node in graph.graph.nodes:
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
        elif node.target is aten.as_strided.default and not node.args[0].meta["val"].is_contiguous():
            raise UnsupportedError(f"`{node.name}` (as_strided) reads a tensor that is not contiguous.")
    graph.recompile()


def weight_positions(graph: GraphModule, static: Sequence[int], mutated: Sequence[int]) -> list[int]:
    """The inputs to compile in as constants, out of the parameters and buffers.

    They are worth it only where there are weights to pack. State that the graph updates stays an input,
    except for a fused observer's: that op counts as a write even when it is frozen, and needs to be constant.
    """
    inputs = placeholders(graph)
    names = [node.target.__name__ for node in graph.graph.nodes if node.op == "call_function"]
    packs = any(word in name for name in names for word in _CONTRACTIONS)
    observed = {
        operand
        for node in graph.graph.find_nodes(op="call_function", target=_FUSED_OBSERVER)
        for operand in node.args[1:7]
    }
    return [
        position
        for position, node in enumerate(inputs)
        if node in observed or (packs and position in static and position not in mutated and node.users)
    ]


def dynamic_axes(example: Any) -> Any:
    """`torch.export`'s spelling of what Dynamo left symbolic in one input."""
    if isinstance(example, torch.SymInt):
        return Dim.AUTO
    symbolic = [axis for axis, size in enumerate(getattr(example, "shape", ())) if not isinstance(size, int)]
    return dict.fromkeys(symbolic, Dim.AUTO) or None


class WithConstants(nn.Module):
    """The graph as a function of the inputs at `positions`. The others are `constants`, or are unused."""

    def __init__(self, graph: GraphModule, positions: Sequence[int], constants: Mapping[int, Any]) -> None:
        super().__init__()
        self.graph_module = graph
        self.names = [node.name for node in placeholders(graph)]
        self.positions = positions
        for position, value in constants.items():
            if isinstance(value, Tensor):
                self.register_buffer(self.names[position], value)
            else:
                setattr(self, self.names[position], value)

    def forward(self, *inputs: Any) -> Any:
        given = dict(zip(self.positions, inputs, strict=True))
        operands = [
            given.get(position, getattr(self, name, None)) for position, name in enumerate(self.names)
        ]
        with torch.fx.traceback.preserve_node_meta():  # Errors then name lines of the user's model.
            return torch.fx.Interpreter(self.graph_module).run(*operands)
