"""A contraction in the one form that the tiled loop nest computes."""

from __future__ import annotations

from dataclasses import dataclass, replace

from quantir.backends.cpu.contractions.microkernels import MicroKernel
from quantir.backends.cpu.contractions.outliers import Outliers
from quantir.backends.cpu.contractions.tiling import Blocking, Problem, Tile
from quantir.loops.expr import Expr
from quantir.loops.index import Var, substitute
from quantir.loops.tensors import Load, Tensor, tensors_read


@dataclass(frozen=True)
class Panels:
    """A product's right side, in the order in which a tile reads it.

    `expr` is the element at `lane` of the operand for `step` along the summed axis, in one `panel` of
    columns. It reads packed tensors and may widen what it reads. Runs of `unroll` steps share the words that
    they read.
    """

    panel: Var
    step: Var
    lane: Var
    expr: Expr
    unroll: int = 1
    outliers: Outliers | None = None


@dataclass(frozen=True)
class PackedContraction:
    """`sums[batch, row, column]`, which exists only a tile at a time, for the epilogue to read.

    `depth` runs over the steps of the summed axes, and `lhs` is the first element of a step's group. A
    convolution's windows are simply in the index of `lhs`, so no patch is ever copied. With a `chunk`, the
    kernel's sums are added to those in memory after that many steps. With `all_batches`, the epilogue reads
    a tile of every batch.
    """

    kernel: MicroKernel
    tile: Tile
    blocking: Blocking
    batch: Var
    row: Var
    column: Var
    k: tuple[Var, ...]
    lhs: Load
    rhs: Panels
    sums: Tensor
    problem: Problem
    chunk: int | None = None
    all_batches: bool = False

    @property
    def loops(self) -> tuple[Var, Var, Var]:
        return self.batch, self.row, self.column

    @property
    def reads(self) -> list[Tensor]:
        outliers = self.rhs.outliers
        tables = (outliers.starts, outliers.steps, outliers.weights) if outliers else ()
        return [*tensors_read(self.lhs, self.rhs.expr), *tables]

    def with_sides(self, lhs: Load, rhs: Expr) -> PackedContraction:
        return replace(self, lhs=lhs, rhs=replace(self.rhs, expr=rhs))

    def beside(self, lead: PackedContraction) -> PackedContraction | None:
        """This product in the loops of `lead`, if their tiles cover the same sums."""
        if (self.tile, self.sums.shape) != (lead.tile, lead.sums.shape):
            return None
        values = dict(zip((*self.loops, self.rhs.panel), (*lead.loops, lead.rhs.panel), strict=True))
        rhs = replace(self.rhs, panel=lead.rhs.panel, expr=substitute(self.rhs.expr, values))
        moved = replace(self, batch=lead.batch, row=lead.row, column=lead.column, blocking=lead.blocking)
        return replace(moved, lhs=substitute(self.lhs, values), rhs=rhs)

    @property
    def description(self) -> str:
        return f"{self.kernel.name} {self.tile.rows}x{self.tile.columns}"
