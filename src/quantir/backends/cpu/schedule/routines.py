"""A routine as a kernel: its nests are vectorized, and its rows are shared out."""

from __future__ import annotations

from dataclasses import replace

from quantir.backends.cpu.legalize.rewrites import legalize
from quantir.backends.cpu.schedule import nests
from quantir.loops.expr import Computed
from quantir.loops.nests import LoopKernel, Nest
from quantir.loops.node import find
from quantir.loops.routines import Routine, map_instructions
from quantir.runtime.targets import Target

_USUAL_SIZE = 1024
"""What a size that is known only at run time is taken to be, in the cost of a row."""


def routine_kernel(routine: Routine, target: Target, threads: int) -> LoopKernel:
    def schedule(nest: Nest) -> Nest:
        nest = nests.prepare(replace(nest, place=legalize(nest.place, target)), target)
        is_scattered = any(not each.vars.isdisjoint(nest.loops) for each in find(Computed, nest.place))
        return nest if is_scattered or not nest.loops else nests.vectorize(nest, target)[0]

    body = map_instructions(routine.body, schedule, lambda condition: legalize(condition, target))
    cost = routine.cost.estimate(_USUAL_SIZE) * max(routine.row.size.estimate(), 1)
    rows = nests.rows_per_task(routine.row, cost, threads)
    return LoopKernel(routine.node, routine.row, body, routine.scratch, rows)
