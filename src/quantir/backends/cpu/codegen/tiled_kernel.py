"""The loop nest that all micro-kernels share.

    for group in this task's groups of panels:
        widen the panels into scratch, if enough tiles will read them
        for tile in this task's tiles:
            for panel in group:
                sums = 0                                    # rows x vectors registers
                for step in k:
                    sums[r][v] = kernel.step(sums[r][v], broadcast(lhs[r, step]), panel[step, v])
            for r in rows: epilogue(the group's sums in row r)

Where the epilogue joins two contractions, the tile of each is computed in turn.

A tile that overhangs the last row repeats that row, and the last panel is padded, so only the epilogue has
edges.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import cast

from quantir.backends.cpu.codegen.block_tile import BlockTileEmitter
from quantir.backends.cpu.codegen.emitter import Emitter
from quantir.backends.cpu.codegen.guarded.tile import GuardedTiles
from quantir.backends.cpu.codegen.loop_kernel import emit_nest
from quantir.backends.cpu.codegen.tile import Pass, TileEmitter
from quantir.backends.cpu.contractions.microkernels import MicroKernel
from quantir.backends.cpu.contractions.packed import PackedContraction
from quantir.backends.cpu.schedule.kernels import TiledKernel
from quantir.loops.expr import Computed, Expr, at_least, least
from quantir.loops.index import ONE, ZERO, Index, Symbol, Var, delinearize, extent, flatten, index, substitute
from quantir.loops.nests import VectorNest
from quantir.loops.node import Node, find, rewrite
from quantir.loops.tensors import Load, Tensor
from quantir.runtime.targets import CACHE_LINE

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
    tile, group = Var(lead.row.size.ceil_div(lead.tile.rows)), Var(lead.column.size.ceil_div(lead.width))
    groups = blocking.panels // blocking.group
    first_group, first_tile = block["columns"] * groups, block["rows"] * blocking.tiles
    first_row, batches = index(tile) * lead.tile.rows, [lead.batch] if lead.all_batches else []
    first_column, member = index(group) * lead.width, Var(blocking.group)
    rows = extent(batches) * lead.tile.rows
    held = {x.sums: emit.provide(Tensor((rows * x.pitch,), x.sums.dtype)) for x in kernel.contractions}
    guarded = {x.sums: GuardedTiles(emit, x, x.rhs.guard) for x in kernel.contractions if x.rhs.guard}

    @contextmanager
    def each_panel() -> Iterator[None]:
        first = index(group) * blocking.group
        whole = panel.size % blocking.group is ZERO
        with emit.loop(member, stop=None if whole else least(panel.size - first, blocking.group)):
            emit.bind(panel, emit.value(first + member))
            yield

    def compute_tile(packed: PackedContraction, source: PackedContraction, rows: int, tiles: Index) -> None:
        """`tiles` of them read each panel in this task."""
        number, sums = index(tile) - first_tile, held[packed.sums]
        if guard := guarded.get(packed.sums):
            is_new = at_least(first_group, group)
            guard.compute(first_row, number, rows, is_new, index(group) * blocking.group, sums[(0,)])
            return
        part = Var(lead.tile.parts if rows > 1 else 1)
        vectors = lead.tile.vectors // part.size.estimate()
        number = (ZERO if tiles is ONE else number) * part.size + part
        one = Pass(first_row, rows, index(part) * vectors, vectors, number, tiles * part.size)
        emitter = (BlockTileEmitter if packed.scales else TileEmitter)(emit, packed, source, one)
        start = flatten(batches) * (lead.tile.rows * lead.width) + index(member) * lead.tile.columns
        with emit.loops(batches), each_panel(), emit.loop(part):
            emitter.compute(sums[(start + one.first_vector * packed.kernel.lanes,)])

    tiles = tile.size if lead.problem.few_rows else index(blocking.tiles)
    with emit.loop(group, start=first_group, stop=least(first_group + groups, group.size)):
        sources = [_widen_panels(emit, packed, member, each_panel) for packed in kernel.contractions]
        with emit.loop(tile, start=first_tile, stop=least(first_tile + blocking.tiles, tile.size)):
            _prefetch_for_epilogue(emit, kernel, first_row, first_column)
            for packed, source in zip(kernel.contractions, sources, strict=True):
                if not _may_have_one_row(packed):
                    compute_tile(packed, source, lead.tile.rows, tiles)
                    continue
                with emit.when(at_least(first_row + 1, packed.row.size)):
                    compute_tile(packed, packed, 1, ONE)
                with emit.when(at_least(packed.row.size, first_row + 2)):
                    compute_tile(packed, source, lead.tile.rows, tiles)
            _epilogue(emit, kernel, held, first_row, group)


def _may_have_one_row(packed: PackedContraction) -> bool:
    """Rows that are just a batch size often are 1, as in a recurrent layer's step. That gets its own tile."""
    return isinstance(packed.row.size.atom, Symbol)


