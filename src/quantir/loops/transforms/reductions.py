"""Splitting the reduction of a whole tensor in two, first along each row and then over the rows.

The first part can then run on all threads, and fuse with whatever makes the rows. The split does not depend
on the number of threads, so neither does a float sum.
"""

from __future__ import annotations

from quantir.loops.expr import Const, Reduce, is_const
from quantir.loops.graph import Graph, Stage, Statement
from quantir.loops.index import ONE, extent

_SHORTEST_ROW = 64


def split_whole_reductions(graph: Graph) -> None:
    steps: list[Statement] = []
    for step in graph.statements:
        if isinstance(step, Stage) and step.size is ONE and isinstance(whole := step.expr, Reduce):
            cuts = (
                cut
                for cut in range(len(whole.over) - 1, 0, -1)
                if extent(whole.over[cut:]).estimate() >= _SHORTEST_ROW
            )
            if _may_repeat_initial(whole) and (cut := next(cuts, None)):
                rows, within = whole.over[:cut], whole.over[cut:]
                partial = Stage(
                    rows, Reduce(whole.combiner, within, whole.body, whole.initial), step.node, stored=True
                )
                steps.append(partial)
                step.expr = Reduce(whole.combiner, rows, partial[rows], whole.initial)
        steps.append(step)
    graph.statements = steps


def _may_repeat_initial(reduce: Reduce) -> bool:
    if reduce.combiner.startswith(("arith.min", "arith.max")):
        return isinstance(reduce.initial, Const)
    return reduce.combiner.startswith("arith.add") and is_const(reduce.initial, 0)
