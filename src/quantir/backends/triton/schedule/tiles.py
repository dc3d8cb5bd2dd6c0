"""The tiles that a kernel on matrix instructions is tuned among, sized for registers and shared memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from quantir.backends.triton.contractions.attention import FusedAttention
from quantir.backends.triton.contractions.dot import Dot
from quantir.loops.expr import F32
from quantir.loops.index import Index
from quantir.loops.nests import Nest, TiledContraction
from quantir.loops.node import find
from quantir.loops.tensors import Load
from quantir.runtime.triton.code import Tile
from quantir.runtime.triton.targets import TritonTarget

_SHAPES = ((128, 128), (128, 256), (128, 64), (64, 128), (64, 64), (64, 32), (32, 32))
"""Rows and columns. The large ones suit large matmuls, and the small ones keep every core busy."""

_HALF_ATTENTION = ((128, 64, 8), (64, 64, 4), (64, 32, 4), (32, 32, 4))
_WIDE_ATTENTION = ((64, 32, 4), (64, 16, 4), (32, 32, 4), (32, 16, 4))
"""Queries, keys and warps."""

_SMALLEST, _LINE_BYTES, _MOST_TILES = 16, 128, 5
_ACCUMULATOR_REGISTERS = 128
"""Of a thread's 255. The rest are for operands, addresses and the epilogue."""

_ENOUGH_PROGRAMS = 64


def block_for(size: Index, most: int, least: int = 1) -> int:
    """A power of two up to `most`, whose multiples overshoot `size` by no more than a third."""
    if size.static is None:
        return most
    block = min(most, whole(size.static))
    while block > max(least, 8) and -size.static % block > size.static / 3:
        block //= 2
    return max(block, least)


def whole(size: int) -> int:
    """The least block that holds `size` lanes."""
    return 1 << max(size - 1, 0).bit_length()


def choose_tiles(
    contractions: Sequence[TiledContraction], epilogue: Nest, target: TritonTarget
) -> tuple[Tile, ...]:
    """On AMD, a tile that the epilogue loads or stores may pass whole through shared memory."""
    lead, dots = contractions[0], [each for each in contractions if isinstance(each, Dot)]
    tiles = _for_attention(lead, target) if isinstance(lead, FusedAttention) else _for_dots(dots, target)
    widest = max(each.dtype.itemsize for each in find(Load, epilogue.place, epilogue.expr))
    fitting = (tile for tile in tiles if tile.rows * tile.columns * widest <= target.shared_bytes)
    distinct = list({tile[:4]: tile for tile in (tiles if target.is_nvidia else fitting)}.values())
    batch = 1 if lead.all_batches else lead.batch.size.estimate()

    def programs(tile: Tile) -> int:
        rows, columns = lead.row.size.estimate(512), lead.column.size.estimate(512)
        return batch * math.ceil(rows / tile.rows) * math.ceil(columns / tile.columns)

    busy = [tile for tile in distinct if programs(tile) >= _ENOUGH_PROGRAMS] or distinct[-2:]
    few_rows = [distinct[-1]._replace(rows=_SMALLEST)] if lead.row.size.static is None else []
    return tuple(dict.fromkeys([*busy[: _MOST_TILES - len(few_rows)], *few_rows]))


def _for_dots(dots: Sequence[Dot], target: TritonTarget) -> Iterable[Tile]:
    lead, width = dots[0], max(dot.lhs.dtype.itemsize * dot.unrolling(target) for dot in dots)
    least = max(32 // min(dot.lhs.dtype.itemsize for dot in dots), _SMALLEST)
    depth = max(block_for(dot.k[-1].size, max(_LINE_BYTES // width, least), least) for dot in dots)
    words = max(map(_words_for_each_sum, dots)) + sum(dot.unrolling(target) for dot in dots[1:])
    for rows, columns in _SHAPES:
        rows = min(rows, max(whole(lead.row.size.estimate(rows)), _SMALLEST))
        columns = block_for(lead.column.size, columns, _SMALLEST)
        registers = rows * columns * words // 32
        warps = 8 if rows * columns >= 128 * 128 or registers > 4 * _ACCUMULATOR_REGISTERS else 4
        stages = _stages((rows + columns) * depth * width, target)
        if stages and registers <= warps * _ACCUMULATOR_REGISTERS:
            yield Tile(rows, columns, 1, depth, warps, stages)


def _words_for_each_sum(dot: Dot) -> int:
    """Operands that are split or widened pass through registers, and leave fewer for the sums."""
    is_split, is_widened = dot.lhs.dtype == F32, not isinstance(dot.rhs, Load)
    return dot.accumulator_words + 2 * is_split + is_widened


def _stages(bytes_each: int, target: TritonTarget) -> int:
    """NVIDIA's copies to shared memory are asynchronous, and gain from running further ahead."""
    most = (3 if bytes_each >= 32768 else 4) if target.is_nvidia else 2
    return min(target.shared_bytes // bytes_each, most)


def _for_attention(attention: FusedAttention, target: TritonTarget) -> Iterable[Tile]:
    """`steps` runs over the keys, and `depth` over their channels."""
    (keys, channels), width = (var.size for var in attention.k), attention.value.dtype.itemsize
    most = 256 // max(width, 2)
    depth, columns = (
        min(max(whole(size.estimate()), _SMALLEST), most) for size in (channels, attention.column.size)
    )
    for rows, steps, warps in _HALF_ATTENTION if width == 2 else _WIDE_ATTENTION:
        rows = min(rows, max(whole(attention.row.size.estimate(rows)), _SMALLEST))
        steps = min(steps, max(whole(keys.estimate(steps)), _SMALLEST))
        yield Tile(rows, columns, steps, depth, warps, 2 if target.is_nvidia else 1)
