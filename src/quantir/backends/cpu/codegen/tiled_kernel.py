"""The loop nest that all micro-kernels share.

    for panel in this task's panels:
        widen the panel into scratch, if enough tiles will read it
        for tile in this task's tiles:
            sums = 0                                        # rows x vectors registers
            for step in k:
                sums[r][v] = kernel.step(sums[r][v], broadcast(lhs[r, step]), panel[step, v])
            for r in rows: epilogue(sums[r])

Where the epilogue joins two contractions, the tile of each is computed in turn.

A tile that overhangs the last row repeats that row, and the last panel is padded, so only the epilogue has
edges.
"""

from __future__ import annotations

import dataclasses
import itertools
import math

from quantir.backends.cpu.codegen.emitter import Emitter
from quantir.backends.cpu.codegen.guarded_tile import GuardedTileEmitter, SortedSteps
from quantir.backends.cpu.codegen.loop_kernel import emit_nest
from quantir.backends.cpu.codegen.tile import CACHE_LINE, TileEmitter
from quantir.backends.cpu.contractions.packed import PackedContraction, Panels
from quantir.backends.cpu.schedule.kernels import TiledKernel
from quantir.loops.expr import Computed, at_least, least
from quantir.loops.index import ZERO, Index, Symbol, Var, delinearize, extent, flatten, index, substitute
from quantir.loops.nests import VectorNest
from quantir.loops.node import Node, find, rewrite
from quantir.loops.tensors import Load, Tensor

_TILES_TO_WIDEN_FOR = 4
"""With fewer tiles than this to read a panel, each widens it for itself."""

_FAR_APART = 256
"""In elements."""


def emit_tiled_kernel(emit: Emitter, kernel: TiledKernel, task: Var) -> None:
    lead, blocks = kernel.contractions[0], kernel.blocks
    blocking, panel = lead.blocking, lead.rhs.panel
    block = dict(zip(blocks, delinearize(task, list(blocks.values())), strict=True))
    if kernel.tasks.static is None:
        # LLVM will not hoist an address that stems from a division by a variable, which might trap. Its
        # strength reduction would then compute the address of each row anew in the innermost loop.
        for loop, number in block.items():
            emit.bind(hidden := Var(blocks[loop]), emit.build.opaque(emit.value(number)))
            block[loop] = index(hidden)
    emit.bind(lead.batch, emit.value(block["batch"]))
    tile = Var(lead.row.size.ceil_div(lead.tile.rows))
    first_panel, first_tile = block["columns"] * blocking.panels, block["rows"] * blocking.tiles
    first_row, batches = index(tile) * lead.tile.rows, [lead.batch] if lead.all_batches else []
    size = extent(batches) * (lead.tile.rows * lead.tile.columns)
    held = {packed.sums: emit.provide(Tensor((size,), packed.sums.dtype)) for packed in kernel.contractions}
    lists = {
        each.sums: SortedSteps.provide(emit, each) for each in kernel.contractions if each.kernel.lhs.guarded
    }

    def compute_tile(packed: PackedContraction, rhs: Panels) -> None:
        number = index(tile) - first_tile
        start = held[packed.sums][(flatten(batches) * (lead.tile.rows * lead.tile.columns),)]
        if _may_have_one_row(packed):
            alone = dataclasses.replace(packed, blocking=dataclasses.replace(blocking, tiles=1))
            with emit.when(at_least(1, packed.row.size)):
                TileEmitter(emit, alone, packed.rhs, ZERO, ZERO, rows=1).compute(start)
            with emit.when(at_least(packed.row.size, 2)):
                TileEmitter(emit, packed, rhs, first_row, number).compute(start)
            return
        if packed.sums not in lists:
            TileEmitter(emit, packed, rhs, first_row, number).compute(start)
            return
        guarded = GuardedTileEmitter(emit, packed, rhs, first_row, number, lists[packed.sums])
        with emit.when(at_least(first_panel, panel)):
            guarded.sort()
        guarded.compute(start)

    with emit.loop(panel, start=first_panel, stop=least(first_panel + blocking.panels, panel.size)):
        panels = [_widen_panel(emit, packed) for packed in kernel.contractions]
        with emit.loop(tile, start=first_tile, stop=least(first_tile + blocking.tiles, tile.size)):
            _prefetch_for_epilogue(emit, kernel, first_row)
            for packed, rhs in zip(kernel.contractions, panels, strict=True):
                with emit.loops(batches):
                    compute_tile(packed, rhs)
            _epilogue(emit, kernel, held, first_row)


def _may_have_one_row(packed: PackedContraction) -> bool:
    """Rows that are just a batch size often are 1, as in a recurrent layer's step. That gets its own tile."""
    return isinstance(packed.row.size.atom, Symbol) and not packed.kernel.lhs.guarded


