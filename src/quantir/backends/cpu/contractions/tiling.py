"""The cost model that sizes a contraction's register tile, and cuts the contraction into tasks.

It takes a core to start two multiply-adds and two loads in a cycle, with a latency of four.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

from quantir.backends.cpu.contractions.guarded import VECTORS
from quantir.backends.cpu.contractions.microkernels import ByteProducts, MicroKernel
from quantir.loops.expr import is_float
from quantir.runtime.targets import CACHE_LINE, Target

MOST_ROWS = 8
"""Each row of a tile has a pointer, and x86 has no registers for more."""

FEW_ROWS = 16
"""A run-time number of rows that never passes this is planned for as one row is: the weights set the pace."""

TILES_TO_WIDEN_FOR = 4
"""With fewer tiles than this to read a panel, each widens it for itself."""

_SHORT_ROWS, _SHORT_VECTORS = 4, 2
"""The sums in 16 registers that leave room to widen weights."""

_SUMS_IN_FLIGHT = 10
"""A tile with fewer sums than this waits on its own results."""

_WEIGHT_BYTES_PER_CYCLE = 3
"""How fast weights can stream in behind the arithmetic. Within this, every thread may read all of them."""

_TILES_PER_DECODING = 16
"""Decoding a panel of narrow weights to floats costs as much as a few tiles, so this many should share it."""

_COLUMNS_PER_TEST = {False: 192, True: 384}
"""Each task of a guarded kernel tests its rows, so this many columns should share that. More if centered."""

_EPILOGUE_COLUMNS = 64
"""A row of this many gives an epilogue independent chains of work, and fills a cache line with bytes.

Float weights are larger, and do best with half as many.
"""

WIDEST_GROUP = 2 * _EPILOGUE_COLUMNS
"""In columns, if the tile's divide it."""

_TASKS_PER_THREAD = 8
_LEAST_STEPS_PER_TASK = 4000
"""A microsecond or so: below that, handing a task to another thread costs more than it saves."""


@dataclass(frozen=True)
class Tile:
    """The sums that stay in registers: `rows` by `vectors` of them, which make `columns` columns.

    A tile may be as wide as suits a lone row. With more rows, it then takes its columns in several `parts`.
    """

    rows: int
    vectors: int
    columns: int
    parts: int = 1

    def has_room_to_scale(self, target: Target) -> bool:
        """Whether each sum can have two more registers: for a word of codes, and their sum before scaling."""
        return 3 * self.rows * self.vectors <= target.vector_registers


@dataclass(frozen=True)
class Problem:
    """A contraction's sizes. `lhs_bytes` counts one batch. If `interleaved`, each row holds all batches.

    With `few_rows`, a call has any number of rows up to `rows`.
    """

    batch: int
    rows: int
    columns: int
    k: int
    lhs_bytes: int
    interleaved: bool
    few_rows: bool = False

    def batches_joined(self) -> Problem:
        """The problem that tasks face if each tile runs through all batches."""
        return replace(
            self, batch=1, k=self.batch * self.k, lhs_bytes=self.batch * self.lhs_bytes, interleaved=False
        )


@dataclass(frozen=True)
class Blocking:
    """A task covers `tiles` tiles down and `panels` across. Tasks are numbered by loops nested in `order`.

    Threads take runs of tasks, so the outermost loop is what divides them. Divided by rows, a thread reads
    the activations that it wrote itself, and all the weights. Divided by columns, no two threads read a
    weight.

    Each tile goes through a `group` of panels, and then the epilogue runs on all of their sums.
    """

    tiles: int
    panels: int
    order: tuple[str, ...]
    group: int = 1


