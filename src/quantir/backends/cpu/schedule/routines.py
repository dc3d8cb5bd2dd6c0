"""A routine as a kernel: its nests are vectorized, and its rows are shared out."""

from __future__ import annotations

from dataclasses import replace

from quantir.backends.cpu.legalize.rewrites import legalize
from quantir.backends.cpu.schedule import nests
from quantir.loops.expr import Computed
from quantir.loops.index import Var, index, substitute
from quantir.loops.nests import LoopKernel, Nest
from quantir.loops.node import find
from quantir.loops.routines import Routine, map_instructions
from quantir.runtime.targets import Target

_USUAL_SIZE = 1024
"""What a size that is known only at run time is taken to be, in the cost of a row."""

_FEWEST_COLUMNS = 32
"""Threads that write narrower strips would share cache lines."""


def _split_columns(routine: Routine, threads: int) -> Routine:
    """Where there are fewer rows than threads, make a row of each strip of columns."""
    column, rows = routine.column, routine.row.size.static
    if column is None or not rows or not (width := column.size.static):
        return routine
    most = min(
        threads // rows, width // _FEWEST_COLUMNS, routine.cost.estimate(_USUAL_SIZE) // nests.TASK_COST
    )
    strips = next((count for count in range(most, 1, -1) if width % count == 0), 1)
    if strips == 1:
        return routine
    row, within = Var(rows * strips), Var(width // strips)
    values = {routine.row: index(row) // strips, column: index(row) % strips * within.size + within}
    body = map_instructions(
        routine.body,
        lambda nest: nest.over([within if var is column else var for var in nest.loops], values),
        lambda expr: substitute(expr, values),
    )
    return replace(routine, row=row, body=body, cost=routine.cost // strips, column=None)


def routine_kernel(routine: Routine, target: Target, threads: int) -> LoopKernel:
    def schedule(nest: Nest) -> Nest:
        nest = nests.prepare(replace(nest, place=legalize(nest.place, target)), target)
        is_scattered = any(not each.vars.isdisjoint(nest.loops) for each in find(Computed, nest.place))
        return nest if is_scattered or not nest.loops else nests.vectorize(nest, target)[0]

    routine = _split_columns(routine, threads)
    body = map_instructions(routine.body, schedule, lambda condition: legalize(condition, target))
    cost = routine.cost.estimate(_USUAL_SIZE) * max(routine.row.size.estimate(), 1)
    rows = nests.rows_per_task(routine.row, cost, threads)
    return LoopKernel(routine.node, routine.row, body, routine.scratch, rows, matmuls=routine.matmuls)
