"""Testing a tile's activations, to sort its steps into narrow, plain and wide ones.

The vectors here have a 16-bit lane for each pair of activations in a block of steps.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack

from torch_mlir import ir

from quantir.backends.cpu.codegen.emitter import Emitter
from quantir.backends.cpu.codegen.frame import Argument
from quantir.backends.cpu.codegen.guarded.parameters import STEPS_PER_BLOCK, TileSubroutine, mask_words
from quantir.backends.cpu.contractions.guarded import STEPS_PER_MASK, STEPS_PER_RUN, Limit
from quantir.backends.cpu.contractions.tiling import MOST_ROWS
from quantir.loops.expr import F32, I8, I16, I32, DType, Reduce, apply, const, least, value_of
from quantir.loops.index import Index, Symbol, Var, index
from quantir.loops.tensors import Tensor

_LIMITS = Tensor((), F32)
_ZERO_POINTS = [Symbol("zero_point") for _ in range(MOST_ROWS)]

_LARGEST_BOUND = 32760
"""A little under what 16 bits hold, for the rounding of the bound, which is computed in float32."""

_SAFE_SQUARE = {False: 180**2, True: 90**2}
"""Within this squared norm no pair adds up to more than 255, or 127 if centered, and so none saturates."""

_LARGEST_SQUARE = {False: 65534, True: _SAFE_SQUARE[True]}
"""Of a narrow run. The sum of squares saturates at 65535, and the centered bound ignores pairs."""

_SATURATING = "llvm.intr.uadd.sat"


class SortSteps(TileSubroutine):
    @property
    def parameters(self) -> list[Argument]:
        return [*super().parameters, _LIMITS, *_ZERO_POINTS[: self.rows * self.kernel.lhs.centered]]

    def emit(self, emit: Emitter) -> None:
        self._sort(emit)
        if not self.kernel.lhs.centered:
            return
        word = Var(mask_words(self.steps))
        wide = apply("math.ctpop", self.within(word, self.masks(word)[-1])).cast("sitofp", F32)
        are_many = Reduce("arith.addf", (word,), wide, wide.like(0)).compare(
            "ogt", _LIMITS[(Limit.WIDE_STEPS,)]
        )
        emit.store(self.is_uncentered, are_many.cast("extui", I32))
        with emit.when(are_many):
            self._uncenter(emit)

    def _uncenter(self, emit: Emitter) -> None:
        with emit.loop(number := Var(self.steps.ceil_div(STEPS_PER_BLOCK))):
            _Block(self, emit, index(number)).uncenter()
        k = Var(self.steps * self.kernel.group)
        for row in range(self.rows):
            zero_point, (term, factor) = value_of(_ZERO_POINTS[row]).to(I32), self.corrections(row)
            total = Reduce("arith.addi", (k,), self.uncentered(row, k).cast("extui", I32), const(0, I32))
            emit.store(term, (total - zero_point * value_of(k.size).to(I32)) * 128)
            emit.store(factor, zero_point)

    def _sort(self, emit: Emitter) -> None:
        build, blocks = emit.build, STEPS_PER_MASK // STEPS_PER_BLOCK
        with emit.loop(number := Var(self.steps.ceil_div(STEPS_PER_BLOCK))), ExitStack() as failing:
            block, byte = _Block(self, emit, index(number)), emit.value(index(number) % blocks)
            places = [build.offset(emit.address(mask), byte) for mask in self.masks(index(number) // blocks)]
            for place in places[1:]:
                build.store(build.constant(0, I8), place)

            def record(steps: ir.Value, further: ir.Value) -> None:
                """All that follows is only for a block with a step that needs a `further` look."""
                build.store(build.bitcast(steps, build.type(I8)), places.pop(0))
                failing.enter_context(build.when(build.any(further)))

            measures = block.measure_runs()
            for test, length in enumerate(self.run_lengths):
                overflows, square = block.overflowing(test, *measures[length])
                is_last = length == STEPS_PER_RUN
                record(
                    overflows,
                    build.op("arith.andi", overflows, block.has_large_pair(square)) if is_last else overflows,
                )
            record(saturates := block.saturating(), saturates)
            block.widen()


class _Block:
    def __init__(self, tile: SortSteps, emit: Emitter, number: Index) -> None:
        self._tile, self._emit, self._build, self._number = tile, emit, emit.build, number
        self._rows, self._centered = range(tile.rows), tile.kernel.lhs.centered

    def measure_runs(self) -> dict[int, list[ir.Value]]:
        """For each length of run, the largest squared norm in any row, and if centered the largest total."""
        build, measures = self._build, defaultdict[int, list[ir.Value]](list)
        for combiner, pairs in self._pairs():
            for apart in (2 << bit for bit in range(self._tile.run_lengths[0].bit_length() - 1)):
                others = [pair ^ apart for pair in range(2 * STEPS_PER_BLOCK)]
                pairs = [build.op(combiner, row, build.shuffle(row, others)) for row in pairs]
                sizes = pairs if combiner == _SATURATING else [build.op("math.absi", row) for row in pairs]
                measures[apart].append(functools.reduce(functools.partial(build.op, "arith.maxui"), sizes))
        return measures

    def _pairs(self) -> Iterator[tuple[str, list[ir.Value]]]:
        """How to add up each measure, and its value for the pairs of each row."""
        build = self._build
        halves = [self._halves(self._magnitudes(row)) for row in self._rows]
        yield (
            _SATURATING,
            [build.op(_SATURATING, *(build.op("arith.muli", x, x) for x in row)) for row in halves],
        )
        if self._centered:
            signed = (self._halves(self._codes(row), signed=True) for row in self._rows)
            yield "arith.addi", [build.op("arith.addi", *row) for row in signed]

    def overflowing(
        self, test: int, squares: ir.Value, totals: ir.Value | None = None
    ) -> tuple[ir.Value, ir.Value]:
        """For each step, whether its run might not fit 16 bits, and the run's squared norm."""
        build, square = self._build, self._largest([squares])
        bound = build.elementwise(
            "arith.mulf", build.op("math.sqrt", self._as_float(square)), self._limit(Limit.NORM + test)
        )
        if totals is not None:
            offset = build.elementwise(
                "arith.mulf", self._as_float(self._largest([totals])), self._limit(Limit.CENTER)
            )
            bound = build.op("arith.addf", bound, offset)
        overflows = build.compare("ogt", bound, build.constant(_LARGEST_BOUND, F32))
        is_large = build.compare("sgt", square, _LARGEST_SQUARE[self._centered], I32)
        return build.op("arith.ori", overflows, is_large), square

    def has_large_pair(self, square: ir.Value) -> ir.Value:
        """Whether a run of this squared norm could hold a pair that saturates."""
        return self._build.compare("sgt", square, _SAFE_SQUARE[self._centered], I32)

    def saturating(self) -> ir.Value:
        """For each step, whether a pair might saturate in some row, or a centered code has wrapped.

        Against unsigned weights, centered codes of opposite signs cancel.
        """
        build = self._build
        signed = (self._halves(self._codes(row), self._centered) for row in self._rows)
        total = self._largest(build.op("math.absi", build.op("arith.addi", *pair)) for pair in signed)
        saturates = build.compare("ogt", self._as_float(total), self._limit(Limit.PAIR))
        if not self._centered:
            return saturates
        halves = [self._halves(self._magnitudes(row)) for row in self._rows]
        wraps = build.compare("sgt", self._largest(half for pair in halves for half in pair), 127, I32)
        return build.op("arith.ori", saturates, wraps)

    def widen(self) -> None:
        for row in self._rows:
            halves, zero_point = self._halves(self._unsigned(row)), self._zero_point(row, I16)
            self._store_halves(row, [self._build.elementwise("arith.subi", x, zero_point) for x in halves])

    def uncenter(self) -> None:
        first = self._number * (STEPS_PER_BLOCK * self._tile.kernel.group)
        for row in self._rows:
            self._build.store(
                codes := self._unsigned(row), self._emit.address(self._tile.uncentered(row, first))
            )
            self._store_halves(row, self._halves(codes))

    def _store_halves(self, row: int, halves: Iterable[ir.Value]) -> None:
        for half, codes in enumerate(halves):
            place = self._tile.widened(row, self._number * STEPS_PER_BLOCK, half)
            self._build.store(codes, self._emit.address(place))

    def _codes(self, row: int) -> ir.Value:
        """Of two runs. An odd last one is read twice."""
        build, tile, first = self._build, self._tile, self._number * 2
        runs = (first, least(first + 1, tile.steps // STEPS_PER_RUN - 1))
        starts = [tile.start_of(self._emit, row, run) for run in runs]
        if runs[1] is first + 1 and not tile.windows:
            return build.load(starts[0], build.type(I8, STEPS_PER_BLOCK * tile.kernel.group))
        return build.join(
            [build.load(start, build.type(I8, STEPS_PER_RUN * tile.kernel.group)) for start in starts]
        )

    def _zero_point(self, row: int, dtype: DType) -> ir.Value:
        return self._emit.value(value_of(_ZERO_POINTS[row] if self._centered else 0).to(dtype))

    def _unsigned(self, row: int) -> ir.Value:
        """Adding the zero point gives back the unsigned codes, and so undoes any wrap."""
        return self._build.elementwise("arith.addi", self._codes(row), self._zero_point(row, I8))

    def _magnitudes(self, row: int) -> ir.Value:
        build, unsigned, zero_point = self._build, self._unsigned(row), self._zero_point(row, I8)
        ends = (build.elementwise(name, unsigned, zero_point) for name in ("arith.maxui", "arith.minui"))
        return build.op("arith.subi", *ends)

    def _halves(self, codes: ir.Value, signed: bool = False) -> list[ir.Value]:
        return [self._build.byte_of_pairs(codes, half, signed) for half in (0, 1)]

    def _largest(self, rows: Iterable[ir.Value]) -> ir.Value:
        """For each step, the largest of its two lanes in any of `rows`, as an i32."""
        build = self._build
        largest = functools.reduce(functools.partial(build.op, "arith.maxui"), rows)
        lanes = build.bitcast(largest, build.type(I32, STEPS_PER_BLOCK))
        low = build.elementwise("arith.andi", lanes, build.constant(0xFFFF, I32))
        return build.op("arith.maxsi", low, build.elementwise("arith.shrui", lanes, build.constant(16, I32)))

    def _as_float(self, value: ir.Value) -> ir.Value:
        return self._build.op("arith.sitofp", value, result=self._build.type(F32, STEPS_PER_BLOCK))

    def _limit(self, number: int) -> ir.Value:
        return self._emit.value(_LIMITS[(number,)])