def choose_tile(kernel: MicroKernel, target: Target, problem: Problem, threads: int, scaled: bool) -> Tile:
    """`scaled` weights are codes times a scale. A lone row scales sums, and not each code."""
    starts_alone = problem.few_rows and not (kernel.lhs.guarded or kernel.rhs.small_pairs)
    rows, columns = 1 if starts_alone else problem.rows, problem.columns

    def fits(tile: Tile) -> bool:
        if scaled and rows == 1 and not tile.has_room_to_scale(target):
            return False
        return _registers(kernel, tile) <= target.vector_registers

    def cost(tile: Tile) -> float:
        tiles = math.ceil(rows / tile.rows) * math.ceil(columns / tile.columns)
        if rows == 1:  # The time is in reading the weights, so what counts is the busiest thread's share.
            return math.ceil(tiles / threads) * (max(tile.vectors, 3) + 0.25)
        loads = tile.rows + 2 * tile.vectors  # The right side tends to come from further away.
        shuffles = tile.rows // kernel.rows * (kernel.rows - 1)  # They join rows into a matrix operand.
        return tiles * (max(_sums(kernel, tile), _SUMS_IN_FLIGHT) + shuffles + loads / 3)

    widths = (VECTORS,) if kernel.lhs.guarded else (1, 2, 3, 4, *(6, 8) * (rows == 1))
    shapes = itertools.product(range(1, min(rows, MOST_ROWS) + 1), widths)
    tiles = list(filter(fits, (Tile(mr, nv, nv * kernel.lanes) for mr, nv in shapes)))
    if not starts_alone:
        return min(tiles, key=cost)
    tile = min((tile for tile in tiles if tile.vectors % _SHORT_VECTORS == 0), key=cost)
    return replace(tile, rows=min(problem.rows, _SHORT_ROWS), parts=tile.vectors // _SHORT_VECTORS)


def _sums(kernel: MicroKernel, tile: Tile) -> int:
    """In registers. A matrix instruction takes as long for a row that the tile lacks."""
    return math.ceil(tile.rows / kernel.rows) * kernel.rows * tile.vectors


def _registers(kernel: MicroKernel, tile: Tile) -> int:
    """Weights stay in registers for all rows, and a row for all the steps that its load serves."""
    right = kernel.rows * (tile.vectors if tile.rows > 1 else 1)
    left = tile.rows if kernel.steps_per_load > 1 else 1
    return _sums(kernel, tile) + right + left + kernel.spare_registers


def choose_block_tile(kernel: MicroKernel, target: Target, problem: Problem) -> Tile:
    """For a block-scaled contraction. Its blocks are independent, so even a lone row needs no more sums.

    Few rows wait for memory, which is fastest as one stream. So their tile is as wide as a strip.
    `ByteProducts` take two registers for each sum.
    """
    narrow = _SHORT_VECTORS if target.vector_bytes < CACHE_LINE else 1
    registers = target.vector_registers // (2 if isinstance(kernel.step, ByteProducts) else 1)
    vectors = _SHORT_VECTORS * (registers // 16) if problem.rows > FEW_ROWS else narrow
    return Tile(min(problem.rows, _SHORT_ROWS), vectors, vectors * kernel.lanes)


def choose_blocking(
    kernel: MicroKernel, tile: Tile, problem: Problem, target: Target, threads: int, decodes: bool = False
) -> Blocking:
    """With `decodes`, each task computes its float weights from codes."""
    tiles, panels = math.ceil(problem.rows / tile.rows), math.ceil(problem.columns / tile.columns)
    if problem.few_rows:
        alone = replace(problem, rows=1, lhs_bytes=max(problem.lhs_bytes // problem.rows, 1), few_rows=False)
        return replace(choose_blocking(kernel, replace(tile, rows=1), alone, target, threads), tiles=tiles)
    steps = problem.batch * tiles * panels * tile.rows * tile.vectors * (problem.k // kernel.group + 8)
    tasks = max(min(threads * _TASKS_PER_THREAD, steps // _LEAST_STEPS_PER_TASK), 1)
    wanted = math.ceil(tasks / problem.batch)
    sharing = min(threads if problem.interleaved else math.ceil(threads / problem.batch), tasks)

    weight_size = kernel.rhs.dtype.itemsize
    rhs_bytes = problem.columns * problem.k * weight_size
    streams = problem.rows / sharing * _WEIGHT_BYTES_PER_CYCLE >= kernel.rate * weight_size
    by_rows = (
        streams
        or rhs_bytes <= problem.lhs_bytes + problem.rows * problem.columns * kernel.accumulator.itemsize // 2
    )

    # Each panel passes over all the rows of its task, so those should stay in the second-level cache.
    down = math.ceil(problem.lhs_bytes / (target.l2_bytes // 4))
    if by_rows and stays_close(rhs_bytes, target):
        down = max(down, wanted)
    if decodes:
        down = min(down, math.ceil(tiles / _TILES_PER_DECODING))
    if by_rows or problem.batch * panels < threads:
        down = math.ceil(down / sharing) * sharing
    group = _choose_group(kernel, tile, panels // (1 if by_rows else sharing), rhs_bytes // panels, target)
    groups = math.ceil(panels / group)
    across = min(math.ceil(wanted / down), groups)
    if kernel.lhs.guarded:
        most = problem.columns // _COLUMNS_PER_TEST[kernel.lhs.centered]
        across = min(across, max(most, 1) if by_rows else max(most // sharing, 1) * sharing)
    if across * down < min(wanted, 2 * sharing):
        down *= 2
    order = ("batch", "rows", "columns") if by_rows else ("batch", "columns", "rows")
    if by_rows and problem.interleaved:
        order = ("rows", "batch", "columns")
    return Blocking(math.ceil(tiles / down), math.ceil(groups / across) * group, order, group)


def _choose_group(kernel: MicroKernel, tile: Tile, panels: int, panel_bytes: int, target: Target) -> int:
    """Every tile reads the group's weights, so they should stay in the second-level cache."""
    ideal = max(round(_EPILOGUE_COLUMNS / tile.columns / (2 if is_float(kernel.accumulator) else 1)), 1)
    most = max(min(2 * ideal, panels, target.l2_bytes // 8 // panel_bytes), 1)

    def cost(group: int) -> float:
        """A narrower last group needs code of its own, and a width that is no multiple of 32 more steps."""
        return abs(math.log2(group / ideal)) + 0.7 * (panels % group > 0) + (group * tile.columns % 32 > 0)

    return min(range(1, most + 1), key=cost)


def stays_close(weight_bytes: int, target: Target) -> bool:
    """Whether weights are so small that reading them again for each few rows costs nothing."""
    return weight_bytes <= target.l2_bytes // 16
