"""A tile of a block-scaled contraction: a block's integer sums are in registers, and the floats in memory."""

from __future__ import annotations

from functools import partial

from torch_mlir import ir

from quantir.backends.cpu.codegen.tile import TileEmitter
from quantir.backends.cpu.contractions.microkernels import BytePairs
from quantir.backends.cpu.contractions.packed import BlockScales
from quantir.loops.expr import F32, Expr
from quantir.loops.index import Index, index, substitute
from quantir.loops.tensors import Load


class BlockTileEmitter(TileEmitter):
    def compute(self, result: Load) -> None:
        emit, build, lanes = self._emit, self._emit.build, self._kernel.lanes
        scales, original, places = self._source.scales, self._packed.scales, self._places(result)
        assert scales and original
        steps = (self._inner.size // scales.block.size).estimate()
        narrow_steps = min(scales.narrow_steps, steps)
        for place in places:
            build.store(build.splat(build.constant(0, F32), lanes), place)
        with emit.loop(self._run):
            self._prefetch_weights([self._packed.rhs.expr, *original.of_weight], [self._run])
            for first in range(0, self._length, steps):
                start = index(self._run) * self._length + first
                sums = self._zeros()
                for step in range(0, steps, narrow_steps):
                    self._add_narrow(sums, start + step, narrow_steps)
                self._rescale(scales, start // steps, self._by_row(sums), places)

    def _add_narrow(self, sums: list[ir.Value], first: Index, count: int) -> None:
        """Add up `count` steps in 16 bits, and widen them once."""
        build, kernel = self._emit.build, self._kernel
        operands = self._operands(self._rhs.expr, first, count)
        if not isinstance(pairs := kernel.step, BytePairs):
            for place, left, right in operands:
                sums[place] = self._in_order(kernel.step(build, kernel, sums[place], left, right))
            return
        words: dict[int, ir.Value] = {}
        for place, left, right in operands:
            product = pairs.multiply(build, kernel, left, right)
            words[place] = self._in_order(
                build.op("arith.addi", words[place], product) if place in words else product
            )
        sums[:] = [pairs.accumulate(build, total, words[place]) for place, total in enumerate(sums)]

    def _in_order(self, total: ir.Value) -> ir.Value:
        """LLVM would otherwise regroup the additions of a block, and run out of registers."""
        build, target, kernel = self._emit.build, self._emit.target, self._kernel
        if target.has("neon") and self._pass.rows > 1:
            return build.join([build.pin(part, "w") for part in build.split(total, kernel.rows)])
        fits = target.has("sse2") and 4 * kernel.rows * kernel.lanes <= target.vector_bytes
        return build.pin(total) if fits else total

    def _rescale(
        self, scales: BlockScales, block: Index, sums: list[ir.Value], places: list[ir.Value]
    ) -> None:
        emit, build, lanes = self._emit, self._emit.build, self._kernel.lanes
        floats, multiply_add = build.type(F32, lanes), partial(build.op, "llvm.intr.fmuladd")

        def across(expr: Expr) -> list[ir.Value]:
            with emit.lanes(lanes) as lane:
                at = substitute(expr, {scales.block: block})
                return [
                    emit.vector(substitute(at, {scales.column: first + lane}))
                    for first in self._first_columns
                ]

        def in_row(expr: Expr, number: int) -> ir.Value:
            at = {self._packed.row: index(self._rows[number]), scales.block: block}
            return build.splat(emit.value(substitute(expr, at)), lanes)

        scale, zero_point, offset = (
            across(each) if each else [] for each in (scales.scale, scales.zero_point, scales.offset)
        )
        for number, (total, place) in enumerate(zip(sums, places, strict=True)):
            row, vector = divmod(number, len(scale))
            if scales.correction:
                total = build.op("arith.addi", total, in_row(scales.correction, row))
            value = build.op("arith.sitofp", total, result=floats)
            if zero_point and scales.lhs_sum:
                negated = build.op("arith.negf", zero_point[vector])
                value = multiply_add(negated, in_row(scales.lhs_sum, row), value)
            value = build.op("arith.mulf", value, scale[vector])
            if offset and scales.lhs_sum:
                value = multiply_add(offset[vector], in_row(scales.lhs_sum, row), value)
            build.store(multiply_add(value, in_row(scales.lhs_scale, row), build.load(place, floats)), place)
