"""A graph that is the attribute of a node, as a converter is given it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import onnx

from quantir.errors import InvalidModelError


@dataclass(frozen=True)
class Subgraph:
    """Calling it translates its nodes, which may use any name in scope at its node, and gives its outputs."""

    graph: onnx.GraphProto
    translate: Callable[[dict[str, Any]], list[Any]]

    def __call__(self, *inputs: Any) -> list[Any]:
        names = [info.name for info in self.graph.input]
        if len(names) != len(inputs):
            raise InvalidModelError(f"its subgraph takes {len(names)} inputs, but is given {len(inputs)}")
        return self.translate(dict(zip(names, inputs, strict=True)))
