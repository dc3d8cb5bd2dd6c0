"""A kernel's side of the subroutines: their scratch memory, and the calls for each tile."""

from __future__ import annotations

from quantir.backends.cpu.codegen.emitter import Emitter
from quantir.backends.cpu.codegen.guarded.parameters import TileSubroutine, as_parameter, mask_words
from quantir.backends.cpu.codegen.guarded.sorting import SortSteps
from quantir.backends.cpu.codegen.guarded.summing import SumPanels
from quantir.backends.cpu.codegen.tile import AHEAD
from quantir.backends.cpu.contractions.guarded import STEPS_PER_RUN, WeightBounds
from quantir.backends.cpu.contractions.packed import PackedContraction
from quantir.backends.cpu.contractions.tiling import stays_close
from quantir.loops.expr import I64, Expr, least, value_of
from quantir.loops.index import ZERO, Index, Var, extent, index, substitute, unflatten
from quantir.loops.tensors import Load, Tensor


class GuardedTiles:
    """Those of one task. Making this emits the table of where a window's runs lie."""

    def __init__(self, emit: Emitter, packed: PackedContraction, guard: WeightBounds) -> None:
        self._emit, self._packed, self._guard, self._steps = emit, packed, guard, extent(packed.k)
        windows, runs = len(packed.k) > 1, self._steps // STEPS_PER_RUN
        sizes = TileSubroutine(packed.kernel, packed.tile.rows, self._steps, windows).scratch
        self._scratch = {
            emit.provide(Tensor((size * packed.blocking.tiles,), parameter.dtype)): size
            for parameter, size in sizes.items()
        }
        self._origin = substitute(packed.lhs, dict.fromkeys(packed.k, 0))
        self._offsets = [emit.provide(Tensor((runs,), I64))] if windows else []
        for table in self._offsets:
            with emit.loop(run := Var(runs)):
                at = unflatten(index(run) * STEPS_PER_RUN, packed.k)
                emit.store(
                    table[(run,)], value_of(substitute(packed.lhs.indices[0] - self._origin.indices[0], at))
                )

    def compute(
        self, first_row: Index, number: Index, rows: int, is_new: Expr, first_panel: Index, result: Load
    ) -> None:
        """The `number`th tile of the task, for a group of panels. Its steps are sorted if it `is_new`."""
        emit, packed, rhs = self._emit, self._packed, self._packed.rhs
        each_row = [{packed.row: least(first_row + row, packed.row.size - 1)} for row in range(rows)]
        steps, length = as_parameter(self._steps)
        shared = [
            *(emit.address(substitute(self._origin, at)) for at in each_row),
            *(emit.address(each[(size * number,)]) for each, size in self._scratch.items()),
            *(emit.address(table[(0,)]) for table in self._offsets),
            *map(emit.value, length),
        ]
        shape = packed.kernel, rows, steps, bool(self._offsets)
        with emit.when(is_new):
            zero_points = [substitute(packed.zero_point, at).to(I64) for at in each_row if packed.zero_point]
            limits = emit.address(self._guard.limits[(0,)])
            emit.frame.call(SortSteps(*shape), *shared, limits, *map(emit.value, zero_points))

        assert isinstance(rhs.expr, Load)
        share, ahead = self._prefetch(rows, number)
        first_strip = rhs.batch * rhs.panel.size + first_panel
        places = [
            substitute(rhs.expr, {rhs.panel: first_panel, rhs.step: 0, rhs.lane: 0}),
            result,
            self._guard.risky[(first_strip * mask_words(self._steps),)],
            *(table[(first_strip * packed.tile.columns,)] for table in [self._guard.totals] if table),
        ]
        counts = [least(rhs.panel.size - first_panel, packed.blocking.group), ahead]
        own = [*map(emit.address, places), *map(emit.value, counts)]
        emit.frame.call(SumPanels(*shape, share), *shared, *own)

    def _prefetch(self, rows: int, number: Index) -> tuple[int, Index]:
        """Each tile fetches its share of the next group, in a power of two so that few subroutines differ.

        A lone tile fetches ahead of itself.
        """
        packed, step_bytes = self._packed, self._packed.rhs.strip_lanes
        if rows == 1 or packed.blocking.tiles == 1:
            return step_bytes, index(AHEAD)
        if stays_close(
            packed.rhs.panel.size.estimate() * self._steps.estimate() * step_bytes, self._emit.target
        ):
            return 0, ZERO
        share = max(step_bytes >> packed.blocking.tiles.bit_length() - 1, 16)
        start = self._steps * step_bytes * number // packed.blocking.tiles
        return share, self._steps * (step_bytes * packed.blocking.group) + start
