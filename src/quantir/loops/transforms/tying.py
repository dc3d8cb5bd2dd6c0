"""Reading a table from the packed weight of a contraction that has the same contents, as a tied head has.

    codes[token, k]    ->    (strips[token // 16, k // 8, token % 16] << 28 - k % 8 * 4) >> 28

This knows no layout. It tries each part of the expression by which the kernel reads its weight, and takes one
that gives every element of the table, as a cast or with a number added. The table is then not stored.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from quantir.loops.evaluate import Array, evaluate, is_evaluable
from quantir.loops.expr import BOOL, F32, Const, Expr, Op, index_of, is_float, least, value_of
from quantir.loops.index import Index, Var, index, linearize, substitute
from quantir.loops.nests import TiledContraction
from quantir.loops.node import Node, rewrite, walk
from quantir.loops.tensors import Constant
from quantir.runtime.side_by_side import map_side_by_side

Read = Callable[[Sequence[Index]], Expr]

_FIRST_ROWS, _ROWS_AT_ONCE = 64, 4096
"""Most candidates fail at once. Both are multiples of any strip's width, which keeps the positions linear."""


def read_from_weight(table: Constant, contractions: Sequence[TiledContraction]) -> Read | None:
    """What reads an element of `table` from one of `contractions`, whose columns are its rows."""
    for contraction in contractions:
        rows = contraction.column.size.static
        if not rows or table.data.size % rows or table.data.shape[0] not in (rows, 1, table.data.size):
            continue
        data = table.data.reshape(rows, -1)
        row, place = map(Var, data.shape)
        for part in _candidates(contraction.weight_parts(row, place), row, table.dtype):
            if (element := _fitted(part, row, place, data)) is not None:
                return _reader(table, element, row, place)
    return None


def _reader(table: Constant, element: Expr, row: Var, place: Var) -> Read:
    def read(indices: Sequence[Index]) -> Expr:
        if table.shape == (row.size, place.size):
            return substitute(element, dict(zip((row, place), indices, strict=True)))
        position = linearize(indices, table.shape)
        return substitute(element, {row: position // place.size, place: position % place.size})

    return read


def _candidates(roots: Sequence[Expr], row: Var, dtype: np.dtype[Any]) -> Iterator[Expr]:
    for node in reversed(list(walk(*(rewrite(root, _without_clamps) for root in roots)))):
        if not isinstance(node, Expr) or node.dtype == BOOL or is_float(node.dtype) != is_float(dtype):
            continue
        if row in node.vars and is_evaluable(node):
            yield node if node.dtype == dtype else (node.to(F32) if is_float(dtype) else node).to(dtype)


def _without_clamps(node: Node) -> Expr | None:
    """A panel may overhang the weight, and a row of the table does not."""
    if isinstance(node, Op) and node.name == "arith.minsi" and isinstance(node.operands[1], Const):
        return value_of(least(*map(index_of, node.operands))) if node.dtype == np.int64 else None
    return None


def _fitted(part: Expr, row: Var, place: Var, data: Array) -> Expr | None:
    """`part`, or that plus an integer, if it has the bits of `data` everywhere."""
    if not is_float(data.dtype):
        first = evaluate([], substitute(part, {row: 0, place: 0}))
        part += (data[:1, 0] - first).item()

    def agrees(start: int, count: int = _ROWS_AT_ONCE) -> bool:
        some = Var(len(wanted := data[start : start + count]))
        found = evaluate([some, place], substitute(part, {row: index(some) + start}))
        return np.array_equal(found.view(np.uint8), wanted.view(np.uint8))

    rest = range(_FIRST_ROWS, len(data), _ROWS_AT_ONCE)
    return part if agrees(0, _FIRST_ROWS) and all(map_side_by_side(agrees, rest)) else None
