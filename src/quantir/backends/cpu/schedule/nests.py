"""Arranging the loops of one nest: as few as possible, one vectorized and one shared out."""

from __future__ import annotations

import dataclasses
import math

from quantir.backends.cpu.contractions.packed import PackedContraction
from quantir.backends.cpu.legalize.rewrites import legalize
from quantir.backends.cpu.legalize.tables import tabulate
from quantir.backends.cpu.schedule.blocking import ENOUGH_ROWS, block_vector_loop
from quantir.backends.cpu.schedule.kernels import TiledKernel
from quantir.backends.cpu.schedule.vectorization import choose_axis, loop_lanes, transposed_width
from quantir.loops.expr import Expr, Reduce
from quantir.loops.index import Var, each_value, extent, substitute, unflatten
from quantir.loops.nests import LoopKernel, Nest, TiledNest, VectorNest
from quantir.loops.node import Node, rewrite
from quantir.loops.reindex import merge_loops, split_loops
from quantir.runtime.targets import Target

TASK_COST = 4000
"""The least work worth a task of its own, in the cost model's units: about a microsecond."""

_TASKS_PER_THREAD = 8
_FEW = 4


def _tidy_reduction_loops(node: Node) -> Expr | None:
    if not isinstance(node, Reduce):
        return None
    body, initial = (rewrite(part, _tidy_reduction_loops) for part in (node.body, node.initial))
    loops, values = split_loops(node.over, [body])
    loops, values = merge_loops(loops, [body := substitute(body, values)])
    return Reduce(node.combiner, tuple(loops), substitute(body, values), initial)


def prepare(nest: Nest, target: Target) -> Nest:
    """`nest` in ops that `target` has, with its loops split wherever that saves a division."""
    expr = legalize(tabulate(rewrite(nest.expr, _tidy_reduction_loops)), target)
    return dataclasses.replace(nest, expr=expr).over(*split_loops(nest.loops, [expr]))


def vectorize(nest: Nest, target: Target) -> tuple[Nest, float]:
    """`nest` with its loops merged and its axis chosen, and the cost of running it."""
    nest = nest.over(*merge_loops(nest.loops, [nest.place, nest.expr]))
    options = [_choose_axis(nest, target)]
    if not nest.unrolled and len(nest.loops) > 1 and (nest.loops[-1].size.static or math.inf) <= _FEW:
        options += _interleave(nest, target)
    return min(options, key=lambda option: option[1])


def _choose_axis(nest: Nest, target: Target) -> tuple[Nest, float]:
    place = None if transposed_width(nest, target) else nest.place
    axis, cost = choose_axis(nest.loops, [nest.expr], loop_lanes(target), place)
    outer = tuple(var for var in nest.loops if var is not axis)
    if axis is None:
        return nest, cost * extent(nest.loops).estimate()
    vectorized = VectorNest(outer, nest.place, nest.expr, nest.unrolled, axis=axis, count=axis.size)
    return vectorized, cost * extent(nest.loops).estimate()


def _interleave(nest: Nest, target: Target) -> list[tuple[Nest, float]]:
    """Vectorize across a very short last loop, such as an image's colours, and shuffle the vectors."""
    *outer, axis, last = nest.loops
    if nest.place.indices[0].stride(axis) is not last.size:
        return []
    members = [substitute(nest.expr, values) for values in each_value([last])]
    chosen, cost = choose_axis([axis], members, loop_lanes(target))
    interleaved = VectorNest(tuple(outer), nest.place, nest.expr, (last,), axis=axis, count=axis.size)
    return [(interleaved, cost * extent(nest.loops[:-1]).estimate())] if chosen else []


def rows_per_task(row: Var, cost: float, threads: int) -> int:
    rows = max(row.size.estimate(), 1)
    if row.size.static is None:
        return math.ceil(2 * TASK_COST * rows / max(cost, 1))
    tasks = min(max(int(cost // TASK_COST), 1), threads * _TASKS_PER_THREAD)
    return math.ceil(rows / tasks)


def single_kernel(nest: Nest, target: Target, threads: int) -> LoopKernel:
    """A kernel of one nest, whose rows are just enough of its outer loops to share out."""
    nest, cost = vectorize(nest, target)
    nest = block_vector_loop(nest) if isinstance(nest, VectorNest) else nest
    counts = range(len(nest.loops))
    depth = next(
        (n for n in counts if extent(nest.loops[:n]).estimate(unknown=1) >= ENOUGH_ROWS), len(nest.loops)
    )
    row = Var(extent(nest.loops[:depth]))
    nest = nest.over(nest.loops[depth:], unflatten(row, nest.loops[:depth]))
    return LoopKernel(nest.place.tensor.node, row, (nest,), (), rows_per_task(row, cost, threads))


def tiled_kernel(tiled: TiledNest[PackedContraction], target: Target) -> TiledKernel:
    contractions = []
    for each in tiled.contractions:
        # The panels' steps are numbered in order, so summed loops that are contiguous on the left can merge.
        k, values = merge_loops(each.k, [each.lhs])
        merged = dataclasses.replace(each, k=tuple(k), lhs=substitute(each.lhs, values))
        contractions.append(merged.map(lambda expr: legalize(expr, target)))
    epilogue = dataclasses.replace(tiled.epilogue, expr=legalize(tabulate(tiled.epilogue.expr), target))
    return TiledKernel(tuple(contractions), epilogue)
