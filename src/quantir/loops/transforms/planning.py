"""Rewriting each contraction of a graph as a tiled stage with arranged operands.

With operands stored as `a = lhs + za` and `b = rhs + zb`, for offsets that do not vary along the sum,

    sum(lhs * rhs) = sum(a * b) - za * sum(rhs) - zb * sum(a)

The first term is computed in tiles. The others are ordinary stages, computed now where they depend only on
constants. A back end's subclass of `Planner` chooses the offsets and the tiles.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace

from quantir.loops.contractions import Contraction, match_contraction, sum_over
from quantir.loops.evaluate import evaluate, is_evaluable
from quantir.loops.expr import Expr, Reduce, is_const, is_float
from quantir.loops.graph import Compound, Graph, Stage, Stages, Statement, TiledStage
from quantir.loops.index import Index, Var, extent, flatten
from quantir.loops.nests import Matmul, TiledContraction
from quantir.loops.node import find
from quantir.loops.routines import Routine
from quantir.loops.tensors import Constant, Load, Tensor
from quantir.loops.transforms.staging import order_k, stage_lhs
from quantir.runtime import program

Report = Callable[[program.Contraction], None]
"""Is told how each of the model's own matmuls and convolutions will run."""

_FUSED = "fused-attention"
_FEW_COLUMNS = 16


def plan_each(
    graph: Graph, new_planner: Callable[[], Planner], report: Report, outer: Stages | None = None
) -> Graph:
    """A region sees through the `outer` stages, such as those that decode its weights."""
    planner = new_planner()
    planner.stages.update(outer or {})
    for statement in graph.statements:
        if isinstance(statement, Compound):
            statement = statement.map(lambda each: plan_each(each, new_planner, report, planner.stages))
        for matmul in _fused_matmuls(statement):
            node, shape = statement.writes[0].node, _shape(matmul.sizes)
            report(program.Contraction(node, "matmul", shape, False, _FUSED, matmul.why))
        if not isinstance(statement, Stage) or isinstance(statement, TiledStage):
            planner.statements.append(statement)
            continue
        contraction = match_contraction(statement, planner.stages)
        kernel, tensor, origin = planner.plan(statement, contraction), statement.tensor, statement.origin
        if origin:
            shape = _shape(_sizes(contraction) if contraction else tensor.shape)
            integer = not is_float(tensor.dtype) or kernel in planner.on_integers
            why = "" if integer else origin.why
            report(program.Contraction(tensor.node, origin.op, shape, integer, kernel, why))
    return graph.with_statements(planner.statements)


def _fused_matmuls(statement: Statement) -> Sequence[Matmul]:
    if isinstance(statement, TiledStage):
        return [matmul for each in statement.contractions for matmul in each.matmuls]
    return statement.matmuls if isinstance(statement, Routine) else ()


def _shape(sizes: Sequence[Index]) -> str:
    return "x".join("?" if size.static is None else str(size) for size in sizes)


def _sizes(contraction: Contraction) -> list[Index]:
    groups = (contraction.batch, contraction.rows, contraction.columns, contraction.k)
    return [extent(loops) for loops in groups[not contraction.batch :]]


def _sums_only_windows(contraction: Contraction) -> bool:
    positions = [position for load in find(Load, contraction.lhs) for position in load.indices]
    return all(at.vars & set(contraction.rows) for at in positions if at.vars & set(contraction.k))


def suits_tiles(contraction: Contraction) -> bool:
    """A tile pays only if it can fill its vectors with columns, and reuse what was packed for it."""
    rows, columns = extent(contraction.rows).estimate(), extent(contraction.columns).estimate()
    if 0 in (size.static for size in _sizes(contraction)):
        return False
    if contraction.batch and columns <= _FEW_COLUMNS and _sums_only_windows(contraction):
        return False  # A depthwise convolution with several filters for each channel.
    return columns >= (4 if contraction.batch else 2) and (rows >= 4 or is_evaluable(contraction.rhs))


class Planner(ABC):
    """Collects the statements of one region. `untiled` is the report's name for a contraction in loops."""

    untiled: str

    def __init__(self) -> None:
        self.statements: list[Statement] = []
        self.stages: dict[Tensor, Stage] = {}
        self.on_integers: set[str] = set()
        """The kernels that compute a float contraction from the codes of its operands."""
        self._staged: dict[tuple[object, ...], Stage] = {}
        self._canonical: dict[tuple[int, Index], Var] = {}

    @abstractmethod
    def contract(self, contraction: Contraction) -> tuple[Expr, str]:
        """The sum, in terms of stages that this adds, and the name of the kernel that computes it."""

    def plan(self, stage: Stage, contraction: Contraction | None) -> str:
        """Add `stage`, redefined in terms of new stages, and name the kernel that computes it."""
        if contraction is None:
            self._add(stage)
            return self.untiled
        assert isinstance(stage.expr, Reduce)
        self.statements += contraction.stack.checks
        total, name = self.contract(replace(contraction, k=order_k(contraction.lhs, contraction.k)))
        initial, total = stage.expr.initial, contraction.stack.picked(total).to(stage.expr.dtype)
        self._add(replace(stage, expr=total if is_const(initial, 0) else initial + total))
        return name

    def _add(self, *stages: Stage) -> None:
        self.statements += stages
        self.stages |= {stage.tensor: stage for stage in stages}

    def _in_loops(self, contraction: Contraction) -> Expr:
        """A depthwise convolution is vectorized across channels, so its weights get channels innermost."""
        rhs = contraction.rhs
        if contraction.batch and is_evaluable(rhs):
            loops = [*contraction.stack.axes, *contraction.k, *contraction.batch, *contraction.columns]
            rhs = self._tabulate(loops, rhs, contraction.node)
        return sum_over(contraction.k, contraction.lhs * rhs)

    def _sums(self, contraction: Contraction, tiled: TiledContraction) -> Expr:
        """Add the stage that `tiled` computes, and read it in the loops of `contraction`."""
        self._add(sums := TiledStage.holding(tiled))
        return sums[flatten(contraction.batch), flatten(contraction.rows), flatten(contraction.columns)]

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
        total = sum_over(contraction.k, other)
        loops = [*contraction.stack.axes, *contraction.batch, *contraction.rows, *contraction.columns]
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
