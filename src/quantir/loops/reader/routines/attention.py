"""Attention in tiles, with an online softmax, so that no more than one block of scores ever exists.

A row of the routine is one head's block of queries. They lie in the lanes of vectors, so keys and values are
read in place, and no step has to combine lanes. For each block of keys:

    scores = mask(keys @ queries)
    peak'  = max(peak, scores)
    totals = totals * exp(peak - peak') + [values, 1].T @ exp(scores - peak')

The column of ones gives the sum that `totals` are divided by at the end. A few queries, as in decoding, would
leave most lanes empty. They run the same steps one at a time, with channels and keys in the lanes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import ml_dtypes

from quantir.graph.attention import Attention
from quantir.loops.expr import (
    F32,
    I32,
    SOFTMAX_EXP,
    Carried,
    DType,
    Expr,
    Fold,
    Reduce,
    apply,
    at_least,
    const,
    guard,
    least,
    multiply_add,
    select,
    value_of,
)
from quantir.loops.index import ONE, Index, Indexable, Var, delinearize, index, product
from quantir.loops.reader.routines.attention_operands import (
    Element,
    Span,
    clamped,
    common_batch,
    mask_by_lanes,
    masked_score,
    matrices,
    spans,
    two_matmuls,
)
from quantir.loops.reader.routines.writer import Writer, check_sizes, greatest, routine
from quantir.loops.reader.state import Reader
from quantir.loops.tensors import Load, Tensor

_FEWEST_FOR_A_BLOCK = 3
_NARROW, _WIDE = 16, 32
"""The queries in a block. More of them share each key, but leave more lanes empty in the last block."""

_BLOCKS_TO_COPY_FOR = 4
"""With this many blocks to read them, keys and values are worth gathering from between other heads'."""

_KEYS = 96
"""The keys in a block, whose scores and values then stay in the first-level cache."""

_TILE = 6
"""The keys or channels that are summed side by side: with two vectors of queries they fill 12 registers."""


