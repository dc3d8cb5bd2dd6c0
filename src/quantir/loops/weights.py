"""Spelling out a weight in terms of constants, so that it can be packed at compile time.

A weight may be the slice of a constant *stack* that an index picks at run time: a layer's, in a loop over
layers, or an expert's. Each such index becomes a variable that runs over the whole stack:

    codes[trip, n, k] * scales[trip, n, k // 32]    ->    codes[i, n, k] * scales[i, n, k // 32], i = trip

What is then decided about the weight holds for every slice, and what is packed holds all of them.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from quantir.loops.evaluate import is_evaluable
from quantir.loops.expr import Computed, Expr, Fault, Guard, Reduce
from quantir.loops.graph import Check, Stages
from quantir.loops.index import Index, Var, extent, flatten, index, substitute
from quantir.loops.node import N, Node, find, rewrite
from quantir.loops.tensors import Constant, Load

_LONGEST_RECIPE = 32
"""How many stages deep the making of a weight from constants is followed."""


@dataclass(frozen=True)
class Stack:
    """The index that picks along each axis of a stack. A plain weight is a stack with no axes.

    Where a gather picks, `checks` must pass before the weight is read.
    """

    picks: Mapping[Var, Index] = field(default_factory=dict)
    checks: tuple[Check, ...] = ()

    @property
    def axes(self) -> tuple[Var, ...]:
        return tuple(self.picks)

    @property
    def size(self) -> int:
        return extent(self.axes).estimate()

    @property
    def number(self) -> Index:
        """That of the slice that is picked, in row-major order."""
        return self.picked(flatten(self.axes))

    def picked(self, root: N) -> N:
        """`root` for the slice that is picked."""
        return substitute(root, self.picks)


def spell_out_weight(side: Expr, stages: Stages) -> tuple[Expr, Stack] | None:
    """`side` in terms of constants alone, if elementwise ops and views are all that lead from them to it."""
    for _ in range(_LONGEST_RECIPE):
        sources = [load.tensor for load in _elements(side) if not isinstance(load.tensor, Constant)]
        if not sources:
            unguarded, checks = _without_checks(side)
            weight, picks = _over_stack(unguarded)
            is_sound = is_evaluable(weight) and not (checks and find(Guard, weight))
            return (weight, Stack(picks, checks)) if is_sound else None
        if not all(tensor in stages and not find(Reduce, stages[tensor].expr) for tensor in sources):
            return None
        side = rewrite(side, lambda node: _inlined(node, stages))
    return None


def _is_pick(node: Node) -> bool:
    """Whether this is an index that is the same for all elements of the weight."""
    is_index = isinstance(node, Computed) and node.bounds() is None
    return not node.vars and is_index


def _without_checks(side: Expr) -> tuple[Expr, tuple[Check, ...]]:
    checks: list[Check] = []

    def unguarded(node: Node) -> Node | None:
        if isinstance(node, Guard) and isinstance(node.otherwise, Fault) and not node.condition.vars:
            checks.append(Check(node.condition, node.otherwise.message))
            return rewrite(node.then, unguarded)
        return node if _is_pick(node) else None

    return rewrite(side, unguarded), tuple(checks)


def _elements(side: Expr) -> list[Load]:
    """What `side` reads, other than to compute an index that is the same for all its elements."""
    loads: list[Load] = []

    def collect(node: Node) -> Node | None:
        if isinstance(node, Load):
            loads.append(node)
        return node if _is_pick(node) else None

    rewrite(side, collect)
    return loads


def _inlined(node: Node, stages: Stages) -> Node | None:
    if isinstance(node, Load) and node.tensor in stages:
        return stages[node.tensor].at(node.indices)
    return node if _is_pick(node) else None


def _picks_of(load: Load) -> dict[Index, Index]:
    """The indices of `load` that pick a slice, and the sizes of their axes."""
    axes = zip(load.indices, load.tensor.shape, strict=True)
    return {at: size for at, size in axes if not at.vars and not is_evaluable(at)}


def _over_stack(side: Expr) -> tuple[Expr, dict[Var, Index]]:
    """One constant must have all the axes, or the packed weight would be larger than what it is made of."""
    loads = _elements(side)
    variables = {at: Var(size) for at, size in max(map(_picks_of, loads), key=len, default={}).items()}

    def generalized(node: Node) -> Load | None:
        if not isinstance(node, Load):
            return None
        return node.tensor[
            [
                index(variables[at])
                if at in variables and size is variables[at].size
                else rewrite(at, generalized)
                for at, size in zip(node.indices, node.tensor.shape, strict=True)
            ]
        ]

    if not variables:
        return side, {}
    return rewrite(side, generalized), {var: at for at, var in variables.items()}
