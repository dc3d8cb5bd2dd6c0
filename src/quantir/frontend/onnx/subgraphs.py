"""A graph that is the attribute of a node, as a converter is given it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import onnx

from quantir.errors import Error, InvalidModelError
from quantir.frontend.refusals import Refusal, typed
from quantir.graph import Builder


@dataclass(frozen=True)
class Subgraph:
    """Calling it translates its nodes, which may use any name in scope at its node, and gives its outputs."""

    graph: onnx.GraphProto
    translate: Callable[[dict[str, Any]], list[Any]]
    outputs: list[Any] = field(default_factory=list)
    """What it gave last."""

    def __call__(self, *inputs: Any) -> list[Any]:
        names = [info.name for info in self.graph.input]
        if len(names) != len(inputs):
            raise InvalidModelError(f"its subgraph takes {len(names)} inputs, but is given {len(inputs)}")
        self.outputs[:] = self.translate(dict(zip(names, inputs, strict=True)))
        return list(map(typed, self.outputs))

    def survey(self, g: Builder) -> list[Any]:
        """Its outputs for inputs of which nothing is known, to learn what blocks them. Nothing is kept."""
        with suppress(Error), g.emitter.new_region() as region, g.inside(region):
            self(*[Refusal()] * len(self.graph.input))
        return self.outputs
