"""A tile whose steps are sorted by the size of their activations. `contractions/guarded.py` has the idea."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from torch_mlir import ir

from quantir.backends.cpu.codegen.emitter import Emitter
from quantir.backends.cpu.codegen.tile import TileEmitter
from quantir.backends.cpu.contractions.guarded import LARGEST_TOTAL, STEPS_PER_RUN
from quantir.backends.cpu.contractions.microkernels import BytePairs
from quantir.backends.cpu.contractions.packed import PackedContraction, Panels
from quantir.loops.expr import BOOL, I8, I16, I32, I64, const, index_of, value_of
from quantir.loops.index import Index, Var, extent, index, substitute
from quantir.loops.tensors import Load, Tensor

_WHOLE_PAIRS, _FIRST_OF_PAIRS = -1, 0x00FF00FF
"""Masks for the four weights that a column has in a step."""

_PAIRS_PER_RUN = 2 * STEPS_PER_RUN


@dataclass(frozen=True)
class _List:
    """For each tile of a task, a length and then up to `capacity` entries of `fields` words."""

    words: Tensor
    capacity: Index
    fields: int

    @staticmethod
    def provide(emit: Emitter, tiles: int, capacity: Index, fields: int) -> _List:
        return _List(emit.provide(Tensor(((capacity * fields + 1) * tiles,), I32)), capacity, fields)

    def length(self, tile: Index) -> Load:
        return self.words[(tile * (self.capacity * self.fields + 1),)]

    def field(self, tile: Index, entry: Index, number: int) -> Load:
        return self.words[(self.length(tile).indices[0] + 1 + entry * self.fields + number,)]


@dataclass(frozen=True)
class SortedSteps:
    """The runs that sum in 16 bits, and the steps of the others, each with a mask for its weights."""

    narrow: _List
    wide: _List

    @staticmethod
    def provide(emit: Emitter, packed: PackedContraction) -> SortedSteps:
        steps, tiles = extent(packed.k), packed.blocking.tiles
        return SortedSteps(
            _List.provide(emit, tiles, steps // STEPS_PER_RUN, 1), _List.provide(emit, tiles, steps * 2, 2)
        )


class GuardedTileEmitter(TileEmitter):
    """`sort` lists the tile's steps once, and `compute` follows the lists for each panel."""

    def __init__(
        self,
        emit: Emitter,
        packed: PackedContraction,
        rhs: Panels,
        first_row: Index,
        number: Index,
        lists: SortedSteps,
    ) -> None:
        super().__init__(emit, packed, rhs, first_row, number)
        self._lists = lists

    def sort(self) -> None:
        """A run is summed in 16 bits if it would fit with the largest of the rows' codes in each place."""
        emit, build = self._emit, self._emit.build
        for each in (self._lists.narrow, self._lists.wide):
            emit.store(each.length(self._number), const(0, I32))
        with emit.loop(run := Var(self._lists.narrow.capacity)):
            codes = [
                build.load(emit.address(first), build.type(I8, 2 * _PAIRS_PER_RUN))
                for first in self._lhs({self._inner: index(run) * STEPS_PER_RUN})
            ]
            totals = self._add_pairs(self._largest(codes))
            for apart in (4, 2):
                others = build.shuffle(totals, (pair ^ apart for pair in range(_PAIRS_PER_RUN)))
                totals = build.op("arith.addi", totals, others)
            too_large = build.any(build.compare("sgt", totals, LARGEST_TOTAL, I16))
            fits = build.op("arith.xori", too_large, build.constant(1, BOOL))
            self._append(self._lists.narrow, [emit.value(value_of(index(run)).to(I32))], fits)
            with build.when(too_large), emit.scope():
                self._list_steps(index(run), codes)

    def _list_steps(self, run: Index, codes: Sequence[ir.Value]) -> None:
        """A step with a pair that could saturate is listed twice, with opposite masks."""
        emit, build = self._emit, self._emit.build
        pairs = self._largest([self._add_pairs(row) for row in codes])
        too_large = build.compare("sgt", pairs, LARGEST_TOTAL, I16)
        whole, first, second = (
            build.constant(mask, I32) for mask in (_WHOLE_PAIRS, _FIRST_OF_PAIRS, ~_FIRST_OF_PAIRS)
        )
        for member in range(STEPS_PER_RUN):
            step = emit.value(value_of(run * STEPS_PER_RUN + member).to(I32))
            split = build.any(build.shuffle(too_large, (2 * member, 2 * member + 1)))
            mask = build.op("arith.select", split, first, whole)
            self._append(self._lists.wide, [step, mask], build.constant(1, BOOL))
            self._append(self._lists.wide, [step, second], split)

    def _append(self, target: _List, fields: Sequence[ir.Value], condition: ir.Value) -> None:
        """The entry is always written, which costs less than a branch, and counted only on `condition`."""
        emit, build, place = self._emit, self._emit.build, target.length(self._number)
        with emit.scope():
            for number, value in enumerate(fields):
                build.store(value, emit.address(target.field(self._number, index_of(place.to(I64)), number)))
            added = build.op("arith.extui", condition, result=build.type(I32))
            build.store(build.op("arith.addi", emit.value(place), added), emit.address(place))

    def _largest(self, vectors: Sequence[ir.Value]) -> ir.Value:
        return functools.reduce(functools.partial(self._emit.build.op, "arith.maxui"), vectors)

    def _add_pairs(self, codes: ir.Value) -> ir.Value:
        build = self._emit.build
        pairs = build.bitcast(codes, build.type(I16, _PAIRS_PER_RUN))
        first = build.elementwise("arith.andi", pairs, build.constant(255, I16))
        return build.op("arith.addi", first, build.elementwise("arith.shrui", pairs, build.constant(8, I16)))

    def compute(self, result: Load) -> None:
        sums = self._zeros()
        places = self._places(result)
        self._wide_steps(sums)
        for register, place in zip(sums, places, strict=True):
            self._emit.build.store(register, place)
        self._narrow_runs(places, sums[0].type)

    def _wide_steps(self, sums: list[ir.Value]) -> None:
        emit, build, kernel, wide = self._emit, self._emit.build, self._packed.kernel, self._lists.wide
        entry, step = Var(wide.capacity), Var(self._inner.size)
        with emit.loop(entry, sums, stop=index_of(wide.length(self._number).to(I64))):
            number, mask = (wide.field(self._number, index(entry), field) for field in (0, 1))
            emit.bind(step, emit.value(number.to(I64)))
            self._prefetch_weights([step])
            weights = self._vectors(substitute(self._rhs.expr, {self._rhs.step: step}))
            kept = build.bitcast(build.splat(emit.value(mask), kernel.lanes), weights[0].type)
            right = [self._in_order(build.op("arith.andi", vector, kept)) for vector in weights]
            for r, first in enumerate(self._lhs({self._inner: index(step)})):
                left = self._broadcast_group(first)
                for place, vector in enumerate(right, r * len(right)):
                    sums[place] = self._in_order(kernel.step(build, kernel, sums[place], left, vector))

    def _narrow_runs(self, places: Sequence[ir.Value], sum_type: ir.Type) -> None:
        """The registers hold a run's 16-bit sums, so the 32-bit ones stay in memory."""
        emit, build, kernel, narrow = self._emit, self._emit.build, self._packed.kernel, self._lists.narrow
        halves = kernel.step
        assert isinstance(halves, BytePairs)
        entry, run = Var(narrow.capacity), Var(narrow.capacity)
        with emit.loop(entry, stop=index_of(narrow.length(self._number).to(I64))):
            emit.bind(run, emit.value(narrow.field(self._number, index(entry), 0).to(I64)))
            self._prefetch_weights([run])
            totals: dict[int, ir.Value] = {}
            for member in range(STEPS_PER_RUN):
                step = index(run) * STEPS_PER_RUN + member
                right = self._vectors(substitute(self._rhs.expr, {self._rhs.step: step}))
                for r, first in enumerate(self._lhs({self._inner: step})):
                    left = self._broadcast_group(first)
                    for place, vector in enumerate(right, r * len(right)):
                        pairs = halves.multiply(build, kernel, left, vector)
                        total = build.op("arith.addi", totals[place], pairs) if member else pairs
                        totals[place] = self._in_order(total)
            for place, pairs in zip(places, totals.values(), strict=True):
                build.store(halves.accumulate(build, kernel, build.load(place, sum_type), pairs), place)

    def _in_order(self, value: ir.Value) -> ir.Value:
        """Left to itself, LLVM regroups the sums and keeps both widths in registers, which then spill."""
        fits = self._packed.kernel.lanes * 4 <= self._emit.target.vector_bytes
        return self._emit.build.pin(value) if fits and self._emit.target.has("avx2") else value
