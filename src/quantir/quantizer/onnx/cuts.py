"""Cut an ONNX graph into blocks by its structure alone.

A block is a run of nodes in their order of execution. It grows until its weights fill the budget, and is then
cut back, by at most half, to where the fewest values cross. In a residual network those are the ends of its
residual blocks, though nothing here looks for them. A value may cross only if shape inference gives its type.
"""

import itertools
from collections.abc import Container, Sequence

import onnx_ir as ir

from quantir.frontend.onnx.graphs import name_of, values_read


def cut(nodes: Sequence[ir.Node], sizes: Sequence[int], budget: int, typed: Container[str]) -> list[range]:
    """`sizes` has the bytes that each node needs for as long as its block is being calibrated."""
    crossing = _crossings(nodes, typed)
    before = [0, *itertools.accumulate(sizes)]
    blocks, start = [], 0
    while start < len(nodes):
        fitting: list[int] = []
        for stop in range(start + 1, len(nodes) + 1):
            if fitting and before[stop] - before[start] > max(budget, before[fitting[0]] - before[start]):
                break
            if stop == len(nodes):
                fitting = [stop]
            elif stop in crossing and before[stop] > before[start]:
                fitting.append(stop)
        half = (before[start] + before[fitting[-1]]) / 2
        stop = min(
            (stop for stop in fitting if before[stop] >= half), key=lambda stop: (crossing[stop], -stop)
        )
        blocks.append(range(start, stop))
        start = stop
    return blocks


def _crossings(nodes: Sequence[ir.Node], typed: Container[str]) -> dict[int, int]:
    """For each position that allows a cut just before it, how many values would cross that cut."""
    last_read = {value: position for position, node in enumerate(nodes) for value in values_read(node)}
    live: set[ir.Value] = set()
    crossing = {}
    for position, node in enumerate(nodes):
        live = {value for value in (*live, *node.outputs) if last_read.get(value, -1) > position}
        if all(name_of(value) in typed for value in live):
            crossing[position + 1] = len(live)
    return crossing
