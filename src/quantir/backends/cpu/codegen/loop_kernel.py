"""The body of a kernel of loop nests."""

from __future__ import annotations

from quantir.backends.cpu.codegen.emitter import Emitter
from quantir.backends.cpu.schedule.vectorization import choose_width
from quantir.loops.expr import least
from quantir.loops.index import Index, Var, each_value, index, substitute
from quantir.loops.nests import LoopKernel, Nest, VectorNest


def emit_loop_kernel(emit: Emitter, kernel: LoopKernel, task: Var) -> None:
    for tensor in kernel.scratch:
        emit.provide(tensor)
    first = index(task) * kernel.rows_per_task
    with emit.loop(kernel.row, start=first, stop=least(first + kernel.rows_per_task, kernel.row.size)):
        for nest in kernel.nests:
            emit_nest(emit, nest)


def emit_nest(emit: Emitter, nest: Nest) -> None:
    def store(at: dict[Var, Index]) -> None:
        place, expr = substitute(nest.place, at), substitute(nest.expr, at)
        emit.store_all(
            [(substitute(place, each), substitute(expr, each)) for each in each_value(nest.unrolled)]
        )

    with emit.loops(nest.loops):
        if not isinstance(nest, VectorNest):
            store({})
            return
        width = choose_width(nest.axis, nest.expr, emit.target.vector_bytes, narrow_tail=True)
        for position in emit.vector_loop(nest.count, width):
            store({nest.axis: position})
