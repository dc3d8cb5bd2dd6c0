"""Branches, loops, and the resource variables in which a streaming model keeps its state."""

from __future__ import annotations

from functools import partial

from quantir.frontend.tflite.node import Converter, Node
from quantir.graph import Builder, Value
from quantir.graph.control_flow import branch, loop


def _if(g: Builder, node: Node) -> list[Value]:
    arguments = [node[i] for i in range(1, len(node.inputs))]
    arms = [
        partial(node.context.run, node.need(f"{arm}SubgraphIndex"), arguments) for arm in ("then", "else")
    ]
    return branch(g, node[0], *arms)


def _while(g: Builder, node: Node) -> list[Value]:
    test, body = (partial(node.context.run, node.need(f"{part}SubgraphIndex")) for part in ("cond", "body"))
    initial = [node[i] for i in range(len(node.inputs))]
    return loop(g, initial, lambda _, *carried: body(carried), condition=lambda *carried: test(carried)[0])


def _call_once(g: Builder, node: Node) -> list[Value]:
    node.context.initialize(node.need("initSubgraphIndex"))
    return []


def _handle(g: Builder, node: Node) -> list[str]:
    """A variable goes by its name, in every subgraph."""
    return [b"/".join(filter(None, (node.get("container"), node.get("sharedName")))).decode(errors="replace")]


def _assign(g: Builder, node: Node) -> list[Value]:
    node.context.assign(node.operand(0), node[1])
    return []


CONVERTERS: dict[str, Converter] = {
    "ASSIGN_VARIABLE": _assign,
    "CALL_ONCE": _call_once,
    "IF": _if,
    "READ_VARIABLE": lambda g, node: node.context.read_variable(node.operand(0)),
    "VAR_HANDLE": _handle,
    "WHILE": _while,
}
