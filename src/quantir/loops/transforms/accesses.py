"""How an expression reads tensors, as fusion needs to know it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from quantir.loops.expr import Computed, Expr, Fold, Guard, NonNegative, Op, Reduce
from quantir.loops.graph import Stage
from quantir.loops.index import Index, Var, index
from quantir.loops.node import Node, find, walk
from quantir.loops.tensors import Constant, Load

_CHEAP_OPS = 5
"""Enough for a dequantize."""


class Access(NamedTuple):
    """A load, the reduction loops around it, and whether it is `plain`: made once for every element."""

    load: Load
    loops: tuple[Var, ...]
    plain: bool


def accesses(expr: Expr) -> Iterator[Access]:
    seen = set()
    pending: list[tuple[Node, tuple[Var, ...], bool]] = [(expr, (), True)]
    while pending:
        if (entry := pending.pop()) in seen:
            continue
        seen.add(entry)
        node, loops, plain = entry
        if isinstance(node, Load):
            yield Access(node, loops, plain)
        if isinstance(node, Reduce | Fold):
            loops += node.over
        plain = plain and not isinstance(node, Reduce | Fold | Guard | Computed)
        pending.extend((part, loops, plain) for part in node.parts)


def guarded_loads(expr: Expr) -> Iterator[tuple[Load, dict[Var, Index]]]:
    """Each load, with the values that its innermost guard leaves to a loop, as a concatenation's does."""
    seen = set()
    pending: list[tuple[Node, tuple[tuple[Var, Index], ...]]] = [(expr, ())]
    while pending:
        if (entry := pending.pop()) in seen:
            continue
        seen.add(entry)
        node, values = entry
        if isinstance(node, Load):
            yield node, dict(values)
        if isinstance(node, Guard) and (sides := _sides(node.condition)):
            pending += [(node.then, sides[:1]), (node.otherwise, sides[1:])]
        else:
            pending.extend((part, values) for part in node.parts)


def _sides(test: Expr) -> tuple[tuple[Var, Index], ...]:
    """If `test` is `i >= cut`, the values of `i` for which it holds, and the others."""
    if not isinstance(test, NonNegative) or not isinstance(var := (test.index - test.index.offset).atom, Var):
        return ()
    cut = -test.index.offset
    return (var, index(Var(var.size - cut)) + cut), (var, index(Var(cut)))


def is_cheap(stage: Stage) -> bool:
    """Whether each reader should rather compute `stage` again than load it: a view, a ramp, or a widening."""
    if any(isinstance(node, Reduce | Fold | Computed) for node in walk(stage.expr)):
        return False
    ops = sum(op.dtype != bool for op in find(Op, stage.expr))
    loads = [load for load in find(Load, stage.expr) if load.vars or not stage.expr.vars]
    sources = [load for load in loads if not isinstance(load.tensor, Constant)] or loads
    if not ops:
        return len(sources) <= 1
    widest = max(sources, key=lambda load: len(load.vars), default=None)
    widens = widest is None or widest.dtype.itemsize < stage.expr.dtype.itemsize
    return (
        ops <= _CHEAP_OPS
        and widens
        and all(load is widest or load.vars < widest.vars for load in sources if widest)
    )
