"""Imperative code, for what no formula computes well: a sort, a scan, a scatter.

A routine runs its instructions once for each row. An instruction is a nest of stores, a prefetch, or a block
of further instructions under `for`, `while` or `if`. Unlike a stage's tensor, what a routine writes changes
as it runs, so each load gives what memory holds when its instruction is reached.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import cast

from quantir.loops.expr import DType, Expr
from quantir.loops.index import ONE, Index, Var
from quantir.loops.nests import Block, Instruction, Nest, Prefetch, Rows
from quantir.loops.node import Node
from quantir.loops.tensors import Load, Tensor

COPIES_PER_INSTRUCTION = 4
"""In the cost of a routine that starts by copying a tensor."""


class Variable(Tensor):
    """Scratch of one element, which a back end can keep in a register.

    It may give the size of a loop, if nothing assigns to it while that loop runs.
    """

    def __init__(self, dtype: DType) -> None:
        super().__init__((ONE,), dtype)


@dataclass(frozen=True)
class For(Block):
    """Runs its body for each value of `var`, in order."""

    var: Var


@dataclass(frozen=True)
class Conditional(Block):
    condition: Expr

    @property
    def expressions(self) -> list[Node]:
        return [self.condition, *super().expressions]


class While(Conditional):
    """Runs its body for as long as `condition` holds."""


class If(Conditional):
    """Runs its body if `condition` holds."""


@dataclass(frozen=True)
class Routine(Rows):
    """`cost` is about how many machine instructions one row takes.

    `column` is a loop of every nest, along which the work could be shared out as it is by rows.
    """

    cost: Index
    column: Var | None = None

    def map(self, change: Callable[[Expr], Expr]) -> Routine:
        """This routine with each of its expressions changed."""

        def change_nest(nest: Nest) -> Nest:
            return replace(nest, place=cast(Load, change(nest.place)), expr=change(nest.expr))

        return replace(self, body=map_instructions(self.body, change_nest, change))


def map_instructions(
    body: Iterable[Instruction], nest: Callable[[Nest], Nest], other: Callable[[Expr], Expr]
) -> tuple[Instruction, ...]:
    """`body` with each nest and each other expression changed, however deep they lie."""

    def change(each: Instruction) -> Instruction:
        if isinstance(each, Nest):
            return nest(each)
        if isinstance(each, Prefetch):
            return Prefetch(other(each.expr))
        each = replace(each, body=map_instructions(each.body, nest, other))
        return replace(each, condition=other(each.condition)) if isinstance(each, Conditional) else each

    return tuple(map(change, body))
