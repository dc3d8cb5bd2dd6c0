"""Writing a routine, whose instructions one warp runs in order. Variables are scalars, and nests use lanes.

A bounded number of programs take the rows in turn, so that the scratch that each needs stays bounded too.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext

from quantir.backends.triton.codegen import operations
from quantir.backends.triton.codegen.emitter import Emitter, Value
from quantir.backends.triton.codegen.reductions import Reductions
from quantir.backends.triton.codegen.source import KernelSource
from quantir.backends.triton.schedule.kernels import LaneVar, RoutineKernel
from quantir.loops.expr import Expr, Reduce, const
from quantir.loops.index import Var, extent, substitute, unflatten
from quantir.loops.nests import Instruction, Nest
from quantir.loops.node import Node
from quantir.loops.routines import For, If, Variable, While
from quantir.loops.tensors import Load
from quantir.runtime.triton.code import KernelCode, Tile

MOST_PROGRAMS = 2048
_TILE = Tile(1, 1, depth=128, warps=1)


def write_routine_kernel(source: KernelSource, kernel: RoutineKernel) -> KernelCode:
    emit = Emitter(source, [_TILE], ["DEPTH"])
    writer = _Writer(emit)
    emit.special += [writer.read_variable, Reductions(emit)]
    number = source.let("tl.program_id(0).to(tl.int64)", "program")
    for tensor in kernel.scratch:
        if isinstance(tensor, Variable):
            emit.bind(tensor, emit.let(operations.typed(const(0, tensor.dtype)), prefix="variable"))
        else:
            emit.bind(tensor, emit.let(f"{source.argument(tensor)} + {number} * {emit.text(tensor.size)}"))
    with emit.block(f"for row in range({number}, {emit.text(kernel.row.size)}, tl.num_programs(0))"):
        emit.spread(kernel.row, "row", "")
        writer.write(kernel.body[bool(kernel.prologue) :])
    return source.finish("routine", [_TILE])


class _Writer:
    def __init__(self, emit: Emitter) -> None:
        self._emit = emit

    def read_variable(self, node: Node) -> Value | None:
        return (
            self._emit.known(node.tensor)
            if isinstance(node, Load) and isinstance(node.tensor, Variable)
            else None
        )

    def write(self, body: Iterable[Instruction]) -> None:
        """Each instruction has a scope of its own, since the next may find memory changed."""
        emit = self._emit
        for each in body:
            match each:
                case Nest():
                    self._nest(each)
                case For():
                    with self._loop(each.var):
                        self.write(each.body)
                case If():
                    with emit.block(f"if {self._test(each.condition)}"):
                        self.write(each.body)
                case While():
                    holds = emit.source.let(self._test(each.condition), "holds")
                    with emit.block(f"while {holds}"):
                        self.write(each.body)
                        emit.source.line(f"{holds} = {self._test(each.condition)}")

    def _test(self, condition: Expr) -> str:
        with self._emit.scope():
            return self._emit.text(condition)

    @contextmanager
    def _loop(self, var: Var) -> Iterator[None]:
        """The body may assign to the variables that the size was computed from, so they are forgotten."""
        emit = self._emit
        with emit.scope():
            size = emit.text(var.size)
        with emit.block(f"for {(start := emit.source.fresh('j'))} in range(0, {size})"):
            emit.spread(var, start, "")
            yield

    def _nest(self, nest: Nest) -> None:
        """Barriers order a store after the warp's earlier loads, and before its later ones."""
        emit, loops = self._emit, (*nest.loops, *nest.unrolled)
        flat = Var(extent(loops))
        nest = nest.over([flat], unflatten(flat, loops))
        if variable := self.read_variable(nest.place):
            with self._loop(flat) if loops else emit.scope():
                emit.source.line(f"{variable.text} = {emit.text(_in_lanes(nest.expr))}")
            return
        emit.source.line("tl.debug_barrier()")
        with emit.scope(), emit.loop(flat, "DEPTH") if loops else nullcontext():
            emit.store(nest.place, nest.expr)
        emit.source.line("tl.debug_barrier()")


def _in_lanes(expr: Expr) -> Expr:
    if not isinstance(expr, Reduce) or len(expr.over) != 1:
        return expr
    lanes = LaneVar(expr.over[0].size, "DEPTH")
    return Reduce(expr.combiner, (lanes,), substitute(expr.body, {expr.over[0]: lanes}), expr.initial)
