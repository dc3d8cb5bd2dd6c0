"""Spreading the loops of a kernel without matrix instructions over lanes.

The result's rows and columns always are. A reduction is too, over one or two further axes, if it reads along
memory or if the result alone has too few elements to keep a GPU busy. Otherwise each lane runs it in order.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from quantir.backends.triton.legalize import TritonLegalizer
from quantir.backends.triton.schedule.kernels import LaneVar, NestKernel
from quantir.backends.triton.schedule.tiles import block_for, whole
from quantir.loops.expr import Expr, Reduce, apply
from quantir.loops.index import ONE, Index, Var, each_value, extent, substitute
from quantir.loops.nests import Nest
from quantir.loops.node import Node, find, rewrite
from quantir.loops.reindex import merge_loops, split_loops
from quantir.loops.tensors import Load
from quantir.loops.transforms.layout import typical_stride
from quantir.runtime.triton.code import Tile

_LANES, _REDUCING_LANES = 1024, 4096
"""In a program of four warps."""

_BUSY = 1 << 14
"""This many results keep a GPU busy by themselves."""

_SHORTEST, _LONGEST_SERIAL, _MOST_UNROLLED = 8, 64, 4
_LINE = 32


def main_load(*roots: Node) -> Load | None:
    """The load from the largest tensor."""
    return max(find(Load, *roots), key=lambda load: load.tensor.bytes.estimate(), default=None)


def stride(load: Load | None, var: Var) -> float:
    return typical_stride(load.indices[0], var) if load else math.inf


def nest_kernel(nests: Sequence[Nest], row: Var, column: Var, *, transposes: bool = False) -> NestKernel:
    """`nests` are in terms of `row` and `column`. One that `transposes` also reads along its rows."""
    legalize = functools.partial(TritonLegalizer().legalize, done={})
    whole_rows = any(each.over == (column,) for each in find(Reduce, *(nest.expr for nest in nests)))
    spread = functools.partial(_spread, column, None if whole_rows else extent([row, column]))
    done: dict[Node, Node] = {}
    body = tuple(
        replace(nest, place=legalize(nest.place), expr=legalize(rewrite(nest.expr, spread, done)))
        for nest in nests
    )
    reductions = [each for each in find(Reduce, *(nest.expr for nest in body)) if _lane_vars(each)]
    if whole_rows:
        tiles = [_of_whole_rows(row.size, column.size)]
    elif reductions:
        tiles = _reducing(row, column, reductions)
    else:
        is_wide = any(nest.expr.dtype.itemsize > 4 for nest in body)  # Each value takes two registers.
        tiles = _elementwise(row.size, column.size, transposes, _LANES // 2 if is_wide else _LANES)
        if find(Reduce, *(nest.expr for nest in body)):  # Each lane has a loop, so more programs may pay.
            tiles += _elementwise(row.size, column.size, transposes, _LANES // 8)[:1]
    node = nests[-1].place.tensor.node
    return NestKernel(node, row, body, (), tiles[0].rows, column, tuple(dict.fromkeys(tiles)))


# Reductions


def _spread(column: Var, results: Index | None, node: Node) -> Expr | None:
    """A reduction with its loops tidied, and with up to two of them, or of those inside it, as lanes."""
    if not isinstance(node, Reduce) or node.over == (column,):
        return None
    tidy = rewrite(node, functools.partial(_tidied, column))
    load = main_load(tidy)
    loops = [var for each in find(Reduce, tidy) for var in each.over if var is not column]
    if results is None or not loops:
        return tidy
    loops = sorted(dict.fromkeys(loops), key=lambda var: -var.size.estimate())
    along_memory = [var for var in loops if stride(load, var) == 1 and var.size.estimate() >= _SHORTEST]
    if not along_memory and (results.estimate() >= _BUSY or extent(loops).estimate() < _LONGEST_SERIAL):
        return tidy
    inner = (along_memory or loops)[0]
    others = [var for var in loops if var is not inner and (inner.size.static or _LANES) < _LANES]
    lanes = {
        var: LaneVar(var.size, block)
        for var, block in zip((inner, *others), ("DEPTH", "STEPS"), strict=False)
    }
    return rewrite(tidy, functools.partial(_with_lanes, lanes))


def _tidied(column: Var, node: Node) -> Expr | None:
    """As few loops as need no division. Terms that share a load, as a byte's codes do, are written out."""
    if not isinstance(node, Reduce):
        return None
    if node.over == (column,):
        return node
    body, initial = (rewrite(part, functools.partial(_tidied, column)) for part in (node.body, node.initial))
    loops, values = split_loops(node.over, [body])
    loops, values = merge_loops(loops, [body := substitute(body, values)])
    body = substitute(body, values)
    load = None if find(Reduce, body) else main_load(body)
    shared = [var for var in loops if load and var not in load.vars]
    if 1 < (extent(shared).static or 0) <= _MOST_UNROLLED:
        terms = (substitute(body, values) for values in each_value(shared))
        body = functools.reduce(functools.partial(apply, node.combiner), terms)
        loops = [var for var in loops if var not in shared]
    return Reduce(node.combiner, tuple(loops), body, initial)


def _lane_vars(reduce: Reduce) -> list[LaneVar]:
    return [var for var in reduce.over if isinstance(var, LaneVar)]


def _with_lanes(lanes: dict[Var, LaneVar], node: Node) -> Expr | None:
    if not isinstance(node, Reduce):
        return None
    own = {var: lanes[var] for var in node.over if var in lanes}
    body = substitute(rewrite(node.body, functools.partial(_with_lanes, lanes)), own)
    return Reduce(node.combiner, tuple(own.get(var, var) for var in node.over), body, node.initial)


# Tiles


def _filled(rows: Index, columns: int, lanes: int) -> int:
    return min(whole(rows.estimate(lanes)), max(lanes // columns, 1))


def _of_whole_rows(rows: Index, width: Index) -> Tile:
    columns = whole(width.estimate())
    return Tile(_filled(rows, columns, _LANES), columns, warps=min(max(columns // 512, 4), 16))


def _elementwise(rows: Index, columns: Index, transposes: bool, lanes: int) -> list[Tile]:
    """Rows of unknown length may be very short, so the tile's shape is then left to tuning."""
    if transposes:
        widths = [block_for(columns, _LINE)]
    elif columns.static is None and rows is not ONE:
        widths = [128, lanes, 16, 1]
    else:
        widths = [block_for(columns, lanes)]
    return [Tile(_filled(rows, width, lanes), width) for width in widths]


def _reducing(row: Var, column: Var, reductions: Sequence[Reduce]) -> list[Tile]:
    lanes = [var for each in reductions for var in _lane_vars(each)]
    depth, steps = (
        max((block_for(var.size, _LANES) for var in lanes if var.block == block), default=1)
        for block in ("DEPTH", "STEPS")
    )
    load = main_load(*reductions)
    shares_an_operand = any(each.vars and column not in each.vars for each in find(Load, *reductions))
    if column.size is not ONE and stride(load, column) == 1:
        widths = [_LINE]
    elif shares_an_operand and load and column in load.vars:  # As a matrix's columns share a row.
        widths = [8, 4, 16, 32]
    else:
        widths = [max(_REDUCING_LANES // 2 // (depth * steps), 1)]
    tiles = []
    for width in widths:
        columns = block_for(column.size, width)
        inner = min(depth, _REDUCING_LANES // columns)
        outer = min(steps, _REDUCING_LANES // (columns * inner))
        tiles.append(Tile(_filled(row.size, columns * inner * outer, _LANES), columns, outer, inner))
    return tiles
