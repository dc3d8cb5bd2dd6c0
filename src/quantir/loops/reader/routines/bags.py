"""Combining the rows of an embedding bag as they are read."""

from __future__ import annotations

import operator
from functools import reduce

from quantir.graph.bags import EmbeddingBag
from quantir.loops.combiners import identity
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
    select,
    value_of,
    within,
)
from quantir.loops.index import Index
from quantir.loops.reader.routines.writer import Writer, as_index, check_sizes, routine
from quantir.loops.reader.state import Reader
from quantir.loops.tensors import Tensor
from quantir.runtime.targets import CACHE_LINE

_USUAL_BAG = 8

_TOGETHER = 4
"""How many rows are combined between a load and a store of the totals."""

_BYTES_AHEAD = 4096
"""About how far ahead rows are fetched. No hardware can guess where the next one lies."""


def _prefetch(r: Writer, table: Tensor, indices: Tensor, at: Index, count: int) -> None:
    width, itemsize = table.shape[1], table.dtype.itemsize
    ahead = min(max(_BYTES_AHEAD // max(width.estimate() * itemsize, 1), _TOGETHER), 4 * _TOGETHER)
    with r.when(at_least(indices.size, at + ahead + count)):
        entries = [r.counter(as_index(indices[(at + ahead + i,)])) for i in range(count)]
        with r.loop((width * itemsize).ceil_div(CACHE_LINE)) as line:
            for entry in entries:
                r.prefetch(table[entry, line * (CACHE_LINE // itemsize)])


def embedding_bag(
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
    result = Tensor((starts.size, width), table.dtype, reader.node)
    combiner = "arith.addf" if op.function == "add" else "arith.maximumf"

    def take(count: int) -> None:
        _prefetch(r, table, indices, at, count)
        entries = [r.let(indices[(at + i,)]) for i in range(count)]
        counts = [TRUE if op.padding < 0 else entry.compare("ne", op.padding) for entry in entries]

        def combined(j: Index) -> Expr:
            total: Expr = totals[(j,)]
            for i, entry in enumerate(entries):
                term = table[as_index(entry), j].to(dtype)
                term = term if weights is None else term * weights[(at + i,)].to(dtype)
                total = select(counts[i], apply(combiner, term, total), total)
            return total

        inside = (entry.compare("ult", value_of(height)) for entry in entries)
        with r.checked(reduce(operator.and_, inside), "an index is out of range."):
            r.fill(width, lambda j: (totals[(j,)], combined(j)))
        r.store(has_rows, reduce(operator.or_, counts, has_rows))
        r.store(at, at + count)

    with routine(reader, starts.size, width * _USUAL_BAG) as r:
        at, end = (r.counter(as_index(bounds[(r.row,)])) for bounds in (starts, ends))
        previous = as_index(guard(at_least(r.row, 1), ends[(r.row - 1,)], value_of(0)))
        fits = equal(at, previous) & within(at, indices.size + 1) & within(end, indices.size + 1)
        totals, has_rows = r.array(width, dtype), r.let(FALSE)
        r.fill(width, lambda j: (totals[(j,)], identity(combiner, dtype)))
        with r.checked(fits & at_least(end, at), "an offset is out of range."):
            for count in (_TOGETHER, 1):
                with r.while_(at_least(end, at + count)):
                    take(count)
        r.fill(
            width,
            lambda j: (result[r.row, j], select(has_rows, totals[(j,)], const(0, dtype)).to(table.dtype)),
        )
    return result
