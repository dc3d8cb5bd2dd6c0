"""Ops that address a tensor's storage, which a traced tensor does not have.

`as_strided(x[2:], size, stride, 3)` reads from the fourth element of `x`, not of `x[2:]`. So the op is given
the tensor that owns the storage, with its axes in the order of memory.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import optimization_hint, statically_known_true

from quantir.errors import UnsupportedError
from quantir.frontend.torch.schemas import bind, is_view
from quantir.frontend.torch.symbols import Symbols, same
from quantir.torch_internals import OpOverload

aten = torch.ops.aten

_RESIZES = (aten.resize.default, aten.resize_as.default)
OPS = (aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default, *_RESIZES)


def rebased(node: Node, arguments: Sequence[Any], values: Mapping[Node, Any], symbols: Symbols) -> list[Any]:
    """The arguments of one of `OPS`, with the whole storage as the tensor and an offset into that."""
    _, *window, offset = arguments
    source = node.all_input_nodes[0]
    example, owner = source.meta["val"], _owner(source)
    whole = owner.meta["val"]
    order = sorted(range(whole.ndim), key=lambda axis: -optimization_hint(whole.stride(axis)))
    takes_all = node.target in (aten.as_strided_scatter.default, *_RESIZES)
    if takes_all and not (owner is source and whole.is_contiguous()):
        raise UnsupportedError("its input is a view or is not contiguous; clone that input first")
    if node.target in _RESIZES:
        return list(arguments)
    if not _fills_storage(whole, order) or whole.dtype != example.dtype:
        raise UnsupportedError("its input is a part of a larger storage; clone that input first")
    offset = symbols.adopt(example.storage_offset()) if offset is None else offset
    return [values[owner].permute(order), *window, offset]


def _owner(node: Node) -> Node:
    """The node that made the storage of `node`'s tensor."""
    while True:
        view: Any = node.args[0] if node.target is operator.getitem else node
        if not isinstance(view.target, OpOverload) or not is_view(view.target):
            return node
        if node.meta["val"].untyped_storage() is not view.args[0].meta["val"].untyped_storage():
            return node
        node = view.args[0]


def _fills_storage(tensor: Tensor, order: Sequence[int]) -> bool:
    span = 1
    for axis in reversed(order):
        if not same(tensor.shape[axis], 1) and tensor.stride(axis) != span:
            return False
        span *= tensor.shape[axis]
    return statically_known_true(tensor.storage_offset() == 0)


def check_examples(program: ExportedProgram, examples: Sequence[Any]) -> None:
    """Refuse to address the storage of an input that is a view, since a call passes only its elements."""
    given = dict(zip(program.graph_signature.user_inputs, examples, strict=False))
    for op in OPS:
        for node in program.graph.find_nodes(op="call_function", target=op):
            name = _owner(node.all_input_nodes[0]).name
            example, offset = given.get(name), bind(op, node.args, node.kwargs)[-1]
            if isinstance(example, Tensor) and (
                not example.is_contiguous() or (example.storage_offset() and offset is not None)
            ):
                raise UnsupportedError(
                    f"`{node.name}` ({op}) addresses the storage of the input `{name}`, which is a view of "
                    "another tensor. Pass the whole tensor, and take the view inside the model."
                )
