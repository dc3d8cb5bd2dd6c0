"""Tensors that a module keeps in plain attributes, and updates.

`torch.export` takes them for constants and forgets the update, so the stand-in gets buffers in their place.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from quantir.frontend.torch.schemas import writes_first_argument
from quantir.frontend.torch.storage import owner_of
from quantir.torch_internals import OpOverload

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
        owner_of(operand)
        for node in (graph.nodes if read else ())
        if isinstance(node.target, OpOverload) and writes_first_argument(node.target)
        for operand in node.all_input_nodes[:1]
    }
    updated = [name for node, name in read.items() if name in assigned or node in written]
    modules, found = dict(model.named_modules(remove_duplicate=False)), False
    for path, _, name in (each.rpartition(".") for each in updated):
        if path in modules and isinstance(vars(modules[path]).get(name), Tensor):
            modules[path].register_buffer(name, vars(modules[path]).pop(name), persistent=False)
            found = True
    return found
