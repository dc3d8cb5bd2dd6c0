"""Sorting a row, or finding some of its ranks, in time linear in its length.

When only the first ranks are wanted, only candidates for them are stored. An element is a candidate if it is
less than the last wanted rank was, when the candidates were last put in order.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from quantir.graph.ordering import PartialArgsort
from quantir.graph.reductions import Argsort
from quantir.loops.expr import I32, I64, Expr, at_least, const, least
from quantir.loops.index import ONE, ZERO, Index, delinearize, product
from quantir.loops.reader.routines.radix_sort import SHORT, Entries, keys_below, sort_key
from quantir.loops.reader.routines.writer import Writer, as_index, below, check_sizes, counted, routine
from quantir.loops.reader.state import Reader
from quantir.loops.reader.views import element
from quantir.loops.tensors import Tensor

_SPARE = 128
"""Room for candidates, beyond twice the number of ranks."""

_COST = 16

KeyAt = Callable[[Index], Expr]


def _entries(r: Writer, room: Index, key_at: KeyAt, size: Index, filled: Index) -> Entries:
    """Entries for a row of `size` elements, with the first `filled` of those in them."""
    position = I32 if (size.static or 2**31) < 2**31 else I64
    entries = Entries.of(r, room, key_at(ZERO).dtype, position)
    r.fill(filled, lambda i: (entries.keys[(i,)], key_at(i)))
    r.fill(filled, lambda i: (entries.positions[(i,)], i))
    return entries


def _keep_in_order(r: Writer, key_at: KeyAt, size: Index, stop: Index) -> Entries:
    """For a few ranks: each candidate is inserted among the best so far."""
    entries = _entries(r, stop, key_at, size, stop)
    entries.sort(stop, 0, stop)
    if stop is not size:
        limit = r.let(entries.keys[(stop - 1,)])
        with keys_below(r, key_at, stop, size, limit) as (key, position):
            entries.insert(stop - 1, 0, key, position)
            r.store(limit, entries.keys[(stop - 1,)])
    return entries


def _collect(r: Writer, key_at: KeyAt, size: Index, first: Index, stop: Index) -> Entries:
    """For any ranks: candidates are collected, and the worst are dropped whenever there is no more room."""
    room = least(size, stop * 2 + _SPARE)
    entries = _entries(r, size if room.static is None else room, key_at, size, room)
    filled = r.counter(room)
    if room is not size:
        dtype = entries.keys.dtype
        limit = r.let(const(np.iinfo(dtype).max, dtype))
        with keys_below(r, key_at, room, size, limit) as (key, position):
            with r.when(at_least(filled, room)):
                entries.sort(filled, stop - 1, stop)
                r.store(limit, entries.keys[(stop - 1,)])
                r.store(filled, stop)
            entries.put(filled, key, position)
            r.store(filled, filled + 1)
    entries.sort(filled, first, stop)
    return entries


def _rank(
    reader: Reader, op: Argsort | PartialArgsort, x: Tensor, count: Index, ranks: Tensor | None
) -> Tensor:
    before, size, after = x.shape[: op.axis], x.shape[op.axis], x.shape[op.axis + 1 :]
    result = Tensor((*before, count, *after), I64, reader.node)
    with routine(reader, product([*before, *after]), size * _COST) as r:
        row = delinearize(r.row, [*before, *after])

        def at(position: Index) -> list[Index]:
            return [*row[: op.axis], position, *row[op.axis :]]

        def key_at(position: Index) -> Expr:
            return sort_key(x[at(position)], op.descending, op.unsigned)

        first = ZERO if ranks is None else as_index(element(reader, ranks, at(ZERO) if ranks.shape else ()))
        fits = at_least(first, 0) & at_least(size - count, first)
        with r.checked(fits, "a rank is out of range."), r.when(below(0, count)):
            stop = first + count
            if 0 < (stop.static or 0) <= 2 * SHORT:
                entries = _keep_in_order(r, key_at, size, stop)
            else:
                entries = _collect(r, key_at, size, first, stop)
            r.fill(count, lambda i: (result[at(i)], as_index(entries.positions[(first + i,)])))
    return result


def argsort(reader: Reader, op: Argsort, x: Tensor) -> Tensor:
    return _rank(reader, op, x, x.shape[op.axis], None)


def partial_argsort(
    reader: Reader, op: PartialArgsort, x: Tensor, count: Tensor, first: Tensor | None = None
) -> Tensor:
    if first is not None and first.shape:
        check_sizes(reader, first.shape, [ONE if axis == op.axis else n for axis, n in enumerate(x.shape)])
    return _rank(reader, op, x, counted(reader, op.shape[op.axis], count), first)
