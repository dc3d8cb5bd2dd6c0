"""A contraction in the one form that the tiled loop nest computes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

from quantir.backends.cpu.contractions.code_functions import as_codes
from quantir.backends.cpu.contractions.guarded import WeightBounds
from quantir.backends.cpu.contractions.microkernels import MicroKernel
from quantir.backends.cpu.contractions.outliers import Outliers
from quantir.backends.cpu.contractions.tiling import (
    TILES_TO_WIDEN_FOR,
    WIDEST_GROUP,
    Blocking,
    Problem,
    Tile,
    choose_blocking,
)
from quantir.loops.expr import Expr, index_of, value_of
from quantir.loops.index import ONE, Index, Var, delinearize, index, substitute
from quantir.loops.nests import TiledContraction
from quantir.loops.node import rewrite
from quantir.loops.tensors import Load, Tensor, tensors_read
from quantir.runtime.targets import Target


@dataclass(frozen=True)
class Panels:
    """A contraction's right side, in the order in which a tile reads it.

    `expr` is the element at `lane` of the operand for `step` along the summed axis, in one `panel` of
    columns. It reads packed tensors, whose strips hold `strip_lanes` elements for each step, and may widen
    what it reads. Runs of `unroll` steps share the words that they read, and runs of `block` steps a
    scale and an offset.

    The packed tensors hold the batches of each of a stack's `slices`. `batch` numbers the one to read.
    """

    panel: Var
    step: Var
    lane: Var
    expr: Expr
    strip_lanes: int
    batch: Index
    slices: int = 1
    unroll: int = 1
    outliers: Outliers | None = None
    guard: WeightBounds | None = None
    block: int = 1


@dataclass(frozen=True)
class BlockScales:
    """What makes floats of the integer sums of each `block`. See `block_scaled.py`.

    A `column` of a panel has a `scale`, and perhaps a `zero_point` and an `offset`, which multiply a row's
    `lhs_sum`. A row has an `lhs_scale`, and an integer `correction` for the bias of the weight's codes.
    Runs of `narrow_steps` add up in 16 bits.
    """

    block: Var
    column: Var
    narrow_steps: int
    scale: Expr
    zero_point: Expr | None
    offset: Expr | None
    lhs_scale: Expr
    lhs_sum: Expr | None
    correction: Expr | None

    @property
    def of_weight(self) -> list[Expr]:
        return [each for each in (self.scale, self.zero_point, self.offset) if each]

    @property
    def expressions(self) -> dict[str, Expr]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Expr)}

    def map(self, change: Callable[[Expr], Expr]) -> BlockScales:
        changed: dict[str, Any] = {name: change(value) for name, value in self.expressions.items()}
        return replace(self, **changed)


@dataclass(frozen=True)
class PackedContraction(TiledContraction):
    """A contraction that a micro-kernel computes from packed panels.

    `k` runs over the micro-kernel's steps, and `lhs` is the first element of a step's group. With a `chunk`,
    the kernel's sums are added to those in memory after that many steps. A centered left side has a
    `zero_point`, for each row. With `scales`, the kernel's sums are those of a block. A
    `matrix_kernel` takes the place of `kernel` on widened panels, which are regrouped for it.
    """

    rhs: Panels
    kernel: MicroKernel
    tile: Tile
    blocking: Blocking
    problem: Problem
    chunk: int | None = None
    zero_point: Expr | None = None
    scales: BlockScales | None = None
    matrix_kernel: MicroKernel | None = None

    @property
    def reads(self) -> list[Tensor]:
        tables = [
            table for each in (self.rhs.outliers, self.rhs.guard) if each for table in vars(each).values()
        ]
        parameters = [self.zero_point, *(self.scales.expressions.values() if self.scales else ())]
        return [*super().reads, *filter(None, tables), *tensors_read(*filter(None, parameters))]

    @property
    def width(self) -> int:
        """The columns of a group of panels."""
        return self.blocking.group * self.tile.columns

    @property
    def pitch(self) -> int:
        """From one row of a tile's sums to the next. Guarded kernels agree on it, to share their code."""
        return WIDEST_GROUP if self.rhs.guard else self.width

    @property
    def widens_panels(self) -> bool:
        """Whether a task widens its panels into scratch, since enough tiles will read them."""
        is_shared = self.blocking.tiles >= TILES_TO_WIDEN_FOR and not self.problem.few_rows
        is_narrow = bool(self.scales) or not isinstance(self.rhs.expr, Load)
        return is_shared and is_narrow and not self.all_batches and self.rhs.block == 1

    def right_side(self) -> tuple[tuple[Var, ...], Expr]:
        return (self.rhs.panel, self.rhs.step, self.rhs.lane), self.rhs.expr

    def weight_parts(self, column: Var, place: Var) -> list[Expr]:
        rhs, scales, group = self.rhs, self.scales, self.kernel.group
        depth = rhs.step.size * group
        if self.batch.size is not ONE or rhs.slices > 1 or len(self.k) > 1 or depth.static is None:
            return []
        k, (panel, within) = (
            depth // place.size * place,
            delinearize(column, [rhs.panel.size, index(self.tile.columns)]),
        )
        at = {rhs.panel: panel, rhs.step: k // group, rhs.lane: within * group + k % group}
        at |= {scales.block: k // (depth // scales.block.size), scales.column: within} if scales else {}
        parts = [rhs.expr, *(scales.of_weight if scales else ())]
        return [rewrite(substitute(part, at), as_codes) for part in parts]

    def map(self, change: Callable[[Expr], Expr]) -> PackedContraction:
        batch = index_of(change(value_of(self.rhs.batch)))
        lhs, rhs = cast(Load, change(self.lhs)), replace(self.rhs, expr=change(self.rhs.expr), batch=batch)
        zero_point, scales = (
            self.zero_point and change(self.zero_point),
            self.scales and self.scales.map(change),
        )
        return replace(self, lhs=lhs, rhs=rhs, zero_point=zero_point, scales=scales)

    def beside(self, lead: PackedContraction) -> PackedContraction | None:
        if (self.tile, self.sums.shape) != (lead.tile, lead.sums.shape):
            return None
        values = dict(zip((*self.loops, self.rhs.panel), (*lead.loops, lead.rhs.panel), strict=True))
        moved = self.map(lambda expr: substitute(expr, values))
        moved = replace(moved, batch=lead.batch, row=lead.row, column=lead.column, blocking=lead.blocking)
        return replace(moved, rhs=replace(moved.rhs, panel=lead.rhs.panel))

    def for_all_batches(self, target: Target, threads: int) -> PackedContraction:
        blocking = choose_blocking(self.kernel, self.tile, self.problem.batches_joined(), target, threads)
        return replace(self, blocking=blocking, all_batches=True)

    @property
    def description(self) -> str:
        kernel = self.matrix_kernel if self.matrix_kernel and self.widens_panels else self.kernel
        return f"{kernel.name} {self.tile.rows}x{self.tile.columns}"

    def explain(self) -> str:
        task = f"tasks of {self.blocking.tiles}x{self.blocking.panels} tiles"
        task += f" in groups of {self.blocking.group}" if self.blocking.group > 1 else ""
        chunks = f", chunks of {self.chunk} steps" if self.chunk else ""
        chunks += f", {self.scales.block.size} blocks" if self.scales else ""
        return f"{self.description}, {task}{chunks}{', all batches' if self.all_batches else ''}"
