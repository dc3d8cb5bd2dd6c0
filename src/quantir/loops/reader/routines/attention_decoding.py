"""Attention for one query at a time, as in decoding, whose time goes to reading the keys and values.

So the query heads that share a key head go through it together. And since there may be fewer key heads than
threads, a row of the routine takes only one range of the keys. It leaves

    peak = max(scores),  totals = [values, 1].T @ exp(scores - peak)

for `merge` to combine. Ranges start at fixed positions, and one that is hidden adds exact zeros. A result
therefore depends neither on the threads nor on how many hidden keys follow those that the query sees.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from quantir.loops.expr import I64, Expr, Reduce, const, index_of, least, multiply_add
from quantir.loops.index import ZERO, Index, Var, delinearize, index, product
from quantir.loops.reader.routines.attention_masks import Visible, mask_by_lanes, masked_score, scaled_score
from quantir.loops.reader.routines.attention_operands import Element, Operand, Operands, Span
from quantir.loops.reader.routines.attention_steps import Heads, ordered_dot, softmax_exp
from quantir.loops.reader.routines.writer import Matrix, Writer, greatest, routine
from quantir.loops.reader.state import Reader
from quantir.loops.tensors import Load, Tensor
from quantir.runtime.targets import CACHE_LINE

_RANGE = 256
"""The keys in a row of the routine."""

_STEP, _AHEAD = 16, 32
"""The keys or values that are taken between two runs of prefetches, and how far ahead those reach."""

_LANES = 8
"""The partial sums of a score."""

_SUMS = 12
"""The vectors that are summed side by side."""


def attend_by_ranges(
    reader: Reader, x: Operands, queries: Index, span: Span, visible: Visible, block: int
) -> Tensor:
    """[batch..., query, range, channel] for the first `queries`: the totals, and then the peak.

    `visible` is for blocks of `block` queries.
    """
    ranges, groups = span.size.ceil_div(_RANGE), x.groups(x.sharing)
    partial = Tensor((*x.batch, queries, ranges, x.width + _LANES), x.dtype, reader.node)
    masks = [mask_by_lanes(reader, mask, x.scores, ZERO, 1) for mask in x.masks]
    cost = min(span.size.static or _RANGE, _RANGE) * x.sharing // 2 * (x.depth + x.width).estimate() // 2
    with routine(reader, product([*groups, queries, ranges]), cost) as r:
        *place, query, number = delinearize(r.row, [*groups, queries, ranges])
        heads = Heads(place, x.sharing)
        first, end, _ = heads.visible(visible, query // block)
        end = least(end, query + 1 - span.start) if x.op.causal else end
        start = r.counter(greatest(first, number * _RANGE))
        count = r.counter(greatest(least(end, (number + 1) * _RANGE) - start, 0))
        with r.when(span.check(heads.first)):
            _Range(r, x, span, heads, query, start, count).attend(masks, partial, number)
    return partial


@dataclass(frozen=True)
class _Range:
    """`count` keys of `span` from `start` on, and one query in each of `heads`."""

    r: Writer
    x: Operands
    span: Span
    heads: Heads
    query: Index
    start: Index
    count: Index

    def attend(self, masks: Sequence[Element], partial: Tensor, number: Index) -> None:
        r, x, heads, width = self.r, self.x, self.heads, self.x.width
        scores = r.matrix(heads.count, _RANGE + _STEP, x.dtype)
        steps = r.counter(self.count.ceil_div(_STEP))

        def result(head: Index, channel: Index) -> Load:
            return partial[*heads.place(head), self.query, number, channel]

        self._multiply_keys(scores, steps)
        with r.loop(heads.count) as head:

            def mask(key: Index) -> tuple[Load, Expr]:
                at = heads.place(head), self.query, self.span.start + self.start + key
                return scores(head, key), masked_score(
                    x.op, scaled_score(x.op, scores(head, key)), [each(*at) for each in masks]
                )

            # Hidden scores fill the last step, so that the softmax needs only whole vectors.
            r.fill(self.count, mask)
            r.fill(_STEP, lambda key: (scores(head, self.count + key), const(-math.inf, x.dtype)))
            score = scores(head, index(key := Var(steps * _STEP)))
            peak = r.let(Reduce("arith.maximumf", (key,), score, x.least_peak))
            r.nest(
                [steps, _STEP],
                1,
                lambda step, k, _: (at := scores(head, step * _STEP + k), softmax_exp(at - peak)),
            )
            r.fill(width, lambda channel: (result(head, channel), const(0, x.dtype)))
            r.store(result(head, width), Reduce("arith.addf", (key,), score, score.like(0)))
            r.store(result(head, width + 1), peak)

        with r.loop(steps) as step:
            self._add_values(scores, step * _STEP, result)

    def _multiply_keys(self, scores: Matrix, steps: Index) -> None:
        r, x, heads, depth = self.r, self.x, self.heads, self.x.depth
        query = r.matrix(heads.count, depth, x.dtype)

        def fetch(head: Index, c: Index, _: Index) -> tuple[Load, Expr]:
            return query(head, c), x.query(heads.place(head), self.query, c)

        def multiply(head: Index, key: Index, _: Index) -> tuple[Load, Expr]:
            c = index(channel := Var(depth))
            term = self.span.key(heads.first, self.start + key, c) * query(head, c)
            return scores(head, key), Reduce("arith.addf", (channel,), term, term.like(0))

        r.nest([heads.count, depth], 1, fetch)
        if self.span.key.is_contiguous and depth % _LANES is ZERO:
            with r.loop(steps) as step:
                self._add_lanes(self._multiply_by_lanes(query, step * _STEP), scores, step * _STEP)
        else:
            r.nest([heads.count, self.count], 1, multiply)

    def _multiply_by_lanes(self, query: Matrix, first: Index) -> Matrix:
        """The partial sums of each head's scores for a step of keys. Those past the last key repeat it."""
        r, heads, depth, keys = self.r, self.heads, self.x.depth, self.span.key
        sums, rows = r.matrix(heads.count * _STEP, _LANES, self.x.dtype), r.array(_STEP, I64)
        r.fill(_STEP, lambda own: (rows[(own,)], self.start + least(first + own, self.count - 1)))
        tile = self._side_by_side(_STEP)
        with r.loop(_STEP // tile) as number:

            def multiply(lane: Index, member: Index) -> tuple[Load, Expr]:
                own, head = number * tile + member // heads.count, member % heads.count

                def factors(part: Index) -> tuple[Expr, Expr]:
                    c = part * _LANES + lane
                    return keys(heads.first, index_of(rows[(own,)]), c), query(head, c)

                return sums(head * _STEP + own, lane), ordered_dot(depth // _LANES, factors)

            self._prefetch(keys, first + number * tile, tile, depth)
            r.nest([_LANES], tile * heads.count, multiply)
        return sums

    def _add_lanes(self, sums: Matrix, scores: Matrix, first: Index) -> None:
        """Transposed, the partial sums of several scores are added side by side."""
        r, count = self.r, self.heads.count
        columns = r.matrix(count * _STEP, _LANES, self.x.dtype)

        def transpose(square: Index, lane: Index, row: Index) -> tuple[Load, Expr]:
            return columns(square * _LANES + lane, row), sums(square * _LANES + row, lane)

        def add(head: Index, part: Index, own: Index, _: Index) -> tuple[Load, Expr]:
            terms = (columns(head * _STEP + part * _LANES + lane, own) for lane in range(_LANES))
            return scores(head, first + part * _LANES + own), functools.reduce(operator.add, terms)

        r.nest([count * _STEP // _LANES, _LANES], _LANES, transpose)
        r.nest([count, _STEP // _LANES, _LANES], 1, add)

    def _add_values(self, weights: Matrix, first: Index, totals: Matrix) -> None:
        """A step of values, in strips of channels."""
        r, heads, width, values = self.r, self.heads, self.x.width, self.span.value
        count = r.counter(least(self.count - first, _STEP))
        lanes, vectors, strips = width, 1, 1
        if width.static and width.static % _LANES == 0:
            lanes, vectors = index(_LANES), self._side_by_side(width.static // _LANES)
            strips = width.static // _LANES // vectors
        with r.loop(strips) as strip:

            def add(lane: Index, member: Index) -> tuple[Load, Expr]:
                c, head = (strip * vectors + member // heads.count) * lanes + lane, member % heads.count

                def factors(k: Index) -> tuple[Expr, Expr]:
                    return values(heads.first, self.start + first + k, c), weights(head, first + k)

                return totals(head, c), totals(head, c) + ordered_dot(count, factors)

            rows = -(-_STEP // strips)
            self._prefetch(values, first + strip * rows, rows, width)
            r.nest([lanes], vectors * heads.count, add)

    def _side_by_side(self, count: int) -> int:
        """The most of `count` vectors that divides it, and whose sums for all heads fit the registers."""
        return next(each for each in range(_SUMS // self.heads.count, 0, -1) if count % each == 0)

    def _prefetch(self, operand: Operand, first: Index, rows: int, channels: Index) -> None:
        if operand.is_contiguous and channels.static:
            with self.r.loop(rows) as own:
                for c in range(0, channels.static, CACHE_LINE // operand.stored_as.itemsize):
                    self.r.prefetch(operand(self.heads.first, self.start + first + own + _AHEAD, index(c)))


def merge(r: Writer, x: Operands, partials: Sequence[Tensor], at: Sequence[Index]) -> Matrix:
    """The totals of the head and query `at`, as a column, from those of all its ranges in order."""
    totals, peak = r.matrix(x.width + 1, 1, x.dtype), r.let(x.least_peak)
    for partial in partials:
        number = Var(partial.shape[-2])
        r.store(peak, Reduce("arith.maximumf", (number,), partial[*at, number, x.width + 1], peak))
    r.fill(x.width + 1, lambda c: (totals(c, ZERO), const(0, x.dtype)))

    def add(partial: Tensor, number: Index) -> None:
        weight = r.let(softmax_exp(partial[*at, number, x.width + 1] - peak))
        r.fill(
            x.width + 1,
            lambda c: (old := totals(c, ZERO), multiply_add(partial[*at, number, c], weight, old)),
        )

    for partial in partials:
        with r.loop(partial.shape[-2]) as each:
            add(partial, each)
    return totals
