"""Splitting the reduction of a whole tensor in two, first along each row and then over the rows.

The first part can then run on all threads, and fuse with whatever makes the rows. The split does not depend
on the number of threads, so neither does a float sum.
"""

from __future__ import annotations

from dataclasses import replace

from quantir.loops.expr import Const, Reduce, is_const
from quantir.loops.graph import Graph, Stage, Statement
from quantir.loops.index import ONE, extent

_SHORTEST_ROW = 64


def split_whole_reductions(graph: Graph) -> Graph:
    return graph.with_statements(part for statement in graph.statements for part in _split(statement))


def _split(stage: Statement) -> list[Statement]:
    if not isinstance(stage, Stage) or stage.tensor.size is not ONE:
        return [stage]
    if isinstance(whole := stage.expr, Reduce) and _may_repeat_initial(whole):
        for cut in range(len(whole.over) - 1, 0, -1):
            rows, within = whole.over[:cut], whole.over[cut:]
            if extent(within).estimate() >= _SHORTEST_ROW:
                row_total = Reduce(whole.combiner, within, whole.body, whole.initial)
                partial = Stage.of(rows, row_total, stage.tensor.node, stored=True)
                total = Reduce(whole.combiner, rows, partial[rows], whole.initial)
                return [partial, replace(stage, expr=total)]
    return [stage]


def _may_repeat_initial(reduce: Reduce) -> bool:
    if reduce.combiner.startswith(("arith.min", "arith.max")):
        return isinstance(reduce.initial, Const)
    return reduce.combiner.startswith("arith.add") and is_const(reduce.initial, 0)
