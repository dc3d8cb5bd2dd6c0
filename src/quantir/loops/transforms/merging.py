"""Computing a contraction inside the one stage that reads it, where that is not simply its epilogue.

There are two cases, and in both the contraction's results then stay out of memory:

- The reader is another contraction's epilogue, and reads it sum for sum: a residual block's projection, or
  the gate of a gated MLP. One kernel computes a tile of each.
- The reader adds up its batches: the groups of a weight that has a scale for each. One kernel computes a
  tile of every batch, and the reduction becomes part of the epilogue.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeGuard

from quantir.loops.graph import Graph, Stage, TiledStage, UnrolledStage
from quantir.loops.index import ONE, extent, flatten, substitute
from quantir.loops.node import find
from quantir.loops.reindex import invert
from quantir.loops.tensors import Load, Tensor
from quantir.loops.transforms.accesses import Access, accesses
from quantir.loops.transforms.inlining import expand

_Tiled = TiledStage[Any]
_Join = Callable[[Any], Any]


def merge_contractions(graph: Graph, for_all_batches: _Join) -> Graph:
    """`for_all_batches` gives the form of a contraction in which one task computes every batch."""
    readers = graph.count_readers()
    stages: dict[Tensor, Stage | None] = dict(graph.stages)
    for stage in graph.stages.values():
        if not any(_is_simple(stages.get(tensor)) for tensor in stage.reads):
            continue
        found = list(accesses(stage.expr))
        counts = Counter(access.load.tensor for access in found)
        for access in found:
            tensor = access.load.tensor
            if not _is_simple(other := stages.get(tensor)) or (readers[tensor], counts[tensor]) != (1, 1):
                continue
            if merged := _pair(stage, other, access) or _sum_batches(stage, other, access, for_all_batches):
                stages[stage.tensor] = replace(merged, expr=expand(stage.expr, {tensor: other}))
                stages[tensor] = None
                break
    return graph.with_stages(stages)


def _is_simple(stage: Stage | None) -> TypeGuard[_Tiled]:
    if not isinstance(stage, TiledStage):
        return False
    lead, *others = stage.contractions
    return not (others or lead.all_batches or lead.matmuls)


def _sum_read(other: _Tiled, access: Access) -> Load | None:
    """The one sum of `other`'s contraction that is behind `access`."""
    loads = find(Load, other.at(access.load.indices))
    sums = [load for load in loads if load.tensor is other.contractions[0].sums]
    return sums[0] if len(sums) == 1 else None


def _pair(stage: Stage, other: _Tiled, access: Access) -> _Tiled | None:
    if not _is_simple(stage) or not access.plain:
        return None
    lead, read = stage.contractions[0], _sum_read(other, access)
    second = other.contractions[0].beside(lead)
    if not second or not read or substitute(read, stage.placement) is not second.sums[lead.loops]:
        return None
    return replace(stage, contractions=(lead, second))


def _sum_batches(stage: Stage, other: _Tiled, access: Access, for_all_batches: _Join) -> _Tiled | None:
    batched, read = other.contractions[0], _sum_read(other, access)
    if isinstance(stage, TiledStage | UnrolledStage) or not read or batched.batch.size is ONE:
        return None
    if read.indices[0] is not flatten(access.loops) or extent(access.loops) is not batched.batch.size:
        return None
    placement = invert(stage.vars, read.indices[1:], batched.loops[1:])
    if placement is None:
        return None
    joined = for_all_batches(batched)
    return TiledStage(
        stage.tensor, stage.vars, stage.expr, stage.stored, contractions=(joined,), placement=placement
    )
