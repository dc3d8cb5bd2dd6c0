"""Autocast, which `torch.export` leaves in a graph as regions and not as casts.

PyTorch's own autocast kernels make the casts, as the tracer passes an op through them. As in eager mode,
autocast stays on inside a composite op that has no such kernel: `einsum` is affected through its `bmm`.
"""

from __future__ import annotations

import functools
from collections.abc import Container
from contextlib import AbstractContextManager, nullcontext

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from quantir import torch_internals
from quantir.torch_internals import OpOverload, wrap_with_autocast

aten = torch.ops.aten

CAST_INSIDE = (aten.pad.default, aten.adaptive_avg_pool3d.default)
"""Composite ops that have rules, though autocast has a kernel for an op inside them."""


def current_dtype() -> torch.dtype | None:
    """What the calling thread casts CPU tensors to, or None if autocast is off."""
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None


def set_to(dtype: torch.dtype | None) -> AbstractContextManager[object]:
    if dtype == current_dtype():
        return nullcontext()
    return torch.autocast("cpu", dtype, enabled=dtype is not None, cache_enabled=False)


@functools.cache
def has_kernel(op: OpOverload) -> bool:
    return torch_internals.has_kernel(op.name(), "AutocastCPU")


def _affects(program: ExportedProgram) -> bool:
    graphs = [each.graph for each in program.graph_module.modules() if isinstance(each, GraphModule)]
    nodes = [
        node for graph in graphs for node in graph.find_nodes(op="call_function", target=wrap_with_autocast)
    ]
    return current_dtype() is not None or any(node.args[2] for node in nodes)


def reaching_into_composites(program: ExportedProgram, kept: Container[str]) -> AbstractContextManager[None]:
    """While `program` is traced again, composite ops open up before autocast is left behind.

    `run_decompositions` opens them only later, unless they have an autograd kernel. `kept` ones stay whole.
    """
    opened_anyway = (*CAST_INSIDE, aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)
    return torch_internals.decomposing_at_autograd(
        op
        for op in (torch.export.default_decompositions() if _affects(program) else ())
        if op in opened_anyway or str(op).removesuffix(".default") not in kept
    )


def is_for_another_device(node: Node) -> bool:
    """Whether the node is a region in a program exported on a GPU, whose casts only PyTorch can make."""
    return node.target is wrap_with_autocast and node.args[0] != "cpu" and bool(node.args[2])
