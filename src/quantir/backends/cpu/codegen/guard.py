"""Testing a tile's activations, to sort its steps into the three kinds of `contractions/guarded.py`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch_mlir import ir

from quantir.backends.cpu.codegen.emitter import Emitter
from quantir.backends.cpu.contractions.guarded import STEPS_PER_MASK, STEPS_PER_RUN, Guard
from quantir.backends.cpu.contractions.packed import PackedContraction
from quantir.loops.expr import F32, I8, I16, I32, I64, Expr, const, least
from quantir.loops.index import ZERO, Index, Indexable, Var, extent, index, substitute, unflatten
from quantir.loops.tensors import Load, Tensor

_STEPS = 2 * STEPS_PER_RUN
"""The steps that are tested at once, which make a byte of each mask."""

_PAIRS = 2 * _STEPS

_LARGEST_BOUND = 32760
"""A little under what 16 bits hold, for the rounding of the bound, which is computed in float32."""

_LARGEST_SQUARE = {False: 65534, True: 90**2}
"""Of a run's norm. The sum of squares saturates at 65535. Centered, a pair must add up to at most 127."""


@dataclass(frozen=True)
class SortedSteps:
    """Scratch for the tiles of a task: masks with a bit for each step, and the wide steps' activations."""

    packed: PackedContraction
    masks: Tensor
    widened: Tensor

    @staticmethod
    def provide(emit: Emitter, packed: PackedContraction) -> SortedSteps:
        words, tiles = extent(packed.k).ceil_div(STEPS_PER_MASK), packed.blocking.tiles
        codes = words * (STEPS_PER_MASK * packed.kernel.group * packed.tile.rows)
        scratch = Tensor((words * (2 * tiles),), I64), Tensor((codes * tiles,), I16)
        return SortedSteps(packed, *map(emit.provide, scratch))

    @property
    def words(self) -> Index:
        return extent(self.packed.k).ceil_div(STEPS_PER_MASK)

    def not_narrow(self, tile: Index, word: Index) -> Load:
        return self.masks[(tile * 2 * self.words + word,)]

    def not_plain(self, tile: Index, word: Index) -> Load:
        return self.masks[((tile * 2 + 1) * self.words + word,)]

    def pair(self, tile: Index, row: Indexable, step: Index, half: Indexable) -> Load:
        """The first and third activation of a wide step, or for `half` 1 the second and fourth."""
        line = (tile * self.packed.tile.rows + row) * 2 + half
        return self.widened[((line * self.words * STEPS_PER_MASK + step) * 2,)]


