"""Storing a large result past the caches, as `memcpy` does, to save reading each line first."""

from __future__ import annotations

from dataclasses import replace

from quantir.loops.graph import Graph, Statement
from quantir.loops.index import ONE, ZERO
from quantir.loops.nests import Instruction, LoopKernel, VectorNest
from quantir.runtime.targets import CACHE_LINE

_LARGE = 8 << 20
"""In bytes. With its input, a result of this size would push much of itself out of the last-level cache."""

_SHORTEST_RUN = 1024


def stream_results(graph: Graph) -> Graph:
    """Only for kernels from the inputs to the outputs: what another kernel touches is likely to be cached."""
    readers, written = graph.count_readers(), {tensor for each in graph.statements for tensor in each.writes}

    def stream(nest: Instruction) -> Instruction:
        if not isinstance(nest, VectorNest) or nest.unrolled:
            return nest
        tensor, (position,), size = nest.place.tensor, nest.place.indices, nest.place.dtype.itemsize
        is_large = tensor in graph.outputs and readers[tensor] == 1 and (tensor.bytes.static or 0) >= _LARGE
        in_lines = position.stride(nest.axis) is ONE and (position - nest.axis) * size % CACHE_LINE is ZERO
        is_long = nest.axis.size.estimate() * size >= _SHORTEST_RUN
        return replace(nest, streams=True) if is_large and in_lines and is_long else nest

    def change(kernel: Statement) -> Statement:
        if isinstance(kernel, LoopKernel) and written.isdisjoint(kernel.reads):
            return replace(kernel, body=tuple(map(stream, kernel.body)))
        return kernel

    return graph.with_statements(map(change, graph.statements))