def _widen_panels(
    emit: Emitter,
    packed: PackedContraction,
    member: Var,
    each_panel: Callable[[], AbstractContextManager[None]],
) -> PackedContraction:
    """`each_panel` loops over those of a group, and numbers them in `member`."""
    rhs, scales = packed.rhs, packed.scales
    if not packed.widens_panels:
        return packed
    kernel, group = packed.matrix_kernel or packed.kernel, packed.kernel.group

    def widened(expr: Expr, step: Var, lane: Var, unroll: int, strip_lanes: int, joined: int = 1) -> Expr:
        """The groups of `joined` steps are set side by side for each column, which makes one step of them."""
        if isinstance(expr, Load) and joined == 1:
            return expr
        scratch = emit.provide(Tensor((extent([member, step, lane]),), expr.dtype))
        place, run = scratch[(flatten([member, step, lane]),)], Var(step.size // unroll)
        lanes = lane.size.estimate()
        contiguous = math.gcd(lanes, strip_lanes)
        runs = least(run.size, run.size * (packed.row.size - 1)) if _may_have_one_row(packed) else run.size
        with each_panel(), emit.loop(run, stop=runs), emit.lanes(contiguous) as position:
            for within, first in itertools.product(range(0, unroll, joined), range(0, lanes, contiguous)):
                at, across = index(run) * unroll + within, index(position) + first
                parts = [substitute(expr, {step: at + each, lane: across}) for each in range(joined)]
                if joined == 1:
                    emit.store(substitute(place, {step: at, lane: across}), parts[0])
                else:
                    value = emit.build.interleave([emit.vector(part) for part in parts], group)
                    emit.build.store(value, emit.address(substitute(place, {step: at, lane: first * joined})))
        return place

    expr = widened(rhs.expr, rhs.step, rhs.lane, rhs.unroll, rhs.strip_lanes, kernel.group // group)
    if not scales:
        return dataclasses.replace(packed, rhs=dataclasses.replace(rhs, expr=expr, unroll=1))
    columns = rhs.strip_lanes // group
    parameters = {each: widened(each, scales.block, scales.column, 1, columns) for each in scales.of_weight}
    scales = scales.map(lambda each: parameters.get(each, each))
    source = dataclasses.replace(packed, rhs=dataclasses.replace(rhs, expr=expr), scales=scales)
    return _in_steps_of(kernel, source) if packed.matrix_kernel else source


def _in_steps_of(kernel: MicroKernel, packed: PackedContraction) -> PackedContraction:
    """`packed`, whose panels have been regrouped in scratch, with the longer steps of `kernel`."""
    rhs, joined = packed.rhs, kernel.group // packed.kernel.group
    step, lane = Var(rhs.step.size // joined), Var(rhs.lane.size * joined)
    lhs, expr = (
        substitute(x, {rhs.step: index(step) * joined, rhs.lane: lane}) for x in (packed.lhs, rhs.expr)
    )
    rhs = dataclasses.replace(rhs, step=step, lane=lane, expr=expr, unroll=rhs.unroll // joined)
    return dataclasses.replace(packed, k=(step,), lhs=cast(Load, lhs), rhs=rhs, kernel=kernel)


def _prefetch_for_epilogue(emit: Emitter, kernel: TiledKernel, first_row: Index, first_column: Index) -> None:
    """A tile's rows of the result, and of a residual, lie too far apart for the hardware to foresee."""
    lead, sums = kernel.contractions[0], [packed.sums for packed in kernel.contractions]
    for load in (kernel.epilogue.place, *find(Load, kernel.epilogue.expr)):
        streams = {lead.row, lead.column} <= load.vars <= set(lead.loops)
        if load.tensor in sums or not streams or find(Computed, load):
            continue
        lines = range(0, lead.width, CACHE_LINE // load.dtype.itemsize)
        for row, column in itertools.product(range(lead.tile.rows), lines):
            at = {lead.row: first_row + row, lead.column: first_column + column}
            emit.build.prefetch(
                emit.address(substitute(load, at)), level=1, write=load is kernel.epilogue.place
            )


def _epilogue(
    emit: Emitter, kernel: TiledKernel, held: dict[Tensor, Tensor], first_row: Index, group: Var
) -> None:
    packed = kernel.contractions[0]
    tile, width = packed.tile, packed.width
    first_column, row = index(group) * width, Var(tile.rows)
    rest, pitches = packed.column.size % width, {each.sums: each.pitch for each in kernel.contractions}

    place, rows = kernel.epilogue.place, least(packed.row.size - first_row, tile.rows)
    results = (
        emit.provide(Tensor((index(tile.rows * width),), place.dtype)) if _is_transposed(kernel) else None
    )

    def run(count: Index) -> None:
        column = Var(count.static or width)

        def from_tile(node: Node) -> Load | None:
            if isinstance(node, Load) and node.tensor in held:
                batch = node.indices[0] if packed.all_batches else ZERO
                return held[node.tensor][((batch * tile.rows + row) * pitches[node.tensor] + column,)]
            return None

        value = rewrite(kernel.epilogue.expr, from_tile)
        target = results[(index(row) * width + column,)] if results else place
        nest = VectorNest((), target, value, axis=column, count=count)
        emit_nest(emit, nest.over([], {packed.row: first_row + row, packed.column: first_column + column}))

    with emit.loop(row, stop=rows):
        if rest is ZERO or group.size.static == 1:
            run(index(width) if rest is ZERO else rest)
        elif rest.static is None:
            run(least(packed.column.size - first_column, width))
        else:
            with emit.when(at_least(group.size - 2, group)):
                run(index(width))
            with emit.when(at_least(group, group.size - 1)):
                run(rest)
    if results:
        _store_by_columns(emit, kernel, results, first_row, first_column)


def _is_transposed(kernel: TiledKernel) -> bool:
    """Whether the result's columns lie far apart, as a convolution's do in a channels-first output."""
    lead, (position,) = kernel.contractions[0], kernel.epilogue.place.indices
    first, second = (substitute(position, {lead.column: column}) for column in (0, 1))
    pitch = (second - first).estimate(unknown=_FAR_APART)
    return not (second - first).vars and pitch >= _FAR_APART and lead.row.size.static != 1


def _store_by_columns(
    emit: Emitter, kernel: TiledKernel, results: Tensor, first_row: Index, first_column: Index
) -> None:
    """Row by row, each store would go to another cache line, and such lines tend to evict each other."""
    lead, place = kernel.contractions[0], kernel.epilogue.place
    width, column = lead.width, Var(lead.width)
    rows = [least(lead.row.size - 1 - first_row, row) for row in range(lead.tile.rows)]
    with emit.loop(column, stop=least(lead.column.size - first_column, width)):
        ahead = {lead.row: first_row + CACHE_LINE // place.dtype.itemsize, lead.column: first_column + column}
        emit.build.prefetch(emit.address(substitute(place, ahead)), level=1, write=True)
        for row in rows:
            at = {lead.row: first_row + row, lead.column: first_column + column}
            emit.store(substitute(place, at), results[(row * width + column,)])
