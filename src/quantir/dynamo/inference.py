"""Graphs that need no gradients: compiled whole, on the first call, when the real weights are at hand.

Dynamo lifts parameters and buffers to inputs, and reuses a graph for any module of the same class. So one
graph may have several builds, one for each set of weight tensors that it has been called with.
"""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from quantir.api.compiled import Compiled
from quantir.dynamo import graphs, layout
from quantir.dynamo.options import Options
from quantir.dynamo.weights import Snapshot
from quantir.torch_internals import TracingContext, aot_autograd

RESTLESS_CALLS = 8
"""A weight that changes before this many calls in a row becomes an input from then on."""


def compile_graph(graph: GraphModule, example_inputs: Sequence[Any], options: Options) -> Callable[..., Any]:
    """AOTAutograd gives a pure ATen graph on plain tensors, and replays writes and aliasing around it."""

    def compile_pure(pure: GraphModule, _examples: Sequence[Any]) -> Callable[..., Any]:
        facts = TracingContext.get().fw_metadata
        assert facts is not None
        weights = graphs.weight_positions(pure, facts.static_input_indices, facts.mutated_inp_runtime_indices)
        return _Graph(pure, weights, options)

    return aot_autograd(compile_pure)(graph, example_inputs)


@dataclasses.dataclass
class _Build:
    """Code that holds the weights in `snapshots`, and takes the graph's inputs at `positions`."""

    compiled: Compiled
    positions: list[int]
    snapshots: dict[int, Snapshot]
    rebuilds_in_a_row: int = 0

    def changed(self, inputs: Sequence[Any]) -> list[int]:
        return [position for position, seen in self.snapshots.items() if not seen.matches(inputs[position])]


class _Graph:
    _boxed_call = True  # AOTAutograd passes the inputs as one list.
    _compiling = threading.RLock()  # torch.export patches global state.

    def __init__(self, graph: GraphModule, weights: list[int], options: Options) -> None:
        graphs.prepare(graph)
        nodes = graphs.placeholders(graph)
        examples = graphs.examples(nodes)
        results = graphs.examples(graph.graph.output_node().args[0])  # type: ignore[arg-type]
        self._graph, self._weights, self._options = graph, weights, options
        self._used = [position for position, node in enumerate(nodes) if node.users]
        self._numbers = [
            position for position in self._used if not isinstance(examples[position], torch.Tensor)
        ]
        self._dynamic = [graphs.dynamic_axes(example) for example in examples]
        self._orders = [layout.memory_order(r) if isinstance(r, torch.Tensor) else None for r in results]
        self._devices = [r.device if isinstance(r, torch.Tensor) else None for r in results]
        self._is_on_host = all(x.is_cpu for x in (*examples, *results) if isinstance(x, torch.Tensor))
        self._builds: dict[tuple[Any, ...], _Build] = {}

    def __call__(self, inputs: list[Any]) -> list[Any]:
        build = self._current_build(inputs)
        if build.compiled.signature.takes_seed:  # So that `torch.manual_seed` repeats the numbers.
            build.compiled.seed(int(torch.empty((), dtype=torch.int64, device="cpu").random_()))
        results = build.compiled(*[inputs[position] for position in build.positions])
        if not self._is_on_host:  # All results are where the inputs are, and a graph may mix devices.
            results = [
                x.to(device) if device else x for x, device in zip(results, self._devices, strict=True)
            ]
        return list(map(layout.laid_out, results, self._orders))

    def _current_build(self, inputs: Sequence[Any]) -> _Build:
        # torch.export traces a dynamic integer as a size, so it has to be at least 2.
        numbers = {p: inputs[p] for p in self._numbers if type(inputs[p]) is not int or inputs[p] < 2}
        key = (*[id(inputs[position]) for position in self._weights], *numbers.items())
        old = self._builds.get(key)
        if old is None:
            return self._build(key, inputs, self._weights, numbers, self._options)
        changed = old.changed(inputs)
        if not changed:
            old.rebuilds_in_a_row = 0
            return old
        restless = changed if old.rebuilds_in_a_row + 1 >= RESTLESS_CALLS else []
        weights = [position for position in old.snapshots if position not in restless]
        # Each passing state of the weights would otherwise push something useful out of the disk cache.
        build = self._build(key, inputs, weights, numbers, dataclasses.replace(self._options, cache=False))
        build.rebuilds_in_a_row = old.rebuilds_in_a_row + 1
        return build

    def _build(
        self,
        key: tuple[Any, ...],
        inputs: Sequence[Any],
        weights: Sequence[int],
        numbers: dict[int, Any],
        options: Options,
    ) -> _Build:
        snapshots = {p: Snapshot(inputs[p], trust_version=options.watch == "versions") for p in weights}
        constants = {position: snapshot.value for position, snapshot in snapshots.items()} | numbers
        positions = [position for position in self._used if position not in constants]
        dynamic = tuple(self._dynamic[position] for position in positions)
        with self._compiling:
            model = graphs.WithConstants(self._graph, positions, constants)
            compiled = options.compile(
                model, [inputs[p] for p in positions], (dynamic,) if any(dynamic) else None
            )
            alive = {
                k: b for k, b in self._builds.items() if not any(s.is_orphan for s in b.snapshots.values())
            }
            build = alive[key] = _Build(compiled, positions, snapshots)
            self._builds = alive
        return build
