"""A contraction in the one form that `tl.dot` computes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

from quantir.loops.expr import I8, I64, Expr, is_float
from quantir.loops.index import Var, extent, substitute
from quantir.loops.nests import TiledContraction
from quantir.loops.tensors import Load
from quantir.runtime.triton.targets import TritonTarget

_LONGEST_PLAIN_SUM = 16384


@dataclass(frozen=True)
class Dot(TiledContraction):
    """`rhs` is the right side's element, which may be a formula that widens a weight.

    Both sides are contiguous along the last loop of `k`, which is cut into tiles. With `float8`, they are
    bytes that stand for those two Triton types.
    """

    rhs: Expr
    float8: tuple[str, ...] = ()

    @property
    def is_compensated(self) -> bool:
        """Whether the sums of its tiles are added with Kahan's compensation."""
        terms = extent(self.k).static
        return is_float(self.sums.dtype) and (terms is None or terms > _LONGEST_PLAIN_SUM)

    @property
    def accumulator_words(self) -> int:
        """How many registers hold one sum and its parts."""
        has_parts = self.float8 or self.is_compensated or self.sums.dtype == I64 or self.all_batches
        return self.sums.dtype.itemsize // 4 + bool(has_parts) + self.is_compensated

    def unrolling(self, target: TritonTarget) -> int:
        """The steps in one iteration. For sm_8x, Triton carries the operands of a lone step over to the next.

        Version 3.9 then unpacks each byte into a register of its own, and spills. Two steps turn that off.
        """
        return 2 if self.lhs.dtype == I8 and target.name.startswith("sm_8") else 1

    def right_side(self) -> tuple[tuple[Var, ...], Expr]:
        return (self.column, *self.k), self.rhs

    def map(self, change: Callable[[Expr], Expr]) -> Dot:
        return replace(self, lhs=cast(Load, change(self.lhs)), rhs=change(self.rhs))

    def beside(self, lead: Dot) -> Dot | None:
        if self.sums.shape != lead.sums.shape:
            return None
        values = dict(zip(self.loops, lead.loops, strict=True))
        moved = self.map(lambda expr: substitute(expr, values))
        return replace(moved, batch=lead.batch, row=lead.row, column=lead.column)

    def explain(self) -> str:
        operands = " x ".join(self.float8) or self.lhs.dtype.name
        return f"{operands} dot{', all batches' if self.all_batches else ''}"
