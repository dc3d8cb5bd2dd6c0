"""A tile that takes its narrow, plain and wide steps in turn. `contractions/guarded.py` has the idea."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from torch_mlir import ir

from quantir.backends.cpu.codegen.emitter import Emitter
from quantir.backends.cpu.codegen.guard import SortedSteps
from quantir.backends.cpu.codegen.tile import TileEmitter
from quantir.backends.cpu.contractions.guarded import STEPS_PER_MASK, STEPS_PER_RUN
from quantir.backends.cpu.contractions.microkernels import BytePairs
from quantir.backends.cpu.contractions.packed import PackedContraction, Panels
from quantir.loops.expr import I8, I32, I64, Expr, apply, at_least, const, least, select
from quantir.loops.index import Index, Var, extent, index, substitute, unflatten
from quantir.loops.tensors import Load

_FIRST_OF_RUNS = int("1".zfill(STEPS_PER_RUN) * (STEPS_PER_MASK // STEPS_PER_RUN), 2)


def _without(mask: Expr, other: Expr) -> Expr:
    return mask & apply("arith.xori", other, other.like(-1))


class GuardedTileEmitter(TileEmitter):
    """It follows the masks that `guard.py` has left in `steps`."""

    def __init__(
        self,
        emit: Emitter,
        packed: PackedContraction,
        rhs: Panels,
        first_row: Index,
        number: Index,
        steps: SortedSteps,
        rows: int = 0,
    ) -> None:
        super().__init__(emit, packed, rhs, first_row, number, rows)
        assert isinstance(packed.kernel.step, BytePairs)
        self._sorted, self._pairs = steps, packed.kernel.step

    def compute(self, result: Load) -> None:
        sums, places = self._zeros(), self._places(result)
        self._plain_steps(sums)
        self._wide_steps(sums)
        for register, place in zip(sums, places, strict=True):
            self._emit.build.store(register, place)
        self._narrow_runs(places, sums[0].type)

    def _narrow_runs(self, places: Sequence[ir.Value], sum_type: ir.Type) -> None:
        """The registers hold a run's 16-bit sums, so the 32-bit ones stay in memory."""
        build, packed = self._emit.build, self._packed

        def narrow(word: Index) -> Expr:
            return _without(const(_FIRST_OF_RUNS, I64), self._sorted.not_narrow(self._number, word))

        with self._each(narrow, [], STEPS_PER_RUN) as run:
            self._prefetch_weights([run])
            totals: dict[int, ir.Value] = {}
            for member, place, left, right in self._operands(index(run) * STEPS_PER_RUN, STEPS_PER_RUN):
                pairs = self._pairs.multiply(build, packed.kernel, left, right)
                totals[place] = self._in_order(
                    build.op("arith.addi", totals[place], pairs) if member else pairs
                )
            for place, pairs in zip(places, totals.values(), strict=True):
                build.store(self._pairs.accumulate(build, build.load(place, sum_type), pairs), place)

    def _plain_steps(self, sums: list[ir.Value]) -> None:
        def plain(word: Index) -> Expr:
            return _without(self._sorted.not_narrow(self._number, word), self._wide(word))

        kernel = self._packed.kernel
        with self._each(plain, sums) as step:
            self._prefetch_weights([step])
            for _, place, left, right in self._operands(index(step), 1):
                sums[place] = self._in_order(kernel.step(self._emit.build, kernel, sums[place], left, right))

    def _wide_steps(self, sums: list[ir.Value]) -> None:
        build, kernel = self._emit.build, self._packed.kernel
        with self._each(self._wide, sums) as step:
            self._prefetch_weights([step])
            for half in (0, 1):
                weights = self._vectors(substitute(self._rhs.expr, {self._rhs.step: step}))
                signed = kernel.rhs.extension == "extsi"
                right = [self._in_order(build.byte_of_pairs(vector, half, signed)) for vector in weights]
                for r in range(len(self._rows)):
                    left = self._broadcast_group(self._sorted.pair(self._number, r, index(step), half))
                    for place, vector in enumerate(right, r * len(right)):
                        sums[place] = self._in_order(self._pairs.accumulate(build, sums[place], left, vector))

    def _wide(self, word: Index) -> Expr:
        steps, guard = self._sorted, self._packed.rhs.guard
        wide = steps.not_narrow(self._number, word) & steps.not_plain(self._number, word)
        if guard is None or guard.risky is None:
            return wide
        count, last = self._packed.tile.vectors, guard.risky.size // steps.words - 1
        vectors = (least(index(self._rhs.panel) * count + vector, last) for vector in range(count))
        return wide & functools.reduce(
            operator.or_, (guard.risky[(at * steps.words + word,)] for at in vectors)
        )

    @contextmanager
    def _each(self, mask: Callable[[Index], Expr], sums: list[ir.Value], length: int = 1) -> Iterator[Var]:
        """A loop over the steps whose bit is set in `mask`. It gives their numbers, divided by `length`."""
        emit, build, steps = self._emit, self._emit.build, extent(self._packed.k)
        with emit.loop(word := Var(self._sorted.words), sums):
            last = const((1 << (steps.estimate() - 1) % STEPS_PER_MASK + 1) - 1, I64)
            bits = mask(index(word)) & select(at_least(word, word.size - 1), last, last.like(-1))
            first = emit.value(index(word) * STEPS_PER_MASK)
            with build.each_bit(emit.value(bits), sums) as bit, emit.scope():
                number = build.op("arith.divui", build.op("arith.ori", first, bit), build.constant(length))
                emit.bind(counter := Var(steps // length), number)
                yield counter

    def _operands(self, first: Index, count: int) -> Iterator[tuple[int, int, ir.Value, ir.Value]]:
        """For `count` steps in a row, and each of the tile's sums: their numbers, and what they multiply."""
        rows = [self._emit.address(start) for start in self._lhs(unflatten(first, self._packed.k))]
        for member in range(count):
            right = self._vectors(substitute(self._rhs.expr, {self._rhs.step: first + member}))
            for r, row in enumerate(rows):
                left = self._broadcast_word(self._emit.build.offset(row, member, I32), I8)
                for place, vector in enumerate(right, r * len(right)):
                    yield member, place, left, vector

    def _in_order(self, value: ir.Value) -> ir.Value:
        """Left to itself, LLVM regroups the sums and keeps both widths in registers, which then spill."""
        fits = self._packed.kernel.lanes * 4 <= self._emit.target.vector_bytes
        return self._emit.build.pin(value) if fits and self._emit.target.has("avx2") else value
