"""Giving a stored stage its loops: in memory order, as few as possible, one vectorized and one shared out."""

from __future__ import annotations

import dataclasses
import math

from quantir.backends.cpu.legalize.rewrites import legalize
from quantir.backends.cpu.schedule.kernels import LoopKernel, Nest, TiledKernel
from quantir.backends.cpu.schedule.vectorization import choose_axis
from quantir.loops.expr import Expr, Reduce, least
from quantir.loops.graph import Scatter, Stage
from quantir.loops.index import Var, each_value, extent, index, substitute, unflatten
from quantir.loops.node import Node, rewrite
from quantir.loops.reindex import merge_loops, split_loops
from quantir.runtime.targets import Target

TASK_COST = 4000
"""The least work worth a task of its own, in the cost model's units: about a microsecond."""

_TASKS_PER_THREAD = 8
_ENOUGH_ROWS = 48
_FEW = 4
_BLOCK = 2048
"""A long vectorized loop is shared out in blocks of this many elements."""


def _tidy_reduction_loops(node: Node) -> Expr | None:
    if not isinstance(node, Reduce):
        return None
    body, initial = (rewrite(part, _tidy_reduction_loops) for part in (node.body, node.initial))
    loops, values = split_loops(node.over, [body])
    loops, values = merge_loops(loops, [body := substitute(body, values)])
    return Reduce(node.combiner, tuple(loops), substitute(body, values), initial)


def stage_nest(stage: Stage, target: Target) -> Nest:
    """The nest that fills `stage`, with its loops in memory order and none vectorized yet."""
    loops = [stage.vars[axis] for axis in stage.axes if stage.vars[axis] not in stage.unrolled]
    expr = legalize(rewrite(stage.expr, _tidy_reduction_loops), target)
    return Nest((), stage[(stage.position(stage.vars),)], expr, unrolled=stage.unrolled).over(
        *split_loops(loops, [expr])
    )


def vectorize(nest: Nest, target: Target) -> tuple[Nest, float]:
    """`nest` with its loops merged and its axis chosen, and the cost of running it."""
    nest = nest.over(*merge_loops(nest.loops, [nest.place, nest.expr]))
    options = [_choose_axis(nest, target)]
    if not nest.unrolled and len(nest.loops) > 1 and (nest.loops[-1].size.static or math.inf) <= _FEW:
        options += _interleave(nest, target)
    return min(options, key=lambda option: option[1])


def _choose_axis(nest: Nest, target: Target) -> tuple[Nest, float]:
    axis, cost = choose_axis(nest.loops, [nest.place, nest.expr], target.vector_bytes // 4)
    outer = tuple(var for var in nest.loops if var is not axis)
    return dataclasses.replace(nest, loops=outer, axis=axis), cost * extent(nest.loops).estimate()


def _interleave(nest: Nest, target: Target) -> list[tuple[Nest, float]]:
    """Vectorize across a very short last loop, such as an image's colours, and shuffle the vectors."""
    *outer, axis, last = nest.loops
    if nest.place.indices[0].stride(axis) is not last.size:
        return []
    members = [substitute(nest.expr, values) for values in each_value([last])]
    chosen, cost = choose_axis([axis], members, target.vector_bytes // 4)
    interleaved = dataclasses.replace(nest, loops=tuple(outer), axis=axis, unrolled=(last,))
    return [(interleaved, cost * extent(nest.loops[:-1]).estimate())] if chosen else []


def rows_per_task(row: Var, cost: float, threads: int) -> int:
    rows = max(row.size.estimate(), 1)
    if row.size.static is None:
        return math.ceil(2 * TASK_COST * rows / max(cost, 1))
    tasks = min(max(int(cost // TASK_COST), 1), threads * _TASKS_PER_THREAD)
    return math.ceil(rows / tasks)


def single_kernel(nest: Nest, node: str, target: Target, threads: int) -> LoopKernel:
    """A kernel of one nest, whose rows are just enough of its outer loops to share out."""
    nest, cost = vectorize(nest, target)
    axis = nest.axis
    if axis and extent(nest.loops).estimate() < _ENOUGH_ROWS and (axis.size.static or math.inf) > _BLOCK:
        block, within = Var(axis.size.ceil_div(_BLOCK)), Var(_BLOCK)
        count = least(axis.size - index(block) * _BLOCK, _BLOCK)
        nest = nest.over([*nest.loops, block], {axis: index(block) * _BLOCK + within})
        nest = dataclasses.replace(nest, axis=within, count=count)
    counts = range(len(nest.loops))
    depth = next(
        (n for n in counts if extent(nest.loops[:n]).estimate(unknown=1) >= _ENOUGH_ROWS), len(nest.loops)
    )
    row = Var(extent(nest.loops[:depth]))
    values = unflatten(row, nest.loops[:depth])
    nest = nest.over(list(nest.loops[depth:]), values)
    nest = dataclasses.replace(nest, count=nest.count and substitute(nest.count, values))
    return LoopKernel(node, row, rows_per_task(row, cost, threads), (nest,))


def scatter_kernel(scatter: Scatter, target: Target) -> LoopKernel:
    """One task: the order of the writes matters."""
    copy, _ = vectorize(
        Nest(scatter.vars, scatter[(scatter.position(scatter.vars),)], scatter.initial), target
    )
    writes = Nest(scatter.over, legalize(scatter[scatter.indices], target), legalize(scatter.expr, target))
    return LoopKernel(scatter.node, Var(1), 1, (copy, writes))


def tiled_kernel(stage: Stage, target: Target) -> TiledKernel:
    products = []
    for product in stage.contractions:
        # The panels' steps are numbered in order, so summed loops that are contiguous on the left can merge.
        depth, values = merge_loops(product.k, [product.lhs])
        merged = product.with_sides(substitute(product.lhs, values), legalize(product.rhs.expr, target))
        products.append(dataclasses.replace(merged, k=tuple(depth)))
    epilogue = Nest((), stage[(stage.position(stage.vars),)], legalize(stage.expr, target))
    node = " + ".join(product.sums.node for product in products)
    return TiledKernel(node, tuple(products), epilogue.over(list(products[0].loops), stage.placement))
