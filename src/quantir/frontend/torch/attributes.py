"""Where `torch.export` loses what eager mode does when `forward` updates an attribute of its module.

It takes a tensor in a plain attribute for a constant, and forgets the update. And it records an assignment to
a buffer as a copy into the old tensor, which other names may still refer to.
"""

from __future__ import annotations

import itertools
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, TensorArgument
from torch.fx import Node

from quantir.errors import UnsupportedError
from quantir.frontend.torch.schemas import writes_first_argument
from quantir.frontend.torch.symbols import same_shape
from quantir.torch_internals import OpOverload

aten = torch.ops.aten

_ASSIGNED = "The tensor attributes? (.*) (was|were) assigned during export"


@contextmanager
def noting_assignments(names: set[str]) -> Iterator[None]:
    """Add to `names` the attributes that were given a tensor, which export tells only in a warning."""
    with warnings.catch_warnings():
        show = warnings.showwarning

        def note(message: Warning | str, *details: Any, **more: Any) -> None:
            if match := re.match(_ASSIGNED, str(message)):
                names.update(name.removeprefix("self.") for name in match[1].split(", "))
            else:
                show(message, *details, **more)

        warnings.filterwarnings("always", message=_ASSIGNED)
        warnings.showwarning = note
        yield


def register_updated(model: nn.Module, program: ExportedProgram, assigned: set[str]) -> bool:
    """Make a buffer of each attribute that `program` reads and updates. False if there is none."""
    graph = program.graph
    pairs = zip(program.graph_signature.input_specs, graph.find_nodes(op="placeholder"), strict=True)
    read = {
        node: spec.target or ""
        for spec, node in pairs
        if spec.kind == InputKind.CONSTANT_TENSOR and node.users
    }
    written = {
        _storage(operand)
        for node in (graph.nodes if read else ())
        if isinstance(node.target, OpOverload) and writes_first_argument(node.target)
        for operand in node.all_input_nodes[:1]
    }
    updated = [
        name for node, name in read.items() if name in assigned or (_storage(node) in written - {None})
    ]
    modules, found = dict(model.named_modules(remove_duplicate=False)), False
    for path, _, name in (each.rpartition(".") for each in updated):
        if path in modules and isinstance(vars(modules[path]).get(name), Tensor):
            modules[path].register_buffer(name, vars(modules[path]).pop(name), persistent=False)
            found = True
    return found


def _storage(node: Any) -> Any:
    value = node.meta.get("val") if isinstance(node, Node) else None
    return value.untyped_storage() if isinstance(value, Tensor) and value.layout == torch.strided else None


def keep_old_tensors(program: ExportedProgram) -> None:
    """Export ends the graph with a copy for each assignment. Clone what those would overwrite too early."""
    graph, signature = program.graph, program.graph_signature
    output, copies = graph.output_node(), []
    for node in itertools.islice(reversed(graph.nodes), 1, None):
        if node.target is not aten.copy_.default or not node.name.startswith("copy__default"):
            break
        copies.append(node)
    storages = {_storage(copy.args[0]) for copy in copies} - {None}

    def kept(node: Any) -> Any:
        if _storage(node) not in storages:
            return node
        with graph.inserting_before(copies[-1]):
            clone = graph.call_function(aten.clone.default, (node,))
        clone.meta.update(copies[-1].meta, val=node.meta["val"])
        return clone

    if not copies:
        return
    for copy in copies:
        _check_assignment(program, *copy.args[:2])
        copy.update_arg(1, kept(copy.args[1]))
    old: Any = output.args[0]
    output.update_arg(0, new := tuple(map(kept, old)))
    for spec, before, after in zip(signature.output_specs, old, new, strict=True):
        if after is not before:
            spec.arg = TensorArgument(after.name)
    program.graph_module.recompile()


def _check_assignment(program: ExportedProgram, buffer: Any, source: Any) -> None:
    """A copy would convert and broadcast. That matters only if the model reads the buffer."""
    old, new = buffer.meta["val"], source.meta["val"]
    if len(buffer.users) > 1 and not (old.dtype == new.dtype and same_shape(old.shape, new.shape)):
        name = program.graph_signature.inputs_to_buffers.get(buffer.name, buffer.name)
        raise UnsupportedError(
            f"`{name}` is {old.dtype} {list(old.shape)}, but is assigned {new.dtype} {list(new.shape)}. "
            "State keeps its dtype and shape. Start it with those, or pass it in and return it."
        )
