"""Rewriting each contraction of a graph as a tiled stage with arranged operands.

With operands stored as `a = lhs + za` and `b = rhs + zb`, for offsets that do not vary along the sum,

    sum(lhs * rhs) = sum(a * b) - za * sum(rhs) - zb * sum(a)

The first term is computed in tiles. The others are ordinary stages, computed now where they depend only on
constants.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence, Set
from functools import partial

from quantir.backends.cpu.contractions.depthwise import dot_in_pairs, suits_pairs
from quantir.backends.cpu.contractions.encoding import Choice, choose_kernel, encode
from quantir.backends.cpu.contractions.guarded import after_sums
from quantir.backends.cpu.contractions.microkernels import U8
from quantir.backends.cpu.contractions.packed import PackedContraction
from quantir.backends.cpu.contractions.packing import pack_rhs
from quantir.backends.cpu.contractions.staging import order_k, stage_lhs
from quantir.backends.cpu.contractions.tiling import Problem, choose_blocking, choose_tile
from quantir.backends.cpu.contractions.winograd import Winograd, choose_winograd, winograd_stages
from quantir.backends.cpu.options import CpuOptions
from quantir.loops.contractions import Contraction, match_contraction
from quantir.loops.evaluate import evaluate, is_evaluable
from quantir.loops.expr import I8, Expr, Op, Reduce, const, is_const, is_float
from quantir.loops.graph import Compound, Graph, Stage, Stages, Statement, TiledStage
from quantir.loops.index import ZERO, Index, Var, extent, flatten, index, substitute, unflatten
from quantir.loops.node import find
from quantir.loops.routines import Routine
from quantir.loops.tensors import Constant, Load, Tensor
from quantir.runtime import program
from quantir.runtime.targets import Target

Report = Callable[[program.Contraction], None]
"""Is told how each of the model's own matmuls and convolutions will run."""

_LOOPS, _FUSED = "vector-loops", "fused-attention"
_FEW_ROWS, _FEW_COLUMNS = 96, 16


def plan_contractions(graph: Graph, target: Target, options: CpuOptions, report: Report) -> Graph:
    return _plan(graph, partial(_Planner, target, options, after_sums(graph)), report, {})


def _plan(graph: Graph, new_planner: Callable[[], _Planner], report: Report, outer: Stages) -> Graph:
    """A region sees through the `outer` stages, such as those that decode its weights."""
    planner = new_planner()
    planner.stages.update(outer)
    for statement in graph.statements:
        if isinstance(statement, Compound):
            statement = statement.map(lambda each: _plan(each, new_planner, report, planner.stages))
        if isinstance(statement, Routine):
            for matmul in statement.matmuls:
                report(
                    program.Contraction(
                        statement.node, "matmul", _shape(matmul.sizes), False, _FUSED, matmul.why
                    )
                )
        if not isinstance(statement, Stage):
            planner.statements.append(statement)
            continue
        contraction = match_contraction(statement, planner.stages)
        kernel, tensor, origin = planner.plan(statement, contraction), statement.tensor, statement.origin
        if origin:
            shape = _shape(_sizes(contraction) if contraction else tensor.shape)
            integer = not is_float(tensor.dtype)
            report(program.Contraction(tensor.node, origin.op, shape, integer, kernel, origin.why))
    return graph.with_statements(planner.statements)


def _shape(sizes: Sequence[Index]) -> str:
    return "x".join("?" if size.static is None else str(size) for size in sizes)


def _sizes(contraction: Contraction) -> list[Index]:
    groups = (contraction.batch, contraction.rows, contraction.columns, contraction.k)
    return [extent(loops) for loops in groups[not contraction.batch :]]


def _sums_only_windows(contraction: Contraction) -> bool:
    positions = [position for load in find(Load, contraction.lhs) for position in load.indices]
    return all(at.vars & set(contraction.rows) for at in positions if at.vars & set(contraction.k))


def _suits_tiles(contraction: Contraction) -> bool:
    """A tile pays only if it can fill its vectors with columns, and reuse what was packed for it."""
    rows, columns = extent(contraction.rows).estimate(), extent(contraction.columns).estimate()
    if 0 in (size.static for size in _sizes(contraction)):
        return False
    if contraction.batch and columns <= _FEW_COLUMNS and _sums_only_windows(contraction):
        return False  # A depthwise convolution with several filters for each channel.
    return columns >= (4 if contraction.batch else 2) and (rows >= 4 or is_evaluable(contraction.rhs))


