"""Cutting a long vector loop into blocks: to transpose within the cache, or for threads to share."""

from __future__ import annotations

import math
from dataclasses import replace

from quantir.loops.expr import least
from quantir.loops.index import ONE, ZERO, Index, Var, extent, flatten, index
from quantir.loops.nests import VectorNest
from quantir.loops.node import find
from quantir.loops.tensors import Load
from quantir.runtime.targets import CACHE_LINE

ENOUGH_ROWS = 48
"""To share out evenly."""

_SHARED_BLOCK = 2048

_CACHE_WAYS = 8
_SAME_SETS = 1024
"""Lines that lie a multiple of this many bytes apart compete for a few sets of the first-level cache."""

_TRANSPOSED_BLOCK, _TRANSPOSED_ROWS = 32, 64


def _blocked(nest: VectorNest, length: int, depth: int) -> VectorNest:
    """`nest` with a loop over the blocks, inside `depth` of its loops."""
    block, within = Var(nest.count.ceil_div(length)), Var(length)
    count, first = nest.count, index(block) * length
    nest = nest.over([*nest.loops[:depth], block, *nest.loops[depth:]], {nest.axis: first + within})
    return replace(nest, axis=within, count=least(count - first, length))


def _transposition(nest: VectorNest) -> tuple[int, Index] | None:
    """If a load has a cache line for each lane: the depth of the loop along them, and their pitch."""
    for load in find(Load, nest.expr):
        stride = load.indices[0].stride(nest.axis)
        if stride is None or stride.estimate() * load.dtype.itemsize < CACHE_LINE:
            continue
        for depth, var in enumerate(nest.loops):
            if load.indices[0].stride(var) is ONE:
                return depth, stride * load.dtype.itemsize
    return None


def _transposed_in_cache(nest: VectorNest, depth: int, pitch: Index) -> VectorNest:
    """A block's lines stay in the cache until they are used up, and so do those that it writes."""
    competes = pitch.static is not None and pitch.static % _SAME_SETS == 0
    length = _CACHE_WAYS if competes else _TRANSPOSED_BLOCK
    if (nest.count.static or math.inf) <= (length if competes else 2 * length):
        return nest
    along = nest.loops[depth]
    if along.size.estimate() > _TRANSPOSED_ROWS and along.size % _TRANSPOSED_ROWS is ZERO:
        parts = Var(along.size // _TRANSPOSED_ROWS), Var(_TRANSPOSED_ROWS)
        nest = nest.over([*nest.loops[:depth], *parts, *nest.loops[depth + 1 :]], {along: flatten(parts)})
        depth += 1
    return _blocked(nest, length, depth)


def block_vector_loop(nest: VectorNest) -> VectorNest:
    if found := _transposition(nest):
        return _transposed_in_cache(nest, *found)
    if (nest.count.static or math.inf) > _SHARED_BLOCK and extent(nest.loops).estimate() < ENOUGH_ROWS:
        return _blocked(nest, _SHARED_BLOCK, len(nest.loops))
    return nest
