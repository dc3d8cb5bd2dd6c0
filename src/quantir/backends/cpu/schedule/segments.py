"""Cutting a vector loop where its guards change sides, so that the parts need no masks.

    vector i < 100:                                       vector i < 3:  y[i] = 0
      y[i] = guard(i >= 3, x[i - 3], 0)          ->       vector i < 97: y[i + 3] = x[i]

That turns a concatenation into copies, and frees the interior of a padded window of its tests. A cut may
depend on outer loops and on run-time sizes.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from quantir.loops.expr import FALSE, TRUE, Computed, Expr, Guard, NonNegative, least
from quantir.loops.index import ZERO, Index, Quotient, Symbol, Var, index, is_nonnegative
from quantir.loops.nests import VectorNest
from quantir.loops.node import Node, find, rewrite

_SHORTEST = 24
"""In a shorter loop the edges are most of the work."""

_MOST_GROWTH = 4
"""How many times larger the code may get."""


@dataclass(frozen=True)
class _Switch:
    """A test that is `before` up to `first`, and `after` from `last` on. Between, inner loops decide."""

    first: Index
    last: Index
    before: Expr
    after: Expr


def _switch(test: NonNegative, nest: VectorNest) -> _Switch | None:
    step = (test.index.stride(nest.axis) or ZERO).static
    if not step or find(Computed, test):
        return None
    fixed = test.index - index(nest.axis) * step
    inner = test.vars - nest.expr.vars | test.vars & set(nest.unrolled)
    moving = Index(tuple(term for term in fixed.terms if any(inner & atom.vars for atom in term[0])))
    if moving.bounds is None:
        return None
    low, high = (fixed - moving + bound for bound in moving.bounds)
    if step > 0:
        return _Switch(high // step * -1, low // step * -1, FALSE, TRUE)
    return _Switch(low // -step + 1, high // -step + 1, TRUE, FALSE)


def _typical(cut: Index) -> int:
    """Orders the cuts as they come when run-time sizes are large. Any order is correct."""
    values = {Symbol: index(2**20), Var: ZERO}
    return rewrite(cut, lambda node: values.get(type(node))).offset


def _greatest(a: Index, b: Index) -> Index:
    return least(a * -1, b * -1) * -1


def _decide(switches: dict[Node, _Switch], passed: set[Index], end: Index | None, test: Node) -> Expr | None:
    """What `test` is after the cuts that were `passed` and before the one at `end`, if that is known."""
    if (switch := switches.get(test)) is None:
        return None
    if switch.last in passed:
        return switch.after
    return switch.before if end is not None and is_nonnegative(switch.first - end) else None


def segments(nest: VectorNest) -> list[VectorNest]:
    """Nests that together make the stores of `nest`, in order."""
    divides = any(nest.axis in each.vars for each in find(Quotient, nest.place, nest.expr))
    if divides or nest.axis.size.estimate() < _SHORTEST:
        return [nest]
    tests = find(NonNegative, *(each.condition for each in find(Guard, nest.expr)))
    switches: dict[Node, _Switch] = {test: each for test in tests if (each := _switch(test, nest))}
    if not switches:
        return [nest]
    cuts = dict.fromkeys(each.last if each.after is TRUE else each.first for each in switches.values())

    parts, passed = [], set[Index]()
    start, furthest = ZERO, None
    for cut in [*sorted(cuts, key=_typical), None]:
        if cut is None:
            stop = nest.count
        else:
            furthest = cut if furthest is None else _greatest(furthest, cut)
            stop = least(_greatest(furthest, ZERO), nest.count)
        if (count := stop - start) is not ZERO:
            axis = Var(count.static or nest.axis.size)
            decided = replace(nest, expr=rewrite(nest.expr, partial(_decide, switches, passed, cut)))
            parts.append(replace(decided.over(nest.loops, {nest.axis: start + axis}), axis=axis, count=count))
        start, passed = stop, passed if cut is None else passed | {cut}
    size = sum(len(find(Expr, part.expr)) for part in parts)
    return parts if size <= _MOST_GROWTH * len(find(Expr, nest.expr)) else [nest]