def _is_scaled_along(weights: Expr, loop: Var) -> bool:
    is_product = isinstance(weights, Op) and weights.name == "arith.mulf"
    return is_product and all(loop in factor.vars for factor in weights.parts)


def _problem(contraction: Contraction, lhs: Load) -> Problem:
    """Dynamic sizes are taken to be small here, so that a small call still has tasks for every thread."""
    batch, rows = extent(contraction.batch), extent(contraction.rows)
    assumed = rows.static or max(rows.estimate(unknown=1), _FEW_ROWS)
    outermost = next((position for position in lhs.indices if position.vars), ZERO)
    return Problem(
        batch.estimate(unknown=1),
        assumed,
        extent(contraction.columns).estimate(),
        extent(contraction.k).estimate(),
        lhs_bytes=max(lhs.tensor.bytes.estimate() * assumed // (batch * rows).estimate(), 1),
        interleaved=outermost.vars.isdisjoint(contraction.batch),
    )


def _join_run(
    contraction: Contraction, choice: Choice, lhs: Load, count: int
) -> tuple[Contraction, Choice, Load]:
    """Make one loop of the last `count` of K. The last index of `lhs` then runs on past its axis."""
    loops = contraction.k[-count:]
    run = Var(extent(loops))
    rhs = dataclasses.replace(choice.rhs, stored=substitute(choice.rhs.stored, unflatten(run, loops)))
    joined = dataclasses.replace(contraction, k=(*contraction.k[:-count], run))
    return (
        joined,
        dataclasses.replace(choice, rhs=rhs),
        substitute(lhs, {**dict.fromkeys(loops, 0), loops[-1]: run}),
    )


class _Planner:
    def __init__(self, target: Target, options: CpuOptions, summed: Set[Tensor]) -> None:
        self.statements: list[Statement] = []
        self.stages: dict[Tensor, Stage] = {}
        self._target, self._options, self._summed = target, options, summed
        self._staged: dict[tuple[object, ...], Stage] = {}
        self._canonical: dict[tuple[int, Index], Var] = {}

    def _add(self, *stages: Stage) -> None:
        self.statements += stages
        self.stages |= {stage.tensor: stage for stage in stages}

    def plan(self, stage: Stage, contraction: Contraction | None) -> str:
        """Add `stage`, redefined in terms of new stages, and name the kernel that computes it."""
        if contraction is None:
            self._add(stage)
            return _LOOPS
        assert isinstance(stage.expr, Reduce)
        contraction = dataclasses.replace(contraction, k=order_k(contraction.lhs, contraction.k))
        choice = choose_kernel(contraction, self._target, self._summed) if _suits_tiles(contraction) else None
        if choice is None:
            total, name = self._as_loops(contraction, stage.expr.combiner), _LOOPS
        elif winograd := choose_winograd(contraction, choice.kernel, self._target):
            total, name = self._as_winograd(winograd)
        else:
            total, name = self._as_tiles(contraction, choice)
        initial, total = stage.expr.initial, total.to(stage.expr.dtype)
        self._add(dataclasses.replace(stage, expr=total if is_const(initial, 0) else initial + total))
        return name

    def _as_loops(self, contraction: Contraction, combiner: str) -> Expr:
        """A depthwise convolution is vectorized across channels, so its weights get channels innermost."""
        rhs = contraction.rhs
        if suits_pairs(contraction, self._options.machine) and (
            lhs := encode(contraction.lhs, contraction.k, U8)
        ):
            total = dot_in_pairs(contraction, lhs.stored)
            return total if lhs.offset is None else total - self._correction(contraction, lhs.offset, rhs)
        if contraction.batch and is_evaluable(rhs):
            rhs = self._tabulate(
                [*contraction.k, *contraction.batch, *contraction.columns], rhs, contraction.node
            )
        return Reduce(combiner, contraction.k, contraction.lhs * rhs, const(0, rhs.dtype))

    def _as_winograd(self, winograd: Winograd) -> tuple[Expr, str]:
        (padded, inputs, sums, outputs), total = winograd_stages(winograd)
        self._add(padded, inputs)
        name = self.plan(sums, match_contraction(sums, self.stages))
        self._add(outputs)
        return total, f"{name}, Winograd F({winograd.transform.outputs},3)"

    def _as_tiles(self, contraction: Contraction, choice: Choice) -> tuple[Expr, str]:
        kernel, lhs, rhs = choice.kernel, choice.lhs, choice.rhs
        staged, joined = self._stage(lhs.stored, contraction, kernel.group)
        packed = self._pack(*_join_run(contraction, choice, staged, joined))
        loops, node = packed.loops, contraction.node
        placement = {var: index(var) for var in loops}
        sums: Stage = TiledStage.of(
            loops, packed.sums[loops], node, contractions=(packed,), placement=placement
        )
        self._add(sums)
        total: Expr = sums[
            flatten(contraction.batch), flatten(contraction.rows), flatten(contraction.columns)
        ]
        if lhs.offset is not None:
            total -= self._correction(contraction, lhs.offset, contraction.rhs)
        if rhs.offset is not None:
            codes = staged.cast(kernel.lhs.extension, total.dtype)
            if lhs.zero_point is not None:
                codes = (staged + lhs.zero_point.to(I8)).cast("extui", total.dtype) - lhs.zero_point
            total -= self._correction(contraction, rhs.offset, codes)
        return total, packed.description

    def _pack(self, contraction: Contraction, choice: Choice, lhs: Load) -> PackedContraction:
        kernel, rhs = choice.kernel.emulated() if self._options.emulate else choice.kernel, choice.rhs.stored
        batch, row, column = (
            Var(extent(loops)) for loops in (contraction.batch, contraction.rows, contraction.columns)
        )
        *outer, inner = contraction.k
        groups = Var(inner.size.ceil_div(kernel.group))
        rows, columns, grouped = row.size.estimate(), column.size.estimate(), _is_scaled_along(rhs, inner)
        tile = choose_tile(kernel, self._target, rows, columns, self._options.threads, grouped)
        problem = _problem(contraction, lhs)
        panels, packing = pack_rhs(
            contraction, rhs, batch, [*outer, groups], tile.columns, kernel, self._target
        )
        self._add(*packing)
        decodes = is_float(kernel.accumulator) and not isinstance(panels.expr, Load)
        blocking = choose_blocking(kernel, tile, problem, self._target, self._options.threads, decodes)
        at = {**unflatten(batch, contraction.batch), **unflatten(row, contraction.rows)}
        first = substitute(lhs, {**at, inner: index(groups) * kernel.group})
        sums = Tensor((batch.size, row.size, column.size), contraction.lhs.dtype, contraction.node)
        k, zero_point = (*outer, groups), choice.lhs.zero_point
        packed = PackedContraction(
            sums, batch, row, column, k, first, panels, kernel, tile, blocking, problem, choice.chunk
        )
        if zero_point is None:
            return packed
        return dataclasses.replace(
            packed, zero_point=self._tabulate([row], substitute(zero_point, at), sums.node)
        )

    def _stage(self, side: Expr, contraction: Contraction, group: int) -> tuple[Load, int]:
        """Contractions that read the same activation, as attention's projections do, share its staging."""
        stage, indices, joined = stage_lhs(side, contraction.k, group, contraction.node)
        names = [
            self._canonical.setdefault((axis, size), Var(size))
            for axis, size in enumerate(stage.tensor.shape)
        ]
        key = (stage.at(names), *names)
        if key not in self._staged:
            self._staged[key] = stage
            self._add(stage)
        return self._staged[key][indices], joined

    def _correction(self, contraction: Contraction, offset: Expr, other: Expr) -> Expr:
        total = Reduce("arith.addi", contraction.k, other, const(0, other.dtype))
        loops = [*contraction.batch, *contraction.rows, *contraction.columns]
        if is_evaluable(offset * total):
            return self._tabulate(loops, offset * total, contraction.node)
        return offset * self._tabulate(loops, total, contraction.node)

    def _tabulate(self, loops: Sequence[Var], expr: Expr, node: str) -> Load:
        """`expr` read from a table over those of `loops` that it uses."""
        axes = [var for var in loops if var in expr.vars]
        if is_evaluable(expr):
            return Constant(evaluate(axes, expr))[axes]
        self._add(table := Stage.of(axes, expr, node))
        return table[axes]
