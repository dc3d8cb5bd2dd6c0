"""Choosing the order of each stored stage's axes in memory, and turning indices into positions.

A contraction writes its columns innermost. Any other stage follows the largest tensor that it reads, so a
layout carries on through elementwise ops and pooling. A stage that would only copy a run of memory becomes
that memory, and a routine whose result would only be copied to an output writes that output.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from quantir.loops.expr import Expr
from quantir.loops.graph import Compound, Graph, Scalar, Stage, Statement, TiledStage, UnrolledStage
from quantir.loops.index import ONE, ZERO, Index, Symbol, Var, flatten, linearize, substitute
from quantir.loops.nests import Nest, TiledNest
from quantir.loops.node import N, Node, find, rewrite
from quantir.loops.regions import Continue
from quantir.loops.routines import Routine
from quantir.loops.tensors import Constant, Load, Tensor


def assign_layouts(graph: Graph) -> Graph:
    """From stages to nests. Afterwards every load has one index, except those of a contraction's sums."""
    return _Layouts().assign_all(graph)


class _Layouts:
    def __init__(self) -> None:
        self._outputs: set[Tensor] = set()
        self._orders: dict[Tensor, Sequence[int]] = {}  # Outermost axis first. The default is row-major.
        self._aliases: dict[Tensor, tuple[Tensor, Index]] = {}
        self._sums: set[Tensor] = set()

    def assign_all(self, graph: Graph) -> Graph:
        self._outputs.update(graph.outputs)
        copies = _copied_results(graph)
        self._aliases.update({result: (stage.tensor, ZERO) for result, stage in copies.items()})
        kept = (
            each for each in graph.statements if not isinstance(each, Stage) or each not in copies.values()
        )
        return graph.with_statements(filter(None, map(self.assign, kept)))

    def assign(self, statement: Statement) -> Statement | None:
        if isinstance(statement, Compound):
            return statement.map(self.assign_all)
        if isinstance(statement, Scalar):
            return replace(statement, expr=self._locate(statement.expr))
        if isinstance(statement, Routine):
            return statement.map(self._locate)
        assert isinstance(statement, Stage)
        if isinstance(statement, TiledStage):
            self._sums.update(each.sums for each in statement.contractions)
        return self._nest(statement, self._locate(statement.expr))

    def _nest(self, stage: Stage, expr: Expr) -> Statement | None:
        order = range(len(stage.vars)) if stage.stored else _choose_order(stage, expr)
        self._orders[stage.tensor] = order
        place = self._locate(stage[stage.vars])
        if isinstance(stage, TiledStage):
            located = (each.map(self._locate) for each in stage.contractions)
            epilogue = Nest((), place, expr).over(stage.contractions[0].loops, stage.placement)
            return TiledNest(tuple(located), epilogue)
        if isinstance(expr, Load) and stage.tensor not in self._outputs:
            offset = expr.indices[0] - place.indices[0]
            if not offset.vars and not find(Load, offset):
                self._aliases[stage.tensor] = expr.tensor, offset
                return None
        unrolled = stage.unrolled if isinstance(stage, UnrolledStage) else ()
        loops = tuple(stage.vars[axis] for axis in order if stage.vars[axis] not in unrolled)
        return Nest(loops, place, expr, unrolled)

    def _locate(self, root: N) -> N:
        return rewrite(root, self._flatten)

    def _flatten(self, load: Node) -> Load | None:
        if not isinstance(load, Load) or load.tensor in self._sums:
            return None
        tensor, indices = load.tensor, [self._locate(position) for position in load.indices]
        order = self._orders.get(tensor, range(len(indices)))
        position = linearize([indices[axis] for axis in order], [tensor.shape[axis] for axis in order])
        memory, offset = self._aliases.get(tensor, (tensor, ZERO))
        return memory[(position + offset,)]


def _copied_results(graph: Graph) -> dict[Tensor, Stage]:
    """The results of routines that an output holds in the same order, and the stage of each such output."""
    results: set[Tensor] = set()
    for statement in graph.statements:
        if isinstance(statement, Continue):  # A loop may end here, and then has no outputs.
            results.clear()
        results.update(statement.writes if isinstance(statement, Routine) else ())
    copies = {}
    for stage in filter(None, map(graph.stages.get, graph.outputs)):
        if isinstance(load := stage.expr, Load) and (result := load.tensor) in results:
            in_order = linearize(load.indices, result.shape) is flatten(stage.vars)
            is_known = set(find(Symbol, *stage.tensor.shape)) <= set(find(Symbol, *result.shape))
            if in_order and is_known and result.size is stage.tensor.size:
                copies[result] = stage
    return copies


def _choose_order(stage: Stage, expr: Expr) -> Sequence[int]:
    axes = range(len(stage.vars))
    if isinstance(stage, TiledStage):
        column, placement = stage.contractions[0].column, stage.placement
        return sorted(axes, key=lambda axis: column in placement[stage.vars[axis]].vars)
    loops = {var for var in stage.vars if var.size is not ONE}
    loads = [
        load for load in find(Load, expr) if loops <= load.vars and not isinstance(load.tensor, Constant)
    ]
    if not loads:
        return axes
    position = max(loads, key=lambda load: load.tensor.bytes.estimate()).indices[0]
    return sorted(axes, key=lambda axis: -typical_stride(position, stage.vars[axis]))


def typical_stride(position: Index, var: Var) -> float:
    """About how far one step of `var` moves `position`."""
    if var.size is ONE:
        return float("inf")
    origin = dict.fromkeys(position.vars, ZERO)
    return abs((substitute(position, {**origin, var: ONE}) - substitute(position, origin)).estimate())
