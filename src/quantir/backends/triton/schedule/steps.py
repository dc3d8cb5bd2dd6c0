"""The scheduling steps, in order. Up to the nests they are the CPU's, with other plans for contractions."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch_mlir import ir

from quantir.backends.triton.contractions.attention import read_attention
from quantir.backends.triton.contractions.dot import Dot
from quantir.backends.triton.contractions.planning import plan_contractions
from quantir.backends.triton.legalize import TritonLegalizer
from quantir.backends.triton.schedule.grouping import group_nests, lone_kernel
from quantir.backends.triton.schedule.kernels import DotKernel, NestKernel, RoutineKernel
from quantir.backends.triton.schedule.offsets import store_shifted
from quantir.backends.triton.schedule.scalars import on_host
from quantir.backends.triton.schedule.tiles import choose_tiles
from quantir.graph.attention import Attention
from quantir.ir.context import entered
from quantir.loops.contractions import sum_over
from quantir.loops.expr import Expr
from quantir.loops.graph import Graph, Scalar, Statement
from quantir.loops.index import ONE, ZERO, substitute
from quantir.loops.nests import Nest, TiledNest
from quantir.loops.node import Node, rewrite
from quantir.loops.reader import read_module
from quantir.loops.reindex import merge_loops
from quantir.loops.routines import Routine
from quantir.loops.tensors import Load
from quantir.loops.transforms.planning import Report
from quantir.loops.transforms.steps import Transform, apply_each, in_each_region, to_nests
from quantir.loops.verifier import KERNELS, NESTS
from quantir.runtime.signature import Signature
from quantir.runtime.triton.targets import TritonTarget


def schedule(
    module: ir.Module, signature: Signature, target: TritonTarget, report: Report = lambda _: None
) -> Graph:
    """`module` as kernels, with the checks and sizes that they need."""
    with entered(module):
        graph = read_module(module, signature, own={Attention: read_attention})
    steps = [
        *to_nests(lambda x: plan_contractions(x, target, report), lambda dot: replace(dot, all_batches=True)),
        Transform("store-shifted", in_each_region(store_shifted), NESTS),
        Transform("form-kernels", in_each_region(_form_kernels, target), KERNELS),
    ]
    *_, (_, kernels) = apply_each(graph, steps)
    return kernels


def _form_kernels(graph: Graph, target: TritonTarget) -> Graph:
    def formed(statement: Statement) -> Iterator[Statement]:
        match statement:
            case Scalar():
                yield from on_host(statement)
            case Routine():
                yield _routine_kernel(statement)
            case TiledNest():
                yield _dot_kernel(statement, target)
            case _:
                yield statement

    return graph.with_statements(part for each in group_nests(graph).statements for part in formed(each))


def _routine_kernel(routine: Routine) -> RoutineKernel:
    """A routine that starts by filling its result, as a scatter does, leaves that to all the GPU's lanes."""
    first, prologue = routine.body[0], None
    if isinstance(first, Nest) and {first.place.tensor, *first.reads}.isdisjoint(routine.scratch):
        prologue = lone_kernel(replace(first, loops=(routine.row, *first.loops)))
    body = routine.map(TritonLegalizer().legalize).body
    return RoutineKernel(routine.node, routine.row, body, routine.scratch, 1, prologue)


def _dot_kernel(tiled: TiledNest[Any], target: TritonTarget) -> DotKernel | NestKernel:
    rows, one_row = tiled.contractions[0].row.size, None
    if (rows is ONE or rows.static is None) and all(
        isinstance(x, Dot) and not x.float8 for x in tiled.contractions
    ):
        one_row = _one_row_kernel(tiled)
        if rows is ONE:
            return one_row
    legalize = TritonLegalizer().legalize
    contractions = tuple((_merged(x) if isinstance(x, Dot) else x).map(legalize) for x in tiled.contractions)
    epilogue = replace(tiled.epilogue, expr=legalize(tiled.epilogue.expr))
    return DotKernel(contractions, epilogue, choose_tiles(contractions, epilogue, target), one_row)


def _merged(dot: Dot) -> Dot:
    """Summed loops that are contiguous on both sides, such as a window's row and its channels, become one."""
    k, values = merge_loops(dot.k, [dot.lhs, dot.rhs])
    return replace(dot.map(lambda side: substitute(side, values)), k=tuple(k))


def _one_row_kernel(tiled: TiledNest[Dot]) -> NestKernel:
    """With one row, each weight is used once, and matrix instructions have nothing to gain."""
    dots, lead = {dot.sums: dot for dot in tiled.contractions}, tiled.contractions[0]

    def as_reduction(node: Node) -> Expr | None:
        if not isinstance(node, Load) or not (dot := dots.get(node.tensor)):
            return None
        lhs, rhs = (
            substitute(x, {dot.batch: node.indices[0]}).to(dot.sums.dtype) for x in (dot.lhs, dot.rhs)
        )
        return sum_over(dot.k, lhs * rhs)

    nest = replace(tiled.epilogue, expr=rewrite(tiled.epilogue.expr, as_reduction))
    loops = [lead.column] if lead.all_batches else [lead.batch, lead.column]
    return lone_kernel(nest.over(loops, {lead.row: ZERO}))