class StepSorter:
    """Sorts the steps of the `number`th tile of a task. Its vectors have a lane for each pair."""

    def __init__(self, emit: Emitter, steps: SortedSteps, first_row: Index, number: Index) -> None:
        self._emit, self._build, self._steps, self._packed = emit, emit.build, steps, steps.packed
        self._first_row, self._offset, self._number = first_row, Var(self._packed.tile.rows), number
        assert self._packed.rhs.guard
        self._guard: Guard = self._packed.rhs.guard

    def sort(self) -> None:
        emit, build, steps = self._emit, self._build, self._steps
        with emit.loop(block := Var(extent(self._packed.k).ceil_div(_STEPS))):
            narrow, plain = (
                build.offset(emit.address(mask(self._number, ZERO)), emit.value(index(block)))
                for mask in (steps.not_narrow, steps.not_plain)
            )
            failed = self._overflowing_runs(index(block))
            build.store(build.bitcast(failed, build.type(I8)), narrow)
            build.store(build.constant(0, I8), plain)
            with build.when(build.any(failed)), emit.scope():
                saturating = self._saturating_steps(index(block))
                build.store(build.bitcast(saturating, build.type(I8)), plain)
                with build.when(build.any(saturating)), emit.scope():
                    self._widen(index(block))

    def _overflowing_runs(self, block: Index) -> ir.Value:
        """For each step, whether its run might not fit 16 bits in some row."""
        build, centered = self._build, self._packed.zero_point is not None
        add = functools.partial(build.op, "llvm.intr.uadd.sat")

        def measure(row: Var) -> Iterator[ir.Value]:
            codes = self._codes(row, block)
            halves = self._halves(self._magnitudes(row, codes))
            yield self._over_runs(add, add(*(build.op("arith.muli", x, x) for x in halves)))
            if centered:
                pairs = build.op("arith.addi", *self._halves(codes, signed=True))
                yield build.op("math.absi", self._over_runs(functools.partial(build.op, "arith.addi"), pairs))

        square, *total = self._largest(measure, 1 + centered)
        bound = build.elementwise("arith.mulf", build.op("math.sqrt", self._as_float(square)), self._limit(0))
        if centered:
            offset = build.elementwise("arith.mulf", self._as_float(*total), self._limit(1))
            bound = build.op("arith.addf", bound, offset)
        overflows = build.compare("ogt", bound, build.constant(_LARGEST_BOUND, F32))
        return build.op("arith.ori", overflows, build.compare("sgt", square, _LARGEST_SQUARE[centered], I32))

    def _saturating_steps(self, block: Index) -> ir.Value:
        """For each step, whether a pair might saturate in some row, or a centered code has wrapped."""
        build = self._build

        def measure(row: Var) -> list[ir.Value]:
            halves = self._halves(self._magnitudes(row, self._codes(row, block)))
            return [build.op(name, *halves) for name in ("arith.addi", "arith.maxui")]

        total, code = self._largest(measure, 2)
        saturates = build.compare("ogt", self._as_float(total), self._limit(2))
        if self._packed.zero_point is None:
            return saturates
        return build.op("arith.ori", saturates, build.compare("sgt", code, 127, I32))

    def _widen(self, block: Index) -> None:
        emit, build = self._emit, self._build
        with self._each_row([]) as row:
            zero_point = self._zero_point(row)
            codes = build.elementwise("arith.addi", self._codes(row, block), emit.value(zero_point.to(I8)))
            for half, value in enumerate(self._halves(codes)):
                place = self._steps.pair(self._number, index(self._offset), block * _STEPS, half)
                build.store(build.elementwise("arith.subi", value, emit.value(zero_point.to(I16))), emit.address(place))

    @contextmanager
    def _each_row(self, state: list[ir.Value]) -> Iterator[Var]:
        emit, row = self._emit, Var(self._packed.row.size)
        with emit.loop(self._offset, state, stop=least(row.size - self._first_row, self._offset.size)):
            emit.bind(row, emit.value(self._first_row + self._offset))
            yield row

    def _codes(self, row: Var, block: Index) -> ir.Value:
        """Two runs. They may lie in different taps of a window, and an odd last one is read twice."""
        emit, packed = self._emit, self._packed

        def load(step: Index, count: int) -> ir.Value:
            first = substitute(packed.lhs, {**unflatten(step, packed.k), packed.row: row})
            return self._build.load(emit.address(first), self._build.type(I8, count * packed.kernel.group))

        if packed.k[-1].size % _STEPS is ZERO:
            return load(block * _STEPS, _STEPS)
        runs = (block * 2, least(block * 2 + 1, extent(packed.k) // STEPS_PER_RUN - 1))
        return self._build.join([load(run * STEPS_PER_RUN, STEPS_PER_RUN) for run in runs])

    def _zero_point(self, row: Var) -> Expr:
        return substitute(self._packed.zero_point or const(0, I32), {self._packed.row: row})

    def _magnitudes(self, row: Var, codes: ir.Value) -> ir.Value:
        """Adding the zero point gives back the unsigned code, and so undoes any wrap."""
        if self._packed.zero_point is None:
            return codes
        build, zero_point = self._build, self._emit.value(self._zero_point(row).to(I8))
        unsigned = build.elementwise("arith.addi", codes, zero_point)
        ends = (build.elementwise(name, unsigned, zero_point) for name in ("arith.maxui", "arith.minui"))
        return build.op("arith.subi", *ends)

    def _halves(self, codes: ir.Value, signed: bool = False) -> list[ir.Value]:
        return [self._build.byte_of_pairs(codes, half, signed) for half in (0, 1)]

    def _over_runs(self, add: Callable[[ir.Value, ir.Value], ir.Value], pairs: ir.Value) -> ir.Value:
        """Each lane gets the total of the four that share its 16-bit accumulator."""
        for apart in (2, 4):
            pairs = add(pairs, self._build.shuffle(pairs, (pair ^ apart for pair in range(_PAIRS))))
        return pairs

    def _largest(self, measure: Callable[[Var], Iterable[ir.Value]], count: int) -> list[ir.Value]:
        """For each of `count` measures and each step, the largest of its two lanes in any row, as an i32."""
        build = self._build
        largest = [build.splat(build.constant(0, I16), _PAIRS)] * count
        with self._each_row(largest) as row:
            largest[:] = [build.op("arith.maxui", *pair) for pair in zip(largest, measure(row), strict=True)]
        words = [build.bitcast(each, build.type(I32, _STEPS)) for each in largest]
        lows = (build.elementwise("arith.andi", each, build.constant(0xFFFF, I32)) for each in words)
        highs = (build.elementwise("arith.shrui", each, build.constant(16, I32)) for each in words)
        return [build.op("arith.maxsi", *pair) for pair in zip(lows, highs, strict=True)]

    def _as_float(self, value: ir.Value) -> ir.Value:
        return self._build.op("arith.sitofp", value, result=self._build.type(F32, _STEPS))

    def _limit(self, number: int) -> ir.Value:
        return self._emit.value(self._guard.limits[(number,)])
