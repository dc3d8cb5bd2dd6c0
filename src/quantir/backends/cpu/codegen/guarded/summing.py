"""A tile's sums for a group of panels, taking its narrow, plain and wide steps in turn."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from torch_mlir import ir

from quantir.backends.cpu.codegen.emitter import Emitter
from quantir.backends.cpu.codegen.frame import Argument
from quantir.backends.cpu.codegen.guarded.parameters import TileSubroutine, mask_words
from quantir.backends.cpu.contractions.guarded import STEPS_PER_MASK, STEPS_PER_RUN, VECTORS
from quantir.backends.cpu.contractions.microkernels import BytePairs
from quantir.backends.cpu.contractions.tiling import WIDEST_GROUP
from quantir.loops.expr import I8, I16, I32, I64, DType, Expr, apply, const
from quantir.loops.index import Index, Symbol, Var, index
from quantir.loops.tensors import Tensor
from quantir.runtime.targets import CACHE_LINE

_WEIGHTS, _RISKY, _TOTALS, _SUMS = (Tensor((), dtype) for dtype in (I8, I64, I32, I32))
_PANELS, _AHEAD = Symbol("panels"), Symbol("ahead")


@dataclass(frozen=True)
class SumPanels(TileSubroutine):
    """Each step prefetches `share` bytes, from `ahead` of its panel."""

    share: int

    @property
    def parameters(self) -> list[Argument]:
        totals = [_TOTALS] * self.kernel.lhs.centered
        return [*super().parameters, _WEIGHTS, _SUMS, _RISKY, *totals, _PANELS, _AHEAD]

    def emit(self, emit: Emitter) -> None:
        if not self.kernel.lhs.centered:
            self._sum(emit, _Panel)
            return
        with emit.when(self.is_uncentered.compare("eq", 0)):
            self._sum(emit, _Panel)
        with emit.when(self.is_uncentered.compare("eq", 1)):
            self._sum(emit, _UncenteredPanel)

    def _sum(self, emit: Emitter, kind: type[_Panel]) -> None:
        with emit.loop(panel := Var(index(_PANELS))):
            kind(self, emit, index(panel)).compute()


def _inverse(mask: Expr) -> Expr:
    return apply("arith.xori", mask, mask.like(-1))


class _Panel:
    def __init__(self, tile: SumPanels, emit: Emitter, number: Index) -> None:
        assert isinstance(tile.kernel.step, BytePairs)
        self._tile, self._emit, self._build, self._number = tile, emit, emit.build, number
        self._kernel, self._pairs, self._bytes = tile.kernel, tile.kernel.step, 4 * tile.kernel.lanes
        self._weights = emit.address(_WEIGHTS[(number * tile.steps * (VECTORS * self._bytes),)])
        self._word = Var(mask_words(tile.steps))
        self._risky = _RISKY[(number * self._word.size + self._word,)]
        first, lanes = emit.address(_SUMS[(number * (VECTORS * tile.kernel.lanes),)]), tile.kernel.lanes
        starts = (
            row * WIDEST_GROUP + vector * lanes for row in range(tile.rows) for vector in range(VECTORS)
        )
        self._places = [emit.build.offset(first, start, I32) for start in starts]

    def compute(self) -> None:
        build, tile = self._build, self._tile
        *failures, saturating = tile.masks(self._word)
        wide = saturating if self._kernel.lhs.centered else saturating & self._risky
        zeros = [build.splat(build.constant(0, I32), self._kernel.lanes)] * len(self._places)
        self._single_steps(failures[-1], wide, zeros)
        with self._emit.loop(self._word):
            for length, tried, failed in zip(
                tile.run_lengths, [const(-1, I64), *failures], failures, strict=False
            ):
                firsts = int("1".zfill(length) * (STEPS_PER_MASK // length), 2)
                self._narrow_runs(tried & _inverse(failed) & firsts, length)

    def _single_steps(self, steps: Expr, wide: Expr, sums: list[ir.Value]) -> None:
        """Add `steps` to `sums`, each as a plain one unless it is `wide`, and store them."""
        with self._emit.loop(self._word, sums):
            with self._each(steps & _inverse(wide), sums) as step:
                for place, left, right in self._operands(step):
                    added = self._pairs(self._build, self._kernel, sums[place], left, right)
                    sums[place] = self._in_order(added)
            with self._each(steps & wide, sums) as step:
                for half in (0, 1):
                    self._half_step(step, half, sums)
        for register, address in zip(sums, self._places, strict=True):
            self._build.store(register, address)

    def _narrow_runs(self, runs: Expr, length: int) -> None:
        """The registers hold a run's 16-bit sums, so the 32-bit ones stay in memory."""
        build, sum_type = self._build, self._build.type(I32, self._kernel.lanes)
        with self._each(runs, [], length) as first:
            totals: dict[int, ir.Value] = {}
            for member in range(length):
                for place, left, right in self._operands(first, member):
                    pairs = self._pairs.multiply(build, self._kernel, left, right)
                    totals[place] = self._in_order(
                        build.op("arith.addi", totals[place], pairs) if member else pairs
                    )
            for address, pairs in zip(self._places, totals.values(), strict=True):
                build.store(self._pairs.accumulate(build, build.load(address, sum_type), pairs), address)

    def _half_step(self, step: Index, half: int, sums: list[ir.Value]) -> None:
        build, signed = self._build, not self._kernel.lhs.centered
        right = [self._in_order(build.byte_of_pairs(each, half, signed)) for each in self._vectors(step)]
        for row in range(self._tile.rows):
            left = self._broadcast(self._emit.address(self._tile.widened(row, step, half)), I16)
            for place, vector in enumerate(right, row * VECTORS):
                sums[place] = self._in_order(self._pairs.accumulate(build, sums[place], left, vector))

    @contextmanager
    def _each(self, mask: Expr, sums: list[ir.Value], length: int = 1) -> Iterator[Index]:
        """A loop over the steps whose bits are set in `mask`, all of which are multiples of `length`."""
        emit, build, tile, run = self._emit, self._build, self._tile, Var(STEPS_PER_MASK // length)
        with build.each_bit(emit.value(tile.within(self._word, mask)), sums) as bit, emit.scope():
            emit.bind(run, build.op("arith.divui", bit, build.constant(length)))
            first = index(self._word) * STEPS_PER_MASK + index(run) * length
            for line in range(0, tile.share * length, CACHE_LINE):
                build.prefetch(
                    build.offset(self._weights, emit.value(first * tile.share + _AHEAD + line)), level=2
                )
            yield first

    def _operands(self, first: Index, member: int = 0) -> Iterator[tuple[int, ir.Value, ir.Value]]:
        """For each of the tile's sums, its place and what a step multiplies, the `member`th from `first`."""
        right = self._vectors(first + member)
        for row in range(self._tile.rows):
            left = self._broadcast(self._left(row, first + member), I8)
            for place, vector in enumerate(right, row * VECTORS):
                yield place, left, vector

    def _left(self, row: int, step: Index) -> ir.Value:
        return self._tile.start_of(self._emit, row, step // STEPS_PER_RUN, step % STEPS_PER_RUN)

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


class _UncenteredPanel(_Panel):
    """The two sides trade types: the activations are unsigned, and the weights signed."""

    def __init__(self, tile: SumPanels, emit: Emitter, number: Index) -> None:
        super().__init__(tile, emit, number)
        self._kernel = replace(tile.kernel, lhs=tile.kernel.rhs, rhs=tile.kernel.lhs)

    def compute(self) -> None:
        emit, lanes = self._emit, self._kernel.lanes
        with emit.lanes(lanes) as lane:
            totals = [_TOTALS[((self._number * VECTORS + each) * lanes + lane,)] for each in range(VECTORS)]
            rows = map(self._tile.corrections, range(self._tile.rows))
            sums = [emit.vector(term - factor * total) for term, factor in rows for total in totals]
        self._single_steps(const(-1, I64), self._risky, sums)

    def _left(self, row: int, step: Index) -> ir.Value:
        return self._emit.address(self._tile.uncentered(row, step * self._kernel.group))

    def _vectors(self, step: Index) -> list[ir.Value]:
        top = self._build.constant(-128, I8)
        return [self._build.elementwise("arith.xori", each, top) for each in super()._vectors(step)]
