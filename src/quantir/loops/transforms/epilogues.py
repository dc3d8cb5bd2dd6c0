"""Fusing into each contraction the elementwise stages that follow it, so that its sums never reach memory.

    sums -> rescale -> add(residual) -> relu -> quantize     becomes     quantize, with the contraction inside

The region may branch, as in `x * sigmoid(x)`, and may pass through reshapes and transposes. It must end in
one stage, through which everything else reads it, and each element of that stage must come from one sum.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Container
from typing import Any

from quantir.loops.expr import Fold, Reduce
from quantir.loops.graph import Graph, Stage, Stages, TiledStage
from quantir.loops.index import Index, index, substitute
from quantir.loops.node import walk
from quantir.loops.reindex import invert
from quantir.loops.tensors import Tensor
from quantir.loops.transforms.accesses import accesses, is_cheap
from quantir.loops.transforms.inlining import expand

_LARGEST_REGION = 48

Region = dict[Tensor, tuple[Index, ...]]
"""For each stage of an epilogue, the sum that its element comes from."""


def fuse_epilogues(graph: Graph) -> Graph:
    readers: dict[Tensor, list[int]] = defaultdict(list)
    for number, statement in enumerate(graph.statements):
        for tensor in statement.reads:
            readers[tensor].append(number)
    fused: dict[Tensor, Stage | None] = {}
    # Where two contractions meet in one add, the later one takes it.
    for sums in reversed(graph.statements):
        if isinstance(sums, TiledStage):
            region, last = _grow(graph, sums, readers, fused)
            fused |= dict.fromkeys(region)
            fused[last.tensor] = TiledStage(
                last.tensor,
                last.vars,
                expand(last.expr, {tensor: graph.stages[tensor] for tensor in region}),
                last.stored,
                contractions=sums.contractions,
                placement=invert(last.vars, region[last.tensor], sums.contractions[0].loops) or {},
            )
    return graph.with_stages(fused)


def _grow(
    graph: Graph, sums: TiledStage[Any], readers: dict[Tensor, list[int]], taken: Container[Tensor]
) -> tuple[Region, Stage]:
    region: Region = {sums.tensor: tuple(map(index, sums.vars))}
    best: tuple[Region, Stage] = dict(region), sums
    waiting = sorted(readers[sums.tensor])
    while waiting and len(region) < _LARGEST_REGION:
        number = heapq.heappop(waiting)
        while waiting and waiting[0] == number:
            heapq.heappop(waiting)
        stage = graph.statements[number]
        if not isinstance(stage, Stage) or stage.tensor in taken:
            break
        if (source := _source(stage, region, graph.stages)) is None:
            break
        region[stage.tensor] = source
        # A view or a dequantize at the end is better left to the readers.
        if (
            not waiting
            and (stage.stored or not is_cheap(stage))
            and invert(stage.vars, source, sums.contractions[0].loops) is not None
        ):
            best = dict(region), stage
        if stage.stored:
            break
        for reader in readers[stage.tensor]:
            heapq.heappush(waiting, reader)
    return best


def _source(stage: Stage, region: Region, stages: Stages) -> tuple[Index, ...] | None:
    """The one sum behind each element of `stage`, if that is how it reads the region."""
    if any(isinstance(node, Reduce | Fold) for node in walk(stage.expr)):
        return None
    sources = set()
    for load, _, plain in accesses(stage.expr):
        if (inner := load.tensor) in region:
            if not plain or inner.size is not stage.tensor.size:
                return None
            values = dict(zip(stages[inner].vars, load.indices, strict=True))
            sources.add(tuple(substitute(position, values) for position in region[inner]))
    return sources.pop() if len(sources) == 1 else None
