"""Fusing into each product the elementwise stages that follow it, so that its sums never reach memory.

    sums -> rescale -> add(residual) -> relu -> quantize     becomes     quantize, with the product inside

The region may branch, as in `x * sigmoid(x)`, and may pass through reshapes and transposes. It must end in
one stage, through which everything else reads it, and each element of that stage must come from one sum.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from typing import Any

from quantir.loops.expr import Fold, Reduce
from quantir.loops.graph import Graph, Stage
from quantir.loops.index import Index, index, substitute
from quantir.loops.node import walk
from quantir.loops.reindex import invert
from quantir.loops.tensors import Tensor
from quantir.loops.transforms.accesses import accesses, all_reads, is_cheap
from quantir.loops.transforms.inlining import expand

_LARGEST_REGION = 48

Region = dict[Tensor, tuple[Index, ...]]
"""For each stage of an epilogue, the sum that its element comes from."""


def fuse_epilogues(graph: Graph) -> None:
    readers: dict[Tensor, list[int]] = defaultdict(list)
    for number, step in enumerate(graph.statements):
        for tensor in all_reads(step):
            readers[tensor].append(number)
    taken: set[Tensor] = set()
    # Where two products meet in one add, the later one takes it.
    for sums in [
        step for step in reversed(graph.statements) if isinstance(step, Stage) and step.contractions
    ]:
        (product,), sums.contractions = sums.contractions, ()
        region, last = _grow(graph, sums, product, readers, taken)
        taken.update(region)
        last.expr = expand(last.expr, set(region))
        last.placement = invert(last.vars, region[last], product.loops) or {}
        last.contractions, last.stored = (product,), True


def _grow(
    graph: Graph, sums: Stage, product: Any, readers: dict[Tensor, list[int]], taken: set[Tensor]
) -> tuple[Region, Stage]:
    region: Region = {sums: tuple(map(index, sums.vars))}
    best = dict(region), sums
    waiting = sorted(readers[sums])
    while waiting and len(region) < _LARGEST_REGION:
        number = heapq.heappop(waiting)
        while waiting and waiting[0] == number:
            heapq.heappop(waiting)
        stage = graph.statements[number]
        if not isinstance(stage, Stage) or stage in taken or (source := _source(stage, region)) is None:
            break
        region[stage] = source
        # A view or a dequantize at the end is better left to the readers.
        if (
            not waiting
            and (stage.stored or not is_cheap(stage))
            and invert(stage.vars, source, product.loops) is not None
        ):
            best = dict(region), stage
        if stage.stored:
            break
        for reader in readers[stage]:
            heapq.heappush(waiting, reader)
    return best


def _source(stage: Stage, region: Region) -> tuple[Index, ...] | None:
    """The one sum behind each element of `stage`, if that is how it reads the region."""
    if stage.contractions or any(isinstance(node, Reduce | Fold) for node in walk(stage.expr)):
        return None
    sources = set()
    for load, _, plain in accesses(stage.expr):
        if isinstance(inner := load.tensor, Stage) and inner in region:
            if not plain or inner.size is not stage.size:
                return None
            values = dict(zip(inner.vars, load.indices, strict=True))
            sources.add(tuple(substitute(position, values) for position in region[inner]))
    return sources.pop() if len(sources) == 1 else None
