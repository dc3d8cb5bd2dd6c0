"""Moving out of a loop the stages that are the same in every iteration, such as the packing of an operand.

The loop may not run at all, and so may be all that keeps a stage from failing. A stage therefore stays if it
can fault, or if it has a size that a check before it, in the loop, is about.
"""

from __future__ import annotations

from dataclasses import replace

from quantir.loops.expr import Computed, Fault, Fold, Reduce
from quantir.loops.graph import Check, Compound, Graph, SizeBinding, Stage, Statement, TiledStage
from quantir.loops.index import Symbol
from quantir.loops.node import find, walk
from quantir.loops.regions import Loop


def hoist_invariants(graph: Graph) -> Graph:
    return graph.with_statements(
        part for each in graph.statements for part in (_hoisted(each) if isinstance(each, Loop) else [each])
    )


def _hoisted(loop: Loop) -> list[Statement]:
    """The stages that leave `loop`, and then what is left of it."""
    setup, body = loop.regions
    changing: set[object] = {*loop.variables, *loop.symbols, loop.counter, *body.outputs}
    checked: set[Symbol] = set()
    before: list[Statement] = []
    kept: list[Statement] = []
    is_doomed = False
    for each in body.statements:
        if isinstance(each, Stage) and not is_doomed and _can_run_early(each):
            sizes = _sizes(each)
            if changing.isdisjoint([each.tensor, *each.reads, *sizes]) and checked.isdisjoint(sizes):
                before.append(each)
                continue
        kept.append(each)
        changing.update(each.writes)
        if isinstance(each, SizeBinding):
            changing.add(each.symbol)
        elif isinstance(each, Compound):
            changing.update(each.symbols, [each.counter] if isinstance(each, Loop) else ())
        elif isinstance(each, Check) and changing.isdisjoint(symbols := find(Symbol, each.expr)):
            checked.update(symbols)
            is_doomed |= not each.expr.parts
    return [*before, replace(loop, regions=(setup, body.with_statements(kept)))]


def _can_run_early(stage: Stage) -> bool:
    is_unsafe = any(isinstance(node, Fault | Computed) for node in walk(stage.expr))
    return not is_unsafe and not isinstance(stage, TiledStage)


def _sizes(stage: Stage) -> list[Symbol]:
    loops = [var for node in walk(stage.expr) if isinstance(node, Reduce | Fold) for var in node.over]
    shapes = [size for tensor in (stage.tensor, *stage.reads) for size in tensor.shape]
    return find(Symbol, stage.expr, *shapes, *(var.size for var in loops))
