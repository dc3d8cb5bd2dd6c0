"""A tile of a block-scaled contraction: a block's integer sums are in registers, and the floats in memory."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from torch_mlir import ir

from quantir.backends.cpu.codegen.tile import TileEmitter
from quantir.backends.cpu.contractions.microkernels import BytePairs
from quantir.backends.cpu.contractions.packed import BlockScales
from quantir.loops.expr import F32, Expr
from quantir.loops.index import Index, index, substitute
from quantir.loops.tensors import Load


class BlockTileEmitter(TileEmitter):
    """Until the last block is done, the floats lie as a step's sums do, which spares each block a shuffle."""

    def compute(self, result: Load) -> None:
        emit, build, kernel = self._emit, self._emit.build, self._kernel
        scales, original, places = self._source.scales, self._packed.scales, self._places(result)
        assert scales and original and self._pass.rows % kernel.rows == 0
        steps = (self._inner.size // scales.block.size).estimate()
        narrow_steps = min(scales.narrow_steps, steps)
        for place in places:
            build.store(build.splat(build.constant(0, F32), kernel.lanes), place)
        # On Arm, to copy a register costs what it does to clear one. So the sums start from the correction.
        start_from = scales.correction if emit.target.has("neon") else None
        scales = replace(scales, correction=None) if start_from else scales
        with emit.loop(self._run):
            self._prefetch_weights([self._packed.rhs.expr, *original.of_weight], [self._run])
            for first in range(0, self._length, steps):
                start = index(self._run) * self._length + first
                sums = self._zeros()
                if start_from:
                    each = substitute(start_from, {scales.block: start // steps})
                    sums = [self._in_band(each, number // self._pass.vectors) for number in range(len(sums))]
                for step in range(0, steps, narrow_steps):
                    self._add_narrow(sums, start + step, narrow_steps)
                self._rescale(scales, start // steps, sums, places)
        if kernel.rows > 1:
            floats = [self._load(parts) for parts in self._by_band(places)]
            for register, place in zip(self._by_row(floats), places, strict=True):
                build.store(register, place)

    def _by_band(self, places: list[ir.Value]) -> list[list[ir.Value]]:
        """For each vector of sums, the places of its rows."""
        vectors, count = self._pass.vectors, self._pass.vectors * self._kernel.rows
        tops = range(0, len(places), count)
        return [places[top + vector : top + count : vectors] for top in tops for vector in range(vectors)]

    def _load(self, places: list[ir.Value]) -> ir.Value:
        build = self._emit.build
        return build.join([build.load(place, build.type(F32, self._kernel.lanes)) for place in places])

    def _in_band(self, expr: Expr, band: int) -> ir.Value:
        """`expr` for the row of each of a step's sums."""
        emit, build, kernel = self._emit, self._emit.build, self._kernel
        rows = self._rows[band * kernel.rows :][: kernel.rows]
        values = [emit.value(substitute(expr, {self._packed.row: index(row)})) for row in rows]
        if kernel.rows == 1:
            return build.splat(values[0], kernel.lanes)
        return build.shuffle(build.gather_lanes(values), (row for row, _ in kernel.places))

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
            count = total.type.shape[0] * total.type.element_type.width // (8 * target.vector_bytes)
            return build.join([build.pin(part, "w") for part in build.split(total, max(count, 1))])
        fits = target.has("sse2") and 4 * kernel.rows * kernel.lanes <= target.vector_bytes
        return build.pin(total) if fits else total

    def _rescale(
        self, scales: BlockScales, block: Index, sums: list[ir.Value], places: list[ir.Value]
    ) -> None:
        emit, build, kernel = self._emit, self._emit.build, self._kernel
        floats, multiply_add = build.type(F32, len(kernel.places)), partial(build.op, "llvm.intr.fmuladd")

        def across(expr: Expr) -> list[ir.Value]:
            with emit.lanes(kernel.lanes) as lane:
                at = substitute(expr, {scales.block: block})
                columns = (substitute(at, {scales.column: first + lane}) for first in self._first_columns)
                return [build.shuffle(emit.vector(x), (c for _, c in kernel.places)) for x in columns]

        def down(expr: Expr, band: int) -> ir.Value:
            return self._in_band(substitute(expr, {scales.block: block}), band)

        scale, zero_point, offset = (
            across(each) if each else [] for each in (scales.scale, scales.zero_point, scales.offset)
        )
        for number, (total, parts) in enumerate(zip(sums, self._by_band(places), strict=True)):
            band, vector = divmod(number, len(scale))
            if scales.correction:
                total = build.op("arith.addi", total, down(scales.correction, band))
            value = build.op("arith.sitofp", total, result=floats)
            if zero_point and scales.lhs_sum:
                negated = build.op("arith.negf", zero_point[vector])
                value = multiply_add(negated, down(scales.lhs_sum, band), value)
            value = build.op("arith.mulf", value, scale[vector])
            if offset and scales.lhs_sum:
                value = multiply_add(offset[vector], down(scales.lhs_sum, band), value)
            value = multiply_add(value, down(scales.lhs_scale, band), self._load(parts))
            for part, place in zip(build.split(value, kernel.rows), parts, strict=True):
                build.store(part, place)
