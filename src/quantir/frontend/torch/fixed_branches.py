"""Lets `torch.export` trace an `if` on a tensor that the model's parameters and buffers decide.

Quantizers ask whether they are initialized, or whether a zero point is zero. Export refuses, since it has no
values. A compiled model's state is fixed unless the model writes to it, so the answer is computed here, by
running the part of the graph that leads to the question.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.overrides import TorchFunctionMode

from quantir.errors import UnsupportedError
from quantir.frontend.torch.schemas import is_view
from quantir.torch_internals import FakeTensor, OpOverload, schema, without_dispatch_modes

aten = torch.ops.aten


def _state(model: nn.Module) -> dict[str, Tensor]:
    return dict(
        [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    )


def _written_operands(node: Node) -> list[Node]:
    if not isinstance(node.target, OpOverload) or node.target is aten.detach_.default:
        return []
    found: list[Node] = []
    for position, argument in enumerate(schema(node.target).arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            given = node.args[position] if position < len(node.args) else node.kwargs.get(argument.name)
            torch.fx.map_arg(given, found.append)
    return found


def _written(graph: Graph) -> set[Node]:
    """The nodes whose memory some op writes to, directly or through a view."""
    written: set[Node] = set()
    for node in reversed(graph.nodes):
        written.update(_written_operands(node))
        if node in written and (not isinstance(node.target, OpOverload) or is_view(node.target)):
            written.update(node.all_input_nodes[:1])
    return written


def _sources(node: Node) -> list[Node]:
    """The operands whose values matter."""
    return node.all_input_nodes[: 1 if node.target is aten.type_as.default else None]


class FixedBranches(TorchFunctionMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._model, self._values = model, _state(model)
        self._consulted: set[str] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **(kwargs or {}))
        asks = function is Tensor.__bool__ or (function is Tensor.item and args[0].dtype == torch.bool)
        if asks and (value := self._evaluate(args[0])) is not None:
            with without_dispatch_modes():
                return function(value)
        return function(*args, **(kwargs or {}))

    def _evaluate(self, tensor: Tensor) -> Tensor | None:
        """None if it depends on an input, on chance, or on anything that is written to."""
        if (mode := get_proxy_mode()) is None or not isinstance(tensor, FakeTensor):
            return None

        tracer: Any = mode.tracer

        def node_of(traced: Tensor) -> Any:
            return get_proxy_slot(traced, tracer, None, lambda slot: slot.proxy.node)

        if (question := node_of(tensor)) is None:
            return None
        # While it traces, export has put tensors without data in place of the model's own.
        names = {node_of(x): name for name, x in _state(self._model).items() if name in self._values}
        needed, written = {question}, _written(question.graph)
        for node in reversed(question.graph.nodes):
            if node in needed:
                is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
                if node in written or is_random or (node.op == "placeholder" and node not in names):
                    return None
                needed.update(_sources(node))
        values: dict[Node, Any] = {}
        with without_dispatch_modes():
            for node in filter(needed.__contains__, question.graph.nodes):
                if node.op == "placeholder":
                    values[node] = self._values[names[node]]
                elif node.op == "get_attr":
                    values[node] = getattr(tracer.root, node.target, None)
                elif node.target is aten.type_as.default:
                    values[node] = values[node.args[0]].to(node.meta["val"].dtype)
                else:
                    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.get)
                    values[node] = node.target(*args, **kwargs)
                if node.op != "call_function" and not _has_data(values[node]):
                    return None
        self._consulted.update(names[node] for node in needed if node in names)
        return values[question]

    def check(self, program: ExportedProgram) -> None:
        """An answer holds for every call only if the model never changes what it rests on."""
        signature = program.graph_signature
        names = {**signature.inputs_to_buffers, **signature.inputs_to_parameters}
        written = {names.get(node.name) for node in _written(program.graph)} if self._consulted else set()
        if changing := sorted(self._consulted & written):
            raise UnsupportedError(
                f"The model branches on `{changing[0]}` and also writes to it, so later calls may differ. "
                "Run the model once before compiling it, or use `torch.where` or `torch.cond` there."
            )


def _has_data(value: Any) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, FakeTensor) and not value.is_meta
