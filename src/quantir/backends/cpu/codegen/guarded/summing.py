"""A tile's sums for a group of panels, taking its narrow, plain and wide steps in turn."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from torch_mlir import ir

from quantir.backends.cpu.codegen.emitter import Emitter
from quantir.backends.cpu.codegen.frame import Argument
from quantir.backends.cpu.codegen.guarded.parameters import TileSubroutine, mask_words
from quantir.backends.cpu.contractions.guarded import STEPS_PER_MASK, STEPS_PER_RUN, VECTORS
from quantir.backends.cpu.contractions.microkernels import BytePairs
from quantir.loops.expr import I8, I16, I32, I64, DType, Expr, apply, at_least, const, select, value_of
from quantir.loops.index import Index, Symbol, Var, index
from quantir.loops.tensors import Tensor
from quantir.runtime.targets import CACHE_LINE

_WEIGHTS, _RISKY, _SUMS = Tensor((), I8), Tensor((), I64), Tensor((), I32)
_PANELS, _AHEAD = Symbol("panels"), Symbol("ahead")


@dataclass(frozen=True)
class SumPanels(TileSubroutine):
    """The sums go to rows of `width`. Each step prefetches `share` bytes, from `ahead` of its panel."""

    width: int
    share: int

    @property
    def parameters(self) -> list[Argument]:
        return [
            *super().parameters,
            _WEIGHTS,
            _SUMS,
            _PANELS,
            _AHEAD,
            *[_RISKY] * (not self.kernel.lhs.centered),
        ]

    def emit(self, emit: Emitter) -> None:
        with emit.loop(panel := Var(index(_PANELS))):
            _Panel(self, emit, index(panel)).compute()


def _inverse(mask: Expr) -> Expr:
    return apply("arith.xori", mask, mask.like(-1))


class _Panel:
    def __init__(self, tile: SumPanels, emit: Emitter, number: Index) -> None:
        assert isinstance(tile.kernel.step, BytePairs)
        self._tile, self._emit, self._build, self._number = tile, emit, emit.build, number
        self._kernel, self._pairs, self._bytes = tile.kernel, tile.kernel.step, 4 * tile.kernel.lanes
        self._weights = emit.address(_WEIGHTS[(number * tile.steps * (VECTORS * self._bytes),)])

    def compute(self) -> None:
        emit, build, tile, lanes = self._emit, self._build, self._tile, self._kernel.lanes
        first, word = emit.address(_SUMS[(self._number * (VECTORS * lanes),)]), Var(mask_words(tile.steps))
        starts = (row * tile.width + vector * lanes for row in range(tile.rows) for vector in range(VECTORS))
        places = [build.offset(first, start, I32) for start in starts]
        sums = [build.splat(build.constant(0, I32), lanes)] * len(places)
        *failures, saturating = tile.masks(word)
        overflowing = failures[-1]
        with emit.loop(word, sums):
            risky = (
                const(-1, I64) if self._kernel.lhs.centered else _RISKY[(self._number * word.size + word,)]
            )
            self._plain_steps(word, overflowing & _inverse(saturating & risky), sums)
            with self._each(word, overflowing & saturating & risky, sums) as step:
                for half in (0, 1):
                    self._half_step(step, half, sums)
        for register, place in zip(sums, places, strict=True):
            build.store(register, place)
        with emit.loop(word):
            for length, tried, failed in zip(
                tile.run_lengths, [const(-1, I64), *failures], failures, strict=False
            ):
                firsts = int("1".zfill(length) * (STEPS_PER_MASK // length), 2)
                self._narrow_runs(word, tried & _inverse(failed) & firsts, length, places)

    def _narrow_runs(self, word: Var, runs: Expr, length: int, places: Sequence[ir.Value]) -> None:
        """The registers hold a run's 16-bit sums, so the 32-bit ones stay in memory."""
        build, sum_type = self._build, self._build.type(I32, self._kernel.lanes)
        with self._each(word, runs, [], length) as first:
            totals: dict[int, ir.Value] = {}
            for member in range(length):
                for place, left, right in self._operands(first, member):
                    pairs = self._pairs.multiply(build, self._kernel, left, right)
                    totals[place] = self._in_order(
                        build.op("arith.addi", totals[place], pairs) if member else pairs
                    )
            for address, pairs in zip(places, totals.values(), strict=True):
                build.store(self._pairs.accumulate(build, build.load(address, sum_type), pairs), address)

    def _plain_steps(self, word: Var, steps: Expr, sums: list[ir.Value]) -> None:
        with self._each(word, steps, sums) as step:
            for place, left, right in self._operands(step):
                sums[place] = self._in_order(self._pairs(self._build, self._kernel, sums[place], left, right))

    def _half_step(self, step: Index, half: int, sums: list[ir.Value]) -> None:
        build, signed = self._build, not self._kernel.lhs.centered
        right = [self._in_order(build.byte_of_pairs(each, half, signed)) for each in self._vectors(step)]
        for row in range(self._tile.rows):
            left = self._broadcast(self._emit.address(self._tile.widened(row, step, half)), I16)
            for place, vector in enumerate(right, row * VECTORS):
                sums[place] = self._in_order(self._pairs.accumulate(build, sums[place], left, vector))

    @contextmanager
    def _each(self, word: Var, mask: Expr, sums: list[ir.Value], length: int = 1) -> Iterator[Index]:
        """A loop over the steps whose bits are set in `mask`, all of which are multiples of `length`."""
        emit, build, tile, run = self._emit, self._build, self._tile, Var(STEPS_PER_MASK // length)
        last = apply("arith.shrui", const(-1, I64), value_of(word.size * STEPS_PER_MASK - tile.steps))
        with (
            build.each_bit(
                emit.value(mask & select(at_least(word, word.size - 1), last, last.like(-1))), sums
            ) as bit,
            emit.scope(),
        ):
            emit.bind(run, build.op("arith.divui", bit, build.constant(length)))
            first = index(word) * STEPS_PER_MASK + index(run) * length
            for line in range(0, tile.share * length, CACHE_LINE):
                build.prefetch(
                    build.offset(self._weights, emit.value(first * tile.share + _AHEAD + line)), level=2
                )
            yield first

    def _operands(self, first: Index, member: int = 0) -> Iterator[tuple[int, ir.Value, ir.Value]]:
        """For each of the tile's sums, its place and what a step multiplies, the `member`th from `first`."""
        at = first + member
        right, run, step = self._vectors(at), at // STEPS_PER_RUN, at % STEPS_PER_RUN
        for row in range(self._tile.rows):
            left = self._broadcast(self._tile.start_of(self._emit, row, run, step), I8)
            for place, vector in enumerate(right, row * VECTORS):
                yield place, left, vector

    def _vectors(self, step: Index) -> list[ir.Value]:
        build, starts = self._build, ((step * VECTORS + vector) * self._bytes for vector in range(VECTORS))
        addresses = (build.offset(self._weights, self._emit.value(start)) for start in starts)
        return [build.load(address, build.type(I8, self._bytes)) for address in addresses]

    def _broadcast(self, pointer: ir.Value, dtype: DType) -> ir.Value:
        return self._build.broadcast_word(pointer, self._kernel.lanes, dtype)

    def _in_order(self, value: ir.Value) -> ir.Value:
        """Left to itself, LLVM regroups the sums and keeps both widths in registers, which then spill."""
        fits = self._bytes <= self._emit.target.vector_bytes
        return self._build.pin(value) if fits and self._emit.target.has("avx2") else value
