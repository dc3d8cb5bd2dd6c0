"""What the two ways of computing attention share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from quantir.loops.expr import F32, SOFTMAX_EXP, Carried, Expr, Fold, apply, least, multiply_add
from quantir.loops.index import ZERO, Index, Var, index
from quantir.loops.reader.routines.attention_masks import Seen, Visible
from quantir.loops.reader.routines.writer import greatest


@dataclass(frozen=True)
class Heads:
    """`count` heads in a row that read the same keys and values. The last of `group` counts such runs."""

    group: Sequence[Index]
    count: int

    def place(self, member: Index) -> list[Index]:
        return [*self.group[:-1], *(number * self.count + member for number in self.group[-1:])]

    @property
    def first(self) -> list[Index]:
        return self.place(ZERO)

    def visible(self, visible: Visible, block: Index) -> Seen:
        """What their queries see together."""
        ranges = dict.fromkeys(visible(self.place(index(member)), block) for member in range(self.count))
        return Seen(*map(functools.reduce, (least, greatest, least), zip(*ranges, strict=True)))


def softmax_exp(x: Expr) -> Expr:
    return apply(SOFTMAX_EXP if x.dtype == F32 else "math.exp", x)


def ordered_dot(count: Index, factors: Callable[[Index], tuple[Expr, Expr]]) -> Expr:
    a, b = factors(index(var := Var(count)))
    return Fold((var,), [total := Carried(a.dtype)], [a.like(0)], [multiply_add(a, b, total)])
