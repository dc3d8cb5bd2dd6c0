"""Combining the rows of an embedding bag as they are read."""

from __future__ import annotations

from quantir.graph.bags import EmbeddingBag
from quantir.loops.expr import (
    F32,
    FALSE,
    TRUE,
    Expr,
    apply,
    at_least,
    const,
    equal,
    guard,
    least,
    select,
    value_of,
    within,
)
from quantir.loops.index import Index
from quantir.loops.reader.routines.writer import as_index, check_sizes, routine
from quantir.loops.reader.state import Reader
from quantir.loops.tensors import Tensor

_USUAL_BAG = 8
_CACHE_LINE = 64

_AHEAD = 16
"""How many entries ahead a row is fetched. No hardware can guess where the next one lies."""


def _embedding_bag(
    reader: Reader,
    op: EmbeddingBag,
    table: Tensor,
    indices: Tensor,
    starts: Tensor,
    ends: Tensor,
    weights: Tensor | None = None,
) -> Tensor:
    check_sizes(reader, [ends.size, (weights or indices).size], [starts.size, indices.size])
    (height, width), dtype = table.shape, table.dtype if table.dtype.itemsize >= 4 else F32
    result, per_line = (
        Tensor((starts.size, width), table.dtype, reader.node),
        _CACHE_LINE // table.dtype.itemsize,
    )
    with routine(reader, starts.size, width * _USUAL_BAG) as r:
        start, end = (r.counter(as_index(bounds[(r.row,)])) for bounds in (starts, ends))
        previous = as_index(guard(at_least(r.row, 1), ends[(r.row - 1,)], value_of(0)))
        fits = equal(start, previous) & within(start, indices.size + 1) & within(end, indices.size + 1)
        totals, is_empty = r.array(width, dtype), r.let(TRUE)
        r.fill(width, lambda j: (totals[(j,)], const(0, dtype)))
        with r.checked(fits & at_least(end, start), "an offset is out of range."), r.loop(end - start) as i:
            entry = r.counter(as_index(indices[(start + i,)]))
            later = r.counter(as_index(indices[(least(start + i + _AHEAD, indices.size - 1),)]))
            with r.when(within(later, height)), r.loop(width.ceil_div(per_line)) as line:
                r.prefetch(table[later, line * per_line])

            def combined(j: Index) -> Expr:
                term, total = table[entry, j].to(dtype), totals[(j,)]
                term = term if weights is None else term * weights[(start + i,)].to(dtype)
                if op.function == "add":
                    return total + term
                return select(is_empty, term, apply("arith.maximumf", term, total))

            is_counted = value_of(entry).compare("ne", op.padding)
            with r.checked(within(entry, height), "an index is out of range."), r.when(is_counted):
                r.fill(width, lambda j: (totals[(j,)], combined(j)))
                r.store(is_empty, FALSE)
        r.fill(width, lambda j: (result[r.row, j], totals[(j,)].to(table.dtype)))
    return result


ROUTINES = {EmbeddingBag: _embedding_bag}