def attention(
    reader: Reader, op: Attention, query: Tensor, key: Tensor, value: Tensor, *masks: Tensor
) -> Tensor:
    dtype = query.dtype if query.dtype.itemsize >= 4 else F32
    (queries, depth), (keys, width) = query.shape[-2:], value.shape[-2:]
    check_sizes(reader, key.shape[-2:], (keys, depth))
    batch, block = common_batch(query, key, value), _choose_block(queries)
    blocks = queries.ceil_div(block)
    padded = Tensor((*batch, blocks * block, width), dtype, reader.node)
    reused = (blocks.static or 0) >= _BLOCKS_TO_COPY_FOR
    read = partial(matrices, reader, batch=batch, dtype=dtype, reused=reused)
    operands = read(query, reused=False), spans(reader, key, value, read)
    shape = (*batch, queries, keys)

    matmuls = two_matmuls(batch, queries, keys, depth, width)
    with routine(reader, product(batch) * blocks, keys * (depth + width) * block // 8, matmuls) as r:
        *place, number = delinearize(r.row, [*batch, blocks])
        head = _Head(r, op, dtype, place, (queries, keys, depth, width), padded, *operands)
        few = at_least(_FEWEST_FOR_A_BLOCK - 1, queries)
        if block == 1 or queries.static is None:
            with r.when(few), r.loop(ONE if block == 1 else queries) as lane:
                head.attend(
                    number + lane, 1, [mask_by_lanes(reader, mask, shape, number, 1) for mask in masks]
                )
        if block > 1:
            by_lanes = [mask_by_lanes(reader, mask, shape, number, block) for mask in masks]
            with r.when(at_least(queries, _FEWEST_FOR_A_BLOCK)):
                head.attend(number * block, block, by_lanes)
    return reader.define((*batch, queries, width), lambda at: padded[at].to(query.dtype))


@dataclass(frozen=True)
class _Head:
    r: Writer
    op: Attention
    dtype: DType
    place: Sequence[Index]
    sizes: tuple[Index, Index, Index, Index]
    result: Tensor
    query: Element
    spans: Sequence[Span]

    def attend(self, first: Index, lanes: int, masks: Sequence[Element]) -> None:
        """The queries from `first` on. Lanes past the last query repeat it."""
        r, (queries, _, depth, width), tile = self.r, self.sizes, _TILE if lanes > 1 else 1
        query, scores, totals = (self._matrix(rows, lanes) for rows in (depth, _KEYS, width + tile))
        peak, decay = (self._matrix(1, lanes) for _ in range(2))

        def score(span: Span, own: Index, lane: Index) -> Expr:
            key = span.start + own
            total = _dot(depth, lanes, lambda c: (span.key(self.place, own, c), query(c, lane)))
            total = masked_score(self.op, total, [mask(self.place, first + lane, key) for mask in masks])
            if not self.op.causal or lanes == 1:
                return total
            is_seen = value_of(lane).to(I32).compare("sge", value_of(greatest(key - first, 0)).to(I32))
            return select(is_seen, total, total.like(-math.inf))

        def score_block(span: Span, start: Index, count: Index) -> None:
            last = span.stop - span.start - 1
            r.nest(
                [count.ceil_div(tile), lanes],
                tile,
                lambda t, lane, k: (
                    scores(t * tile + k, lane),
                    score(span, least(start + t * tile + k, last) if tile > 1 else start + t, lane),
                ),
            )

        def weigh_block(count: Index) -> None:
            r.fill(lanes, lambda lane: (decay(0, lane), peak(0, lane)))
            r.fill(
                lanes,
                lambda lane: (
                    peak(0, lane),
                    _largest(count, lanes, peak(0, lane), lambda k: scores(k, lane)),
                ),
            )
            r.fill(lanes, lambda lane: (decay(0, lane), _exp(decay(0, lane) - peak(0, lane))))
            r.nest(
                [count, lanes], 1, lambda k, lane, _: (scores(k, lane), _exp(scores(k, lane) - peak(0, lane)))
            )

        def add_block(span: Span, start: Index, count: Index) -> None:
            def add(c: Index, lane: Index, factor: Callable[[Index, Index], Expr]) -> tuple[Load, Expr]:
                total = _dot(count, lanes, lambda k: (factor(start + k, c), scores(k, lane)))
                return totals(c, lane), multiply_add(totals(c, lane), decay(0, lane), total)

            def value_or_one(key: Index, c: Index) -> Expr:
                return guard(at_least(c, width), const(1, self.dtype), value(key, c))

            value, rest = partial(span.value, self.place), width % tile
            r.nest([width // tile, lanes], tile, lambda t, lane, c: add(t * tile + c, lane, value))
            r.nest(
                [lanes], (rest + 1).static or tile, lambda lane, c: add(width - rest + c, lane, value_or_one)
            )

        r.nest(
            [depth],
            lanes,
            lambda c, lane: (
                query(c, lane),
                self.query(self.place, clamped(first + lane, queries, lanes), c),
            ),
        )
        r.nest([width + tile, lanes], 1, lambda c, lane, _: (totals(c, lane), const(0, self.dtype)))
        # A finite start keeps a block of hidden keys from giving -inf - -inf.
        r.fill(lanes, lambda lane: (peak(0, lane), const(ml_dtypes.finfo(self.dtype).min, self.dtype)))
        for span in self.spans:
            stop = least(span.stop, first + lanes) if self.op.causal else span.stop
            with r.blocks(0, stop - span.start, _KEYS) as (start, count):
                count = r.counter(count) if count.static is None else count
                score_block(span, start, count)
                weigh_block(count)
                add_block(span, start, count)
        self._finish(first, lanes, totals)

    def _finish(self, first: Index, lanes: int, totals: Callable[[Indexable, Indexable], Load]) -> None:
        _, keys, _, width = self.sizes
        run = math.gcd(width.static or 1, lanes, 8)

        def output(c: Index, lane: Index) -> tuple[Load, Expr]:
            total = totals(width, lane)
            is_defined = total.compare("ogt", 0) if self.op.zero_nan else at_least(keys, 1)
            mean = select(is_defined, totals(c, lane) * (total.like(1) / total), total.like(0))
            return self.result[*self.place, first + lane, c], mean

        self.r.nest([width // run, lanes], run, lambda t, lane, c: output(t * run + c, lane))

    def _matrix(self, rows: Indexable, lanes: int) -> Callable[[Indexable, Indexable], Load]:
        array = self.r.array(index(rows) * lanes, self.dtype)
        return lambda row, lane: array[(index(row) * lanes + lane,)]


def _exp(x: Expr) -> Expr:
    return apply(SOFTMAX_EXP if x.dtype == F32 else "math.exp", x)


def _dot(count: Index, lanes: int, factors: Callable[[Index], tuple[Expr, Expr]]) -> Expr:
    """Each lane sums in order. A lone query's terms may themselves be spread over lanes."""
    a, b = factors(index(var := Var(count)))
    if lanes == 1:
        return Reduce("arith.addf", (var,), a * b, a.like(0))
    return Fold((var,), [total := Carried(a.dtype)], [a.like(0)], [multiply_add(a, b, total)])


def _largest(count: Index, lanes: int, initial: Expr, term: Callable[[Index], Expr]) -> Expr:
    """It need not see a NaN, which reaches the result through its own exponential."""
    x = term(index(var := Var(count)))
    if lanes == 1:
        return Reduce("arith.maximumf", (var,), x, initial)
    return Fold((var,), [top := Carried(x.dtype)], [initial], [select(x.compare("ogt", top), x, top)])


def _choose_block(queries: Index) -> int:
    if queries.static is None:
        return _NARROW
    if queries.static < _FEWEST_FOR_A_BLOCK:
        return 1
    return _WIDE if -queries.static % _WIDE < max(_NARROW, queries.static // 50) else _NARROW
