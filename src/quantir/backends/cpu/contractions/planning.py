"""Choosing how the CPU computes each contraction: with a micro-kernel, by Winograd's method, or in loops."""

from __future__ import annotations

import dataclasses
from collections.abc import Set
from functools import partial

from quantir.backends.cpu.contractions.block_scaled import BlockScaled, match_block_scaled
from quantir.backends.cpu.contractions.depthwise import dot_in_pairs, dot_in_words, suits_pairs, suits_words
from quantir.backends.cpu.contractions.encoding import Choice, choose_kernel, encode
from quantir.backends.cpu.contractions.guarded import after_sums
from quantir.backends.cpu.contractions.microkernels import U8, MicroKernel
from quantir.backends.cpu.contractions.packed import BlockScales, PackedContraction
from quantir.backends.cpu.contractions.packing import pack_blocks, pack_rhs
from quantir.backends.cpu.contractions.tiling import (
    FEW_ROWS,
    TILES_TO_WIDEN_FOR,
    Problem,
    choose_block_tile,
    choose_blocking,
    choose_tile,
)
from quantir.backends.cpu.contractions.widening import Scaled
from quantir.backends.cpu.contractions.winograd import Winograd, choose_winograd, winograd_stages
from quantir.backends.cpu.options import CpuOptions
from quantir.loops.contractions import Contraction, match_contraction, sum_over
from quantir.loops.expr import F32, I8, I16, I32, Expr, is_float
from quantir.loops.graph import Graph
from quantir.loops.index import ZERO, Index, Symbol, Var, extent, index, substitute, unflatten
from quantir.loops.tensors import Load, Tensor
from quantir.loops.transforms.planning import Planner, Report, plan_each, suits_tiles
from quantir.loops.transforms.staging import join_run
from quantir.runtime.targets import Target

_ASSUMED_ROWS = 96


def plan_contractions(graph: Graph, target: Target, options: CpuOptions, report: Report) -> Graph:
    return plan_each(graph, partial(_Planner, target, options, after_sums(graph)), report)


