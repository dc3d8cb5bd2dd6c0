"""The body of a kernel of loop nests, and of the blocks around them."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

from torch_mlir import ir

from quantir.backends.cpu.codegen.emitter import Emitter
from quantir.backends.cpu.schedule.segments import segments
from quantir.backends.cpu.schedule.vectorization import nest_width
from quantir.loops.expr import BOOL, I8, least
from quantir.loops.index import ZERO, Index, Var, each_value, index, substitute
from quantir.loops.nests import Instruction, LoopKernel, Nest, Prefetch, VectorNest
from quantir.loops.node import Node
from quantir.loops.routines import For, If, Variable, While
from quantir.loops.transforms.accesses import accesses


def emit_loop_kernel(emit: Emitter, kernel: LoopKernel, task: Var) -> None:
    for tensor in kernel.scratch:
        if isinstance(tensor, Variable):
            emit.frame.values[tensor] = emit.build.allocate(1, I8 if tensor.dtype == BOOL else tensor.dtype)
        else:
            emit.provide(tensor)
    first = index(task) * kernel.rows_per_task
    with emit.loop(kernel.row, start=first, stop=least(first + kernel.rows_per_task, kernel.row.size)):
        _emit_instructions(emit, kernel.body)
    if any(isinstance(nest, VectorNest) and nest.streams for nest in kernel.body):
        emit.build.fence()


def _emit_instructions(emit: Emitter, body: Iterable[Instruction]) -> None:
    def now(node: Node) -> ir.Value:
        """The emitter must forget the loads in `node`, since stores follow."""
        with emit.scope():
            return emit.value(node)

    for each in body:
        match each:
            case Nest():
                emit_nest(emit, each)
            case Prefetch():
                with emit.scope():
                    for load in (access.load for access in accesses(each.expr) if access.plain):
                        emit.build.prefetch(emit.address(load), level=1)
            case For():
                with emit.build.loop(now(ZERO), now(each.var.size), []) as counter, emit.scope():
                    emit.bind(each.var, counter)
                    _emit_instructions(emit, each.body)
            case While():
                with emit.build.while_(partial(now, each.condition)):
                    _emit_instructions(emit, each.body)
            case If():
                with emit.build.when(now(each.condition)):
                    _emit_instructions(emit, each.body)


def emit_nest(emit: Emitter, nest: Nest) -> None:
    def store(nest: Nest, at: dict[Var, Index]) -> None:
        place, expr = substitute(nest.place, at), substitute(nest.expr, at)
        if isinstance(nest, VectorNest) and nest.streams:
            emit.store(place, expr, streams=True)
            return
        stores = [(substitute(place, each), substitute(expr, each)) for each in each_value(nest.unrolled)]
        if nest.unrolled:
            emit.fold_side_by_side([value for _, value in stores])
        emit.store_all(stores)

    with emit.loops(nest.loops):
        if not isinstance(nest, VectorNest):
            store(nest, {})
            return
        for part in segments(nest):
            for position in emit.vector_loop(part.count, nest_width(part, emit.target)):
                store(part, {part.axis: position})
