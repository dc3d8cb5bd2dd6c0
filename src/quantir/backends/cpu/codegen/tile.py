"""The innermost part of a contraction: one tile's sums, held in registers all along the summed axes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch_mlir import ir

from quantir.backends.cpu.codegen.emitter import Emitter
from quantir.backends.cpu.contractions.outliers import Outliers
from quantir.backends.cpu.contractions.packed import PackedContraction
from quantir.backends.cpu.contractions.tiling import stays_close
from quantir.backends.cpu.contractions.widening import Scaled
from quantir.loops.contractions import sum_over
from quantir.loops.expr import I64, Expr, index_of, is_float, least
from quantir.loops.index import ONE, ZERO, Index, Var, extent, flatten, index, substitute, unflatten
from quantir.loops.node import find
from quantir.loops.tensors import Constant, Load, tensors_read
from quantir.runtime.targets import CACHE_LINE

AHEAD = 4096
"""In bytes: about what memory delivers while one request is under way."""


@dataclass(frozen=True)
class Pass:
    """One run along K, for `rows` rows from `first_row` on, and `vectors` of a panel from `first_vector` on.

    It is the `number`th of the `count` passes that its task makes over the panel.
    """

    first_row: Index
    rows: int
    first_vector: Index
    vectors: int
    number: Index
    count: Index


class TileEmitter:
    """Emits one pass of `packed`. It takes the steps of `source`, whose weights may have been widened.

    A band is as many rows as one step takes. The sums are a list of vectors, band after band.
    """

    def __init__(
        self, emit: Emitter, packed: PackedContraction, source: PackedContraction, part: Pass
    ) -> None:
        self._emit, self._packed, self._source, self._pass = emit, packed, source, part
        rhs, kernel = self._rhs, self._kernel = source.rhs, source.kernel
        self._rows = [Var(packed.row.size) for _ in range(part.rows)]
        for offset, row in enumerate(self._rows):
            emit.bind(row, emit.value(least(part.first_row + offset, packed.row.size - 1)))
        self._first_columns = [
            (part.first_vector + each) * packed.kernel.lanes for each in range(part.vectors)
        ]
        self._bands = math.ceil(part.rows / kernel.rows)
        *self._outer, self._inner = source.k
        is_contiguous = source.lhs.indices[0].stride(self._inner) is index(kernel.group)
        self._per_load = math.gcd(kernel.steps_per_load, self._inner.size.static or 1) if is_contiguous else 1
        self._unroll = max(rhs.unroll if self._inner.size % rhs.unroll is ZERO else 1, self._per_load)
        self._block = rhs.block if rhs.block > 1 and self._inner.size % rhs.block is ZERO else 0
        self._length = max(self._unroll, self._block)
        self._run = Var(self._inner.size // self._length)

    def compute(self, result: Load) -> None:
        """Leave the sums in memory from `result` on, in rows as wide as a group of panels."""
        emit, build, lanes = self._emit, self._emit.build, self._kernel.lanes
        sums, places = self._zeros(), self._places(result)
        if self._packed.chunk is None:
            with emit.loops([*self._outer, self._run], sums):
                self._steps(sums)
            if self._rhs.outliers:
                self._extra_steps(self._rhs.outliers, sums)
            for register, place in zip(self._by_row(sums), places, strict=True):
                build.store(register, place)
            return

        wide, runs = build.type(result.dtype, lanes), max(self._packed.chunk // self._length, 1)
        for place in places:
            build.store(build.splat(build.constant(0, result.dtype), lanes), place)
        with emit.loops([*self._outer, chunk := Var(self._run.size.ceil_div(runs))]):
            first = index(chunk) * runs
            with emit.loop(self._run, sums, first, least(first + runs, self._run.size)):
                self._steps(sums)
            for register, place in zip(self._by_row(sums), places, strict=True):
                widened = (
                    register if register.type == wide else build.op("arith.extsi", register, result=wide)
                )
                add = "arith.addf" if is_float(result.dtype) else "arith.addi"
                build.store(build.op(add, build.load(place, wide), widened), place)

    def _places(self, result: Load) -> list[ir.Value]:
        emit, packed = self._emit, self._packed
        columns = range(0, self._pass.vectors * packed.kernel.lanes, packed.kernel.lanes)
        starts = (row * packed.width + column for row in range(len(self._rows)) for column in columns)
        return [emit.build.offset(emit.address(result), start, result.dtype) for start in starts]

    def _zeros(self) -> list[ir.Value]:
        build, kernel = self._emit.build, self._kernel
        zero = build.splat(build.constant(0, kernel.accumulator), kernel.rows * kernel.lanes)
        return [zero] * (self._bands * self._pass.vectors)

    def _by_row(self, sums: list[ir.Value]) -> list[ir.Value]:
        """`sums` as vectors that each lie in one row."""
        kernel, vectors = self._kernel, self._pass.vectors
        if kernel.rows == 1:
            return sums
        return [
            self._emit.build.shuffle(total, (i for i, (r, _) in enumerate(kernel.places) if r == within))
            for band, within in (divmod(row, kernel.rows) for row in range(self._pass.rows))
            for total in sums[band * vectors : (band + 1) * vectors]
        ]

    def _steps(self, sums: list[ir.Value]) -> None:
        """Add one run of steps to `sums`."""
        first, loops = index(self._run) * self._length, [*self._outer, self._run]
        if self._block and (scaled := Scaled.of(self._rhs.expr)):
            self._add_blocks(sums, scaled, first)
        else:
            self._prefetch_weights([self._rhs.expr], loops)
            self._add_steps(sums, self._rhs.expr, first, self._length)

    def _add_blocks(self, sums: list[ir.Value], scaled: Scaled, first: Index) -> None:
        """Sum the products of a block's codes, and apply its parameters to that sum:

        sum(x * ((code - zero_point) * scale + offset))
            = (sum(x * code) - zero_point * sum(x)) * scale + offset * sum(x)
        """
        emit, kernel, block = self._emit, self._kernel, self._block
        count, loops = min(block, self._unroll), [*self._outer, self._run]
        word, member = Var(block // count), Var(block)
        self._prefetch_weights(scaled.parameters, loops)
        for start in (first + offset for offset in range(0, self._length, block)):
            partial = self._zeros()
            with emit.loop(word, partial):
                if start is first:
                    self._prefetch_weights([scaled.codes], [*loops, word])
                self._add_steps(partial, scaled.codes, start + index(word) * count, count)

            totals = (sum_over([member], term) for term in self._lhs({self._inner: start + member}))
            spread = [total for total in totals for _ in range(self._pass.vectors)]
            if scaled.zero_point:
                negated = (emit.build.splat(emit.value(total * -1), kernel.lanes) for total in spread)
                self._add_products(partial, negated, self._at(scaled.zero_point, start))
            self._add_products(sums, partial, self._at(scaled.scale, start))
            if scaled.offset:
                plain = (emit.build.splat(emit.value(total), kernel.lanes) for total in spread)
                self._add_products(sums, plain, self._at(scaled.offset, start))

    def _add_products(self, sums: list[ir.Value], factors: Iterable[ir.Value], parameter: Expr) -> None:
        kernel = self._kernel
        terms = zip(sums, factors, self._vectors(parameter) * len(self._rows), strict=True)
        sums[:] = [kernel.step(self._emit.build, kernel, *term) for term in terms]

    def _add_steps(self, sums: list[ir.Value], weights: Expr, first: Index, count: int) -> None:
        kernel = self._kernel
        for place, left, right in self._operands(weights, first, count):
            sums[place] = kernel.step(self._emit.build, kernel, sums[place], left, right)

    def _operands(self, weights: Expr, first: Index, count: int) -> Iterator[tuple[int, ir.Value, ir.Value]]:
        """For `count` steps, the place of each sum and the two vectors that are multiplied for it."""
        kernel = self._kernel
        # A lone row fills half of a matrix operand as it is loaded, with no shuffle.
        per_load = math.gcd(self._per_load, count) if self._pass.rows >= kernel.rows else 1
        for start in (first + offset for offset in range(0, count, per_load)):
            lefts = self._left_operands(start, per_load)
            for step in (start + member for member in range(per_load)):
                right = self._vectors(self._at(weights, step))
                for band, left in enumerate(itertools.islice(lefts, self._bands)):
                    for place, vector in enumerate(right, band * len(right)):
                        yield place, left, vector

    def _left_operands(self, first: Index, count: int) -> Iterator[ir.Value]:
        """Those of each band, for one step after another. Each row's `count` groups take one load."""
        emit, build, kernel = self._emit, self._emit.build, self._kernel
        elements, dtype = self._lhs({self._inner: first}), kernel.lhs.dtype
        if count == kernel.rows == 1:
            yield from map(self._broadcast_group, elements)
            return
        group = np.dtype(f"i{kernel.group * dtype.itemsize}") if kernel.group > 1 else dtype
        rows = [build.load(emit.address(element), build.type(group, count)) for element in elements]
        rows += [build.splat(build.constant(0, group), count) for _ in range(-len(rows) % kernel.rows)]
        bands = [build.join(rows[top : top + kernel.rows]) for top in range(0, len(rows), kernel.rows)]
        for member, band in itertools.product(range(count), bands):
            picked = range(member, kernel.rows * count, count) if kernel.rows > 1 else [member] * kernel.lanes
            yield build.bitcast(build.shuffle(band, picked), build.type(dtype, len(picked) * kernel.group))

    def _at(self, weights: Expr, step: Index) -> Expr:
        """For that step of the innermost loop."""
        return substitute(weights, {self._rhs.step: substitute(flatten(self._source.k), {self._inner: step})})

    def _extra_steps(self, outliers: Outliers, sums: list[ir.Value]) -> None:
        """Add the weights that were taken out of the panel, one column of the tile's vectors at a time."""
        emit, packed, kernel = self._emit, self._packed, self._kernel
        vectors, width = packed.tile.vectors, kernel.lanes * kernel.group
        in_batch = (outliers.starts.size - 1) // (packed.batch.size * self._rhs.slices)
        step = Var(extent(packed.k))
        entry = Var(extent([packed.batch, self._rhs.panel, step]) * vectors * self._rhs.slices)
        lhs = self._lhs(unflatten(step, packed.k))
        for vector in range(vectors):
            number = in_batch * self._rhs.batch + least(
                index(self._rhs.panel) * vectors + vector, in_batch - 1
            )
            start, stop = (index_of(outliers.starts[(number + end,)].to(I64)) for end in (0, 1))
            column = sums[vector::vectors]
            with emit.loop(entry, column, start, stop):
                emit.bind(step, emit.value(outliers.steps[(entry,)].to(I64)))
                emit.build.prefetch(emit.address(outliers.weights[(index(entry) * width + AHEAD,)]), level=2)
                with emit.lanes(width) as lane:
                    right = emit.vector(outliers.weights[(index(entry) * width + lane,)])
                for r, load in enumerate(lhs):
                    left = self._broadcast_group(load)
                    column[r] = kernel.step(emit.build, kernel, column[r], left, right)
            sums[vector::vectors] = column

    def _lhs(self, at: Mapping[Var, Index]) -> list[Load]:
        """The first element of the step `at`, in each row."""
        return [substitute(self._source.lhs, {**at, self._packed.row: row}) for row in self._rows]

    def _vectors(self, expr: Expr) -> list[ir.Value]:
        """`expr` across the columns of this pass."""
        kernel = self._kernel
        with self._emit.lanes(kernel.lanes * kernel.group) as lane:
            places = (first * kernel.group + lane for first in self._first_columns)
            return [self._emit.vector(substitute(expr, {self._rhs.lane: at})) for at in places]

    def _broadcast_group(self, first: Load) -> ir.Value:
        emit, build, kernel = self._emit, self._emit.build, self._kernel
        if kernel.group == 1:
            return build.splat(emit.value(first), kernel.lanes)
        return build.broadcast_word(emit.address(first), kernel.lanes, first.dtype)

    def _prefetch_weights(self, parts: Sequence[Expr], loops: Sequence[Var]) -> None:
        """Each pass over a panel fetches its share of the matching panel of the next group.

        For a lone pass, a panel that is large beside the cache or the whole weight is too far to look ahead.
        It then fetches ahead of itself in each strip.
        """
        emit, packed, rhs = self._emit, self._packed, self._packed.rhs
        passes, iterations = self._pass.count, extent(loops).estimate()
        iteration, is_shared = self._pass.number * iterations + flatten(loops), passes is not ONE
        strips = math.ceil(rhs.lane.size.estimate() / rhs.strip_lanes)
        along_k = {rhs.step, *([packed.scales.block] if packed.scales else [])}
        for weights in tensors_read(*(load for load in find(Load, *parts) if load.vars & along_k)):
            size = weights.bytes.estimate() // rhs.slices
            is_strips = isinstance(weights, Constant) and len(weights.shape) > 1
            if not is_strips or (is_shared and stays_close(size, emit.target)):
                continue
            batches, in_batch = (count.estimate() for count in weights.shape[:2])
            strip_bytes = weights.bytes.estimate() // (batches * in_batch)
            first = rhs.batch * in_batch + rhs.lane.size * rhs.panel // rhs.strip_lanes
            if is_shared or strips * strip_bytes <= min(emit.target.l2_bytes, size) // 8:
                whole = math.ceil(strips * strip_bytes / iterations)
                # If the passes are more than the fewest there can be, what they fetch overlaps.
                share, stride = (
                    index(whole).ceil_div(passes),
                    math.ceil(whole / (passes.static or packed.tile.parts)),
                )
                starts = [(first + strips * packed.blocking.group) * strip_bytes + iteration * share]
            else:  # Past the end of a strip, it goes on in the matching one of the next panel.
                stride = math.ceil(strip_bytes / iterations)
                along = iteration * stride + AHEAD // strips
                jump = along // strip_bytes * (strips - 1)
                starts = [(first + jump + strip) * strip_bytes + along for strip in range(strips)]
            for start, line in itertools.product(starts, range(0, stride, CACHE_LINE)):
                ahead = emit.value(start + line)
                emit.build.prefetch(emit.build.offset(emit.frame.value(weights), ahead), level=2)