def _problem(contraction: Contraction, lhs: Load) -> Problem:
    """Dynamic sizes are taken to be small here, so that a small call still has tasks for every thread."""
    batch, rows = extent(contraction.batch), extent(contraction.rows)
    limit = rows.atom.limit if isinstance(rows.atom, Symbol) else None
    few = limit if limit and limit <= FEW_ROWS else None
    assumed = rows.static or few or max(rows.estimate(unknown=1), _ASSUMED_ROWS)
    outermost = next((position for position in lhs.indices if position.vars), ZERO)
    return Problem(
        batch.estimate(unknown=1),
        assumed,
        extent(contraction.columns).estimate(),
        extent(contraction.k).estimate(),
        lhs_bytes=max(lhs.tensor.bytes.estimate() * assumed // (batch * rows).estimate(), 1),
        interleaved=outermost.vars.isdisjoint(contraction.batch),
        few_rows=bool(few),
    )


def _flat_loops(contraction: Contraction) -> tuple[tuple[Var, Var, Var], dict[Var, Index]]:
    """One loop each over the batch, the rows and the columns; and the left side's loops in their terms."""
    batch, row, column = (
        Var(extent(loops)) for loops in (contraction.batch, contraction.rows, contraction.columns)
    )
    return (batch, row, column), {**unflatten(batch, contraction.batch), **unflatten(row, contraction.rows)}


class _Planner(Planner):
    untiled = "vector-loops"

    def __init__(self, target: Target, options: CpuOptions, summed: Set[Tensor]) -> None:
        super().__init__()
        self._target, self._options, self._summed = target, options, summed
        self._members: dict[int, Var] = {}  # So that equal sums are equal expressions, and share a stage.

    def contract(self, contraction: Contraction) -> tuple[Expr, str]:
        if not suits_tiles(contraction):
            return self._as_loops(contraction), self.untiled
        if blocks := match_block_scaled(contraction, self.stages, self._target):
            return self._as_blocks(contraction, blocks)
        choice = choose_kernel(contraction, self._target, self._summed)
        if choice is None:
            return self._as_loops(contraction), self.untiled
        if winograd := choose_winograd(contraction, choice.kernel, self._target):
            return self._as_winograd(winograd)
        return self._as_tiles(contraction, choice)

    def _runnable(self, kernel: MicroKernel) -> MicroKernel:
        return kernel.emulated() if self._options.emulate else kernel

    def _as_loops(self, contraction: Contraction) -> Expr:
        if suits_pairs(contraction, self._options.machine) and (
            lhs := encode(contraction.lhs, contraction.k, U8)
        ):
            total = dot_in_pairs(contraction, lhs.stored)
            if lhs.offset is None:
                return total
            return total - self._correction(contraction, lhs.offset, contraction.rhs)
        if suits_words(contraction, self._options.machine):
            loops = [*contraction.stack.axes, *contraction.k, *contraction.batch, *contraction.columns]
            weights = self._tabulate(loops, contraction.rhs.to(I16), contraction.node)
            return dot_in_words(contraction, weights)
        return self._in_loops(contraction)

    def _as_winograd(self, winograd: Winograd) -> tuple[Expr, str]:
        (padded, inputs, sums, outputs), total = winograd_stages(winograd)
        self._add(padded, inputs)
        name = self.plan(sums, match_contraction(sums, self.stages))
        self._add(outputs)
        return total, f"{name}, Winograd F({winograd.transform.outputs},3)"

    def _as_blocks(self, contraction: Contraction, blocks: BlockScaled) -> tuple[Expr, str]:
        kernel, target = self._runnable(blocks.kernel), self._target
        (k,), (loops, at) = contraction.k, _flat_loops(contraction)
        block, member = (
            Var(k.size // blocks.length),
            self._members.setdefault(blocks.length, Var(blocks.length)),
        )
        codes, _ = self._stage(blocks.codes, contraction, kernel.group)
        problem = _problem(contraction, codes)
        tile = choose_block_tile(blocks.kernel, target, problem)
        panels, column, weight = pack_blocks(contraction, blocks, loops[0], block, tile.columns, target)

        def staged(expr: Expr) -> Expr:
            return substitute(self._stage(expr, dataclasses.replace(contraction, k=(block,)), 1)[0], at)

        start = index(block) * blocks.length
        total = sum_over([member], substitute(codes, {k: start + member}).to(I32))
        scales = BlockScales(
            block,
            column,
            blocks.narrow_steps,
            weight.scale,
            weight.zero_point,
            weight.offset,
            lhs_scale=staged(substitute(blocks.scale, {k: start})),
            lhs_sum=staged(total.cast("sitofp", F32)) if weight.zero_point or weight.offset else None,
            correction=staged(total * -blocks.bias) if blocks.bias else None,
        )
        blocking = choose_blocking(kernel, tile, problem, target, self._options.threads, decodes=True)
        lhs = substitute(codes, {**at, k: index(panels.step) * kernel.group})
        sums = Tensor(tuple(var.size for var in loops), F32, contraction.node)
        packed = PackedContraction(
            sums, *loops, (panels.step,), lhs, panels, kernel, tile, blocking, problem, scales=scales
        )
        if blocks.matrix_kernel:
            packed = dataclasses.replace(packed, matrix_kernel=self._runnable(blocks.matrix_kernel))
        self.on_integers.add(packed.description)
        return self._sums(contraction, packed), packed.description

    def _as_tiles(self, contraction: Contraction, choice: Choice) -> tuple[Expr, str]:
        kernel, lhs, rhs = choice.kernel, choice.lhs, choice.rhs
        staged, joined = self._stage(lhs.stored, contraction, kernel.group)
        run, values, first = join_run(contraction, staged, joined)
        stored = dataclasses.replace(rhs, stored=substitute(rhs.stored, values))
        packed = self._pack(run, dataclasses.replace(choice, rhs=stored), first)
        total = self._sums(contraction, packed)
        if lhs.offset is not None:
            total -= self._correction(contraction, lhs.offset, contraction.rhs)
        if rhs.offset is not None:
            codes = staged.cast(kernel.lhs.extension, total.dtype)
            if lhs.zero_point is not None:
                codes = (staged + lhs.zero_point.to(I8)).cast("extui", total.dtype) - lhs.zero_point
            total -= self._correction(contraction, rhs.offset, codes)
        return total, packed.description

    def _pack(self, contraction: Contraction, choice: Choice, lhs: Load) -> PackedContraction:
        kernel, rhs = self._runnable(choice.kernel), choice.rhs.stored
        (batch, row, column), at = _flat_loops(contraction)
        *outer, inner = contraction.k
        groups = Var(inner.size.ceil_div(kernel.group))
        problem = _problem(contraction, lhs)
        tile = choose_tile(kernel, self._target, problem, self._options.threads, bool(Scaled.of(rhs)))
        panels, packing = pack_rhs(
            contraction, rhs, batch, [*outer, groups], tile.columns, kernel, self._target
        )
        self._add(*packing)
        # Scaling a block's sum rounds otherwise than scaling each code, so threads must have no say in this.
        is_short = tile.has_room_to_scale(self._target) and problem.rows < TILES_TO_WIDEN_FOR * tile.rows
        panels = panels if is_short or problem.few_rows else dataclasses.replace(panels, block=1)
        decodes = is_float(kernel.accumulator) and not isinstance(panels.expr, Load)
        blocking = choose_blocking(kernel, tile, problem, self._target, self._options.threads, decodes)
        first = substitute(lhs, {**at, inner: index(groups) * kernel.group})
        sums = Tensor((batch.size, row.size, column.size), contraction.lhs.dtype, contraction.node)
        k, zero_point = (*outer, groups), choice.lhs.zero_point
        packed = PackedContraction(
            sums, batch, row, column, k, first, panels, kernel, tile, blocking, problem, choice.chunk
        )
        if zero_point is None:
            return packed
        return dataclasses.replace(
            packed, zero_point=self._tabulate([row], substitute(zero_point, at), sums.node)
        )