def _widen_panel(emit: Emitter, packed: PackedContraction) -> Panels:
    rhs = packed.rhs
    if isinstance(rhs.expr, Load) or packed.all_batches or packed.blocking.tiles < _TILES_TO_WIDEN_FOR:
        return rhs
    scratch = emit.provide(Tensor((rhs.step.size * rhs.lane.size,), rhs.expr.dtype))
    place, run = scratch[(flatten([rhs.step, rhs.lane]),)], Var(rhs.step.size // rhs.unroll)
    lanes = rhs.lane.size.estimate()
    contiguous = math.gcd(lanes, rhs.strip_lanes)
    runs = least(run.size, run.size * (packed.row.size - 1)) if _may_have_one_row(packed) else run.size
    with emit.loop(run, stop=runs), emit.lanes(contiguous) as lane:
        for member, first in itertools.product(range(rhs.unroll), range(0, lanes, contiguous)):
            values = {rhs.step: index(run) * rhs.unroll + member, rhs.lane: index(lane) + first}
            emit.store(substitute(place, values), substitute(rhs.expr, values))
    return dataclasses.replace(rhs, expr=place, unroll=1)


def _prefetch_for_epilogue(emit: Emitter, kernel: TiledKernel, first_row: Index) -> None:
    """A tile's rows of the result, and of a residual, lie too far apart for the hardware to foresee."""
    lead, sums = kernel.contractions[0], [packed.sums for packed in kernel.contractions]
    first_column = index(lead.rhs.panel) * lead.tile.columns
    for load in (kernel.epilogue.place, *find(Load, kernel.epilogue.expr)):
        streams = {lead.row, lead.column} <= load.vars <= set(lead.loops)
        if load.tensor in sums or not streams or find(Computed, load):
            continue
        lines = range(0, lead.tile.columns, CACHE_LINE // load.dtype.itemsize)
        for row, column in itertools.product(range(lead.tile.rows), lines):
            at = {lead.row: first_row + row, lead.column: first_column + column}
            emit.build.prefetch(
                emit.address(substitute(load, at)), level=1, write=load is kernel.epilogue.place
            )


def _epilogue(emit: Emitter, kernel: TiledKernel, held: dict[Tensor, Tensor], first_row: Index) -> None:
    packed = kernel.contractions[0]
    tile, panel = packed.tile, packed.rhs.panel
    first_column, row = index(panel) * tile.columns, Var(tile.rows)
    rest = packed.column.size % tile.columns

    place, rows = kernel.epilogue.place, least(packed.row.size - first_row, tile.rows)
    results = (
        emit.provide(Tensor((index(tile.rows * tile.columns),), place.dtype))
        if _is_transposed(kernel)
        else None
    )

    def run(count: Index) -> None:
        column = Var(count.static or tile.columns)

        def from_tile(node: Node) -> Load | None:
            if isinstance(node, Load) and node.tensor in held:
                batch = node.indices[0] if packed.all_batches else ZERO
                return held[node.tensor][((batch * tile.rows + row) * tile.columns + column,)]
            return None

        value = rewrite(kernel.epilogue.expr, from_tile)
        target = results[(index(row) * tile.columns + column,)] if results else place
        nest = VectorNest((), target, value, axis=column, count=count)
        emit_nest(emit, nest.over([], {packed.row: first_row + row, packed.column: first_column + column}))

    with emit.loop(row, stop=rows):
        if rest is ZERO or panel.size.static == 1:
            run(index(tile.columns) if rest is ZERO else rest)
        elif rest.static is None:
            run(least(packed.column.size - first_column, tile.columns))
        else:
            with emit.when(at_least(panel.size - 2, panel)):
                run(index(tile.columns))
            with emit.when(at_least(panel, panel.size - 1)):
                run(rest)
    if results:
        _store_by_columns(emit, kernel, results, first_row)


def _is_transposed(kernel: TiledKernel) -> bool:
    """Whether the result's columns lie far apart, as a convolution's do in a channels-first output."""
    lead, (position,) = kernel.contractions[0], kernel.epilogue.place.indices
    first, second = (substitute(position, {lead.column: column}) for column in (0, 1))
    pitch = (second - first).estimate(unknown=_FAR_APART)
    return not (second - first).vars and pitch >= _FAR_APART and lead.row.size.static != 1


def _store_by_columns(emit: Emitter, kernel: TiledKernel, results: Tensor, first_row: Index) -> None:
    """Row by row, each store would go to another cache line, and such lines tend to evict each other."""
    lead, place = kernel.contractions[0], kernel.epilogue.place
    width = lead.tile.columns
    first_column, column = index(lead.rhs.panel) * width, Var(width)
    rows = [least(lead.row.size - 1 - first_row, row) for row in range(lead.tile.rows)]
    with emit.loop(column, stop=least(lead.column.size - first_column, width)):
        ahead = {lead.row: first_row + CACHE_LINE // place.dtype.itemsize, lead.column: first_column + column}
        emit.build.prefetch(emit.address(substitute(place, ahead)), level=1, write=True)
        for row in rows:
            at = {lead.row: first_row + row, lead.column: first_column + column}
            emit.store(substitute(place, at), results[(row * width + column,)])
