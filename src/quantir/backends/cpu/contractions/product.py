"""A contraction in the one form that the tiled loop nest computes."""

from __future__ import annotations

from dataclasses import dataclass, replace

from quantir.backends.cpu.contractions.excess import Excess
from quantir.backends.cpu.contractions.microkernels import MicroKernel
from quantir.backends.cpu.contractions.tiling import Blocking, Problem, Tile
from quantir.backends.cpu.loops.expr import Expr, Load
from quantir.backends.cpu.loops.graph import Tensor, tensors_read
from quantir.backends.cpu.loops.index import Var, substitute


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
    excess: Excess | None = None


@dataclass(frozen=True)
class Product:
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
    depth: tuple[Var, ...]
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
        excess = self.rhs.excess
        tables = (excess.starts, excess.steps, excess.weights) if excess else ()
        return [*tensors_read(self.lhs, self.rhs.expr), *tables]

    def with_sides(self, lhs: Load, rhs: Expr) -> Product:
        return replace(self, lhs=lhs, rhs=replace(self.rhs, expr=rhs))

    def beside(self, lead: Product) -> Product | None:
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
