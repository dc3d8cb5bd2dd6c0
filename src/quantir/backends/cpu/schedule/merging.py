"""Computing a product inside the one stage that reads it, where that stage is not simply its epilogue.

There are two cases, and in both the product's floats then stay out of memory:

- The reader is another product's epilogue, and reads it sum for sum: a residual block's projection, or the
  gate of a gated MLP. One kernel computes a tile of each.
- The reader adds up its batches: the groups of a weight that has a scale for each. One kernel computes a
  tile of every batch, and the reduction becomes part of the epilogue.
"""

from __future__ import annotations

import dataclasses
from collections import Counter

from quantir.backends.cpu.contractions.tiling import choose_blocking
from quantir.loops.graph import Graph, Stage
from quantir.loops.index import ONE, extent, flatten, substitute
from quantir.loops.node import find
from quantir.loops.reindex import invert
from quantir.loops.tensors import Load, Tensor
from quantir.loops.transforms.accesses import Access, accesses, all_reads
from quantir.loops.transforms.inlining import expand
from quantir.runtime.targets import Target


def merge_contractions(graph: Graph, target: Target, threads: int) -> None:
    readers = Counter([*graph.outputs, *(tensor for step in graph.statements for tensor in all_reads(step))])
    absorbed: set[Tensor] = set()
    for stage in (step for step in graph.statements if isinstance(step, Stage)):
        found = list(accesses(stage.expr))
        counts = Counter(access.load.tensor for access in found)
        for access in found:
            other = access.load.tensor
            if (
                not isinstance(other, Stage)
                or (readers[other], counts[other]) != (1, 1)
                or not _is_simple(other)
            ):
                continue
            if _pair(stage, other, access) or _sum_batches(stage, other, access, target, threads):
                stage.expr = expand(stage.expr, {other})
                absorbed.add(other)
                break
    graph.statements = [step for step in graph.statements if step not in absorbed]


def _is_simple(stage: Stage) -> bool:
    return len(stage.contractions) == 1 and not stage.contractions[0].all_batches


def _sum_read(other: Stage, access: Access) -> Load | None:
    """The one sum of `other`'s product that is behind `access`."""
    sums = [
        load
        for load in find(Load, other.at(access.load.indices))
        if load.tensor is other.contractions[0].sums
    ]
    return sums[0] if len(sums) == 1 else None


def _pair(stage: Stage, other: Stage, access: Access) -> bool:
    if not _is_simple(stage) or not access.plain:
        return False
    lead, read = stage.contractions[0], _sum_read(other, access)
    product = other.contractions[0].beside(lead)
    if not product or not read or substitute(read, stage.placement) is not product.sums[lead.loops]:
        return False
    stage.contractions = lead, product
    return True


def _sum_batches(stage: Stage, other: Stage, access: Access, target: Target, threads: int) -> bool:
    product, read = other.contractions[0], _sum_read(other, access)
    if stage.contractions or stage.unrolled or not read or product.batch.size is ONE:
        return False
    if read.indices[0] is not flatten(access.loops) or extent(access.loops) is not product.batch.size:
        return False
    placement = invert(stage.vars, read.indices[1:], product.loops[1:])
    if placement is None:
        return False
    blocking = choose_blocking(
        product.kernel, product.tile, product.problem.batches_joined(), target, threads
    )
    stage.contractions = (dataclasses.replace(product, blocking=blocking, all_batches=True),)
    stage.placement = placement
    return True
