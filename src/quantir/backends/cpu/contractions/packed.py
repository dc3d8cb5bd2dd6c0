"""A contraction in the one form that the tiled loop nest computes."""

from __future__ import annotations

from dataclasses import dataclass, replace

from quantir.backends.cpu.contractions.microkernels import MicroKernel
from quantir.backends.cpu.contractions.outliers import Outliers
from quantir.backends.cpu.contractions.tiling import Blocking, Problem, Tile
from quantir.loops.expr import Expr
from quantir.loops.index import Var, substitute
from quantir.loops.nests import TiledContraction
from quantir.loops.tensors import Load, Tensor


@dataclass(frozen=True)
class Panels:
    """A contraction's right side, in the order in which a tile reads it.

    `expr` is the element at `lane` of the operand for `step` along the summed axis, in one `panel` of
    columns. It reads packed tensors, whose strips hold `strip_lanes` elements for each step, and may widen
    what it reads. Runs of `unroll` steps share the words that they read.
    """

    panel: Var
    step: Var
    lane: Var
    expr: Expr
    strip_lanes: int
    unroll: int = 1
    outliers: Outliers | None = None


@dataclass(frozen=True)
class PackedContraction(TiledContraction):
    """A contraction that a micro-kernel computes from packed panels.

    `k` runs over the micro-kernel's steps, and `lhs` is the first element of a step's group. With a `chunk`,
    the kernel's sums are added to those in memory after that many steps. With `all_batches`, the epilogue
    reads a tile of every batch.
    """

    rhs: Panels
    kernel: MicroKernel
    tile: Tile
    blocking: Blocking
    problem: Problem
    chunk: int | None = None
    all_batches: bool = False

    @property
    def reads(self) -> list[Tensor]:
        outliers = self.rhs.outliers
        return [*super().reads, *((outliers.starts, outliers.steps, outliers.weights) if outliers else ())]

    def right_side(self) -> tuple[tuple[Var, ...], Expr]:
        return (self.rhs.panel, self.rhs.step, self.rhs.lane), self.rhs.expr

    def with_sides(self, lhs: Load, rhs: Expr) -> PackedContraction:
        return replace(self, lhs=lhs, rhs=replace(self.rhs, expr=rhs))

    def beside(self, lead: PackedContraction) -> PackedContraction | None:
        """This contraction in the loops of `lead`, if their tiles cover the same sums."""
        if (self.tile, self.sums.shape) != (lead.tile, lead.sums.shape):
            return None
        values = dict(zip((*self.loops, self.rhs.panel), (*lead.loops, lead.rhs.panel), strict=True))
        rhs = replace(self.rhs, panel=lead.rhs.panel, expr=substitute(self.rhs.expr, values))
        moved = replace(self, batch=lead.batch, row=lead.row, column=lead.column, blocking=lead.blocking)
        return replace(moved, lhs=substitute(self.lhs, values), rhs=rhs)

    @property
    def description(self) -> str:
        return f"{self.kernel.name} {self.tile.rows}x{self.tile.columns}"

    def explain(self) -> str:
        task = f"tasks of {self.blocking.tiles}x{self.blocking.panels} tiles"
        chunks = f", chunks of {self.chunk} steps" if self.chunk else ""
        return f"{self.description}, {task}{chunks}{', all batches' if self.all_batches else ''}"
