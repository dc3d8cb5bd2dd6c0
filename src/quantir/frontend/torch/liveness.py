"""Which nodes of an exported graph matter. The others are not imported, so they cannot block a model."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from quantir.frontend.torch.rules.table import aten_op
from quantir.frontend.torch.schemas import updates_statistics
from quantir.torch_internals import HigherOrderOperator, OpOverload, schema

aten = torch.ops.aten

_ASSERTIONS = (aten._assert_scalar.default, *map(aten_op, ("aten._assert_async", "aten._assert_async.msg")))
_LAYOUT_QUERIES = (aten.sym_storage_offset.default, aten.sym_stride.int)


def live_nodes(graph: Graph, buffers: Container[str] = ()) -> set[Node]:
    """Those that a result, a write or an assertion needs. Updating one of `buffers` counts if it is read.

    An assertion about a tensor's size does not keep that tensor, and one about strides is dropped.
    """
    writes = [node for node in graph.nodes if _writes(node)]
    updates = {node for node in writes if node.args and getattr(node.args[0], "name", None) in buffers}
    live = ancestors([graph.output_node(), *(node for node in writes if node not in updates)])
    live |= ancestors([node for node in updates if node.args[0] in live], live)
    for node in graph.nodes:
        if node.target in _ASSERTIONS and all(_matters(query, live) for query in _queries(node)):
            live |= ancestors([node], live)
    return live


def ancestors(roots: Iterable[Any], known: Container[Node] = ()) -> set[Node]:
    """The nodes among `roots`, and all that they use, as far as the `known` ones."""
    pending = [root for root in roots if isinstance(root, Node)]
    found = set(pending)
    while pending:
        new = [node for node in pending.pop().all_input_nodes if node not in found and node not in known]
        found.update(new)
        pending += new
    return found


def _writes(node: Node) -> bool:
    target = node.target
    if isinstance(target, HigherOrderOperator):
        return target.name().startswith("wrap_with")  # Its body may write to an operand.
    if not isinstance(target, OpOverload):
        return False
    return schema(target).is_mutable or updates_statistics(target, node.args, node.kwargs)


def _queries(assertion: Node) -> Iterator[Node]:
    """The nodes that take the numbers of an assertion from tensors."""
    pending, seen = [assertion], {assertion}
    while pending:
        node = pending.pop()
        if any(isinstance(operand.meta.get("val"), Tensor) for operand in node.all_input_nodes):
            yield node
        else:
            pending += (new := [operand for operand in node.all_input_nodes if operand not in seen])
            seen.update(new)


def _matters(query: Node, live: Container[Node]) -> bool:
    source = query.all_input_nodes[0]
    if query.target in (aten.sym_size.int, aten.sym_numel.default):
        return (
            source in live or source.op == "placeholder" or not free_unbacked_symbols(query.meta.get("val"))
        )
    return query.target not in _LAYOUT_QUERIES
