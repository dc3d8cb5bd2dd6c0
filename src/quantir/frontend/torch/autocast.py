"""Autocast, which `torch.export` leaves in a graph as regions and not as casts.

PyTorch's own autocast kernels make the casts, as the tracer passes an op through them. As in eager mode,
autocast stays on inside a composite op that has no such kernel: `einsum` is affected through its `bmm`.
"""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager, nullcontext

import torch
from torch._higher_order_ops.wrap import wrap_with_autocast
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node


def current_dtype() -> torch.dtype | None:
    """What the calling thread casts CPU tensors to, or None if autocast is off."""
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None


def set_to(dtype: torch.dtype | None) -> AbstractContextManager[object]:
    if dtype == current_dtype():
        return nullcontext()
    return torch.autocast("cpu", dtype, enabled=dtype is not None, cache_enabled=False)


@functools.cache
def has_kernel(op: OpOverload) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "AutocastCPU"))


def affects(program: ExportedProgram) -> bool:
    graphs = [each.graph for each in program.graph_module.modules() if isinstance(each, GraphModule)]
    nodes = [
        node for graph in graphs for node in graph.find_nodes(op="call_function", target=wrap_with_autocast)
    ]
    return current_dtype() is not None or any(node.args[2] for node in nodes)


def is_for_another_device(node: Node) -> bool:
    """Whether the node is a region in a program exported on a GPU, whose casts only PyTorch can make."""
    return node.target is wrap_with_autocast and node.args[0] != "cpu" and bool(node.args[2])
