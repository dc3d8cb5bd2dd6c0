"""The inputs, buffers and parameters that a functionalized program writes to."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from quantir.arithmetic import Array
from quantir.errors import UnsupportedError
from quantir.frontend.torch.liveness import ancestors
from quantir.runtime.signature import Buffer, Signature, TensorSpec, Update
from quantir.runtime.state import share_memory

_FROZEN_OBSERVER = torch.ops.aten._fused_moving_avg_obs_fq_helper_functional.default


@dataclass(frozen=True)
class Write:
    """The placeholder `target`, which the user knows as `name`, gets the graph's result at `position`."""

    name: str
    target: Node
    position: int
    is_input: bool


def find_writes(program: ExportedProgram) -> list[Write]:
    """The writes that make state. There are none if all are to buffers that no result reads."""
    signature, graph = program.graph_signature, program.graph
    targets = {
        (spec.kind == InputKind.USER_INPUT, spec.target or spec.arg.name): node
        for spec, node in zip(signature.input_specs, graph.find_nodes(op="placeholder"), strict=True)
    }
    returned: Any = graph.output_node().args[0]
    results, writes = [], []
    for position, (spec, node) in enumerate(zip(signature.output_specs, returned, strict=True)):
        is_input, name = spec.kind == OutputKind.USER_INPUT_MUTATION, spec.target or ""
        if is_input or spec.kind in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION):
            if not _leaves_unchanged(node, targets[is_input, name]):
                writes.append(Write(name, targets[is_input, name], position, is_input))
        elif spec.kind == OutputKind.USER_OUTPUT:
            results.append(node)
    read = ancestors(results) if writes else set()
    if not any(write.is_input or write.target in read for write in writes):
        return []
    for write in writes:
        if write.target.meta["val"].is_complex():
            raise UnsupportedError(
                f"The model writes to `{write.name}`, which is complex. Use its `view_as_real`."
            )
    return writes


def _leaves_unchanged(node: Any, target: Node) -> bool:
    """A fused observer counts as writing to its statistics, but only a frozen one is imported."""
    while node.target is operator.getitem and node.args[0].target is _FROZEN_OBSERVER:
        observer, result = node.args
        node = observer.args[result + 1]
    return node is target


def check_unshared(name: str, tensors: Mapping[str, Tensor]) -> None:
    """Refuse a write to one of the model's tensors that eager mode would show in another."""
    for other, tensor in tensors.items():
        if other != name and share_memory(tensors[name], tensor):
            raise UnsupportedError(
                f"The model writes to `{name}`, which shares memory with `{other}`. Register one tensor, and "
                "take views of it in `forward`."
            )


def with_state(signature: Signature, writes: Sequence[Write], buffers: Mapping[str, Array]) -> Signature:
    """`signature`, with one more input for each buffer, and one more output for each write."""
    given = signature.inputs
    inputs = (*given, *(TensorSpec(name, array.dtype.name, array.shape) for name, array in buffers.items()))
    places = {(at < len(given), spec.name): at for at, spec in enumerate(inputs)}
    targets = [places[write.is_input, write.name] for write in writes]
    return replace(
        signature,
        inputs=inputs,
        outputs=(*signature.outputs, *(inputs[at] for at in targets)),
        updates=tuple(Update(at, number) for number, at in enumerate(targets, len(signature.outputs))),
        buffers=tuple(Buffer(array.tobytes()) for array in buffers.values()),
    )
