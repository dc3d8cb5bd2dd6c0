"""Attention in tiles, with an online softmax, so that no more than one block of scores ever exists.

A row of the routine is a block of queries. They lie in the lanes of vectors, so keys and values are read in
place, and no step has to combine lanes. For each block of keys:

    scores = mask(keys @ queries)
    peak'  = max(peak, scores)
    totals = totals * exp(peak - peak') + [values, 1].T @ exp(scores - peak')

The column of ones gives the sum that `totals` are divided by at the end. A few queries would leave most lanes
empty, so they get their totals from `attention_decoding`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from quantir.graph.attention import Attention
from quantir.loops.expr import (
    I32,
    Carried,
    Computed,
    Expr,
    Fold,
    at_least,
    const,
    guard,
    least,
    multiply_add,
    select,
    value_of,
)
from quantir.loops.index import ZERO, Index, Var, delinearize, index, product, substitute
from quantir.loops.node import Node, find, rewrite
from quantir.loops.reader.routines.attention_decoding import attend_by_ranges, merge
from quantir.loops.reader.routines.attention_masks import (
    Visible,
    mask_by_lanes,
    masked_score,
    scaled_score,
    visible_keys,
)
from quantir.loops.reader.routines.attention_operands import (
    Element,
    Operand,
    Operands,
    clamped,
    read_operands,
    two_matmuls,
)
from quantir.loops.reader.routines.attention_steps import Heads, ordered_dot, softmax_exp
from quantir.loops.reader.routines.writer import Matrix, Writer, greatest, routine
from quantir.loops.reader.state import Reader
from quantir.loops.tensors import Load, Tensor
from quantir.loops.transforms.accesses import accesses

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
    queries = query.shape[-2]
    lanes = _choose_block(queries)
    blocks, is_few = queries.ceil_div(lanes), at_least(_FEWEST_FOR_A_BLOCK - 1, queries)
    x = read_operands(
        reader, op, query, key, value, masks, reused=(blocks.static or 0) >= _BLOCKS_TO_COPY_FOR
    )
    padded = Tensor((*x.batch, blocks * lanes, x.width), x.dtype, reader.node)
    visible = [visible_keys(reader, op, masks, x.scores, lanes, span) for span in x.spans]

    partials, few = [], queries
    if lanes == 1 or queries.static is None:
        few = queries if lanes == 1 else reader.bound(select(is_few, value_of(queries), value_of(0)))
        partials = [
            attend_by_ranges(reader, x, few, *pair, lanes) for pair in zip(x.spans, visible, strict=True)
        ]

    # Heads that share a block of half floats widen it once.
    count = x.sharing if lanes > 1 and any(span.is_narrow for span in x.spans) else 1
    work = x.keys * (x.depth + x.width) * (lanes * count) // 8 if lanes > 1 else x.width * 2
    matmuls = two_matmuls(x.batch, queries, x.keys, x.depth, x.width)
    with routine(reader, product(x.groups(count)) * blocks, work, matmuls) as r:
        *group, number = delinearize(r.row, [*x.groups(count), blocks])
        heads = Heads(group, count)
        if partials:
            with r.when(is_few), r.loop(count) as member, r.loop(1 if lanes == 1 else few) as lane:
                at = [*heads.place(member), number + lane]
                _divide(r, x, merge(r, x, partials, at), 1, padded, at)
        if lanes > 1:
            by_lanes = [mask_by_lanes(reader, mask, x.scores, number, lanes) for mask in masks]
            with r.when(at_least(queries, _FEWEST_FOR_A_BLOCK)):
                _Block(r, x, heads, number, lanes, by_lanes).attend(visible, padded)
    return reader.define((*x.batch, queries, x.width), lambda at: padded[at].to(query.dtype))


class _Block:
    """The same block of queries in each of `heads`. Lanes past the last query repeat it."""

    def __init__(
        self, r: Writer, x: Operands, heads: Heads, number: Index, lanes: int, masks: Sequence[Element]
    ) -> None:
        self.r, self.x, self.heads, self.number, self.lanes, self.masks = r, x, heads, number, lanes, masks
        self.first = number * lanes
        self.query, self.totals, self.peak = map(self._for_each_head, (x.depth, x.width + _TILE, index(1)))
        self.scores, self.decay = (r.matrix(rows, lanes, x.dtype) for rows in (_KEYS, 1))

    def _for_each_head(self, rows: Index) -> Callable[[Index, Index, Index], Load]:
        matrix = self.r.matrix(rows * self.heads.count, self.lanes, self.x.dtype)
        return lambda head, row, lane: matrix(head * rows + row, lane)

    def attend(self, visible: Sequence[Visible], result: Tensor) -> None:
        r, x, heads, lanes = self.r, self.x, self.heads, self.lanes
        with r.loop(heads.count) as head:
            self._start(head)
        for span, seen in zip(x.spans, visible, strict=True):
            first, end, clear = heads.visible(seen, self.number)
            if x.op.causal:
                end, clear = (
                    least(end, self.first + lanes - span.start),
                    least(clear, self.first - span.start),
                )
            with r.when(span.check(heads.first)), r.blocks(first, end, _KEYS) as (start, count):
                count = r.counter(count) if count.static is None else count
                keys, values = (
                    self._rows(span.key, start, count, x.depth),
                    self._rows(span.value, start, count, x.width),
                )
                with r.loop(heads.count) as head:
                    self._score(head, keys, count)
                    if self.masks or x.op.causal:
                        skipped = ZERO if clear is ZERO else r.counter(greatest(clear - start, 0))
                        self._mask(head, span.start + start, skipped, count)
                    self._weigh(head, count)
                    self._add(head, values, count)
        with r.loop(heads.count) as head:
            _divide(r, x, partial(self.totals, head), lanes, result, [*heads.place(head), self.first])

    def _start(self, head: Index) -> None:
        r, x, lanes, place = self.r, self.x, self.lanes, self.heads.place(head)

        def transpose(c: Index, lane: Index) -> tuple[Load, Expr]:
            return self.query(head, c, lane), x.query(place, clamped(self.first + lane, x.queries, lanes), c)

        r.nest([x.depth], lanes, transpose)
        r.nest(
            [x.width + _TILE, lanes], 1, lambda c, lane, _: (self.totals(head, c, lane), const(0, x.dtype))
        )
        r.fill(lanes, lambda lane: (self.peak(head, ZERO, lane), x.least_peak))

    def _rows(
        self, operand: Operand, start: Index, count: Index, channels: Index
    ) -> Callable[[Index, Index], Expr]:
        """A block of keys or values. Each element is broadcast, so half floats are widened beforehand."""

        def element(row: Index, c: Index) -> Expr:
            return operand(self.heads.first, start + row, c)

        if operand.stored_as == self.x.dtype:
            return element
        wide = self.r.matrix(_KEYS, channels, self.x.dtype)
        self.r.nest([count, channels], 1, lambda row, c, _: (wide(row, c), element(row, c)))
        return wide

    def _score(self, head: Index, keys: Callable[[Index, Index], Expr], count: Index) -> None:
        def score(t: Index, lane: Index, k: Index) -> tuple[Load, Expr]:
            own = least(t * _TILE + k, count - 1)
            total = ordered_dot(self.x.depth, lambda c: (keys(own, c), self.query(head, c, lane)))
            return self.scores(t * _TILE + k, lane), scaled_score(self.x.op, total)

        self.r.nest([count.ceil_div(_TILE), self.lanes], _TILE, score)

    def _mask(self, head: Index, start: Index, skipped: Index, count: Index) -> None:
        """The scores of the keys from `start` on, but for the first few, which all the queries see."""
        op, row, own_lane = self.x.op, Var(_KEYS), Var(self.lanes)
        entries = [mask(self.heads.place(head), self.first + own_lane, start + row) for mask in self.masks]
        entries = [self._without_gathers(entry, own_lane, row) for entry in entries]

        def mask(k: Index, lane: Index, _: Index) -> tuple[Load, Expr]:
            place, at = self.scores(skipped + k, lane), {row: skipped + k, own_lane: lane}
            # Adding zero keeps LLVM from making a masked store of the choice, which is slow on AMD's CPUs.
            score = masked_score(op, place + 0.0, [substitute(each, at) for each in entries])
            if not op.causal:
                return place, score
            first_to_see = value_of(greatest(start + skipped + k - self.first, 0)).to(I32)
            return place, select(
                value_of(lane).to(I32).compare("sge", first_to_see), score, score.like(-math.inf)
            )

        self.r.nest([count - skipped, self.lanes], 1, mask)

    def _without_gathers(self, entry: Expr, lane: Var, key: Var) -> Expr:
        """What a mask reads for each query, such as its position, is fetched once for a block of keys."""
        fetched: dict[Node, Load] = {}
        for load, _, is_plain in accesses(entry):
            if is_plain and lane in load.vars and key not in load.vars and find(Computed, load):
                fetched[load] = self.r.array(self.lanes, load.dtype)[(lane,)]
                self.r.fill(self.lanes, partial(_assignment, fetched[load], load, lane))
        return rewrite(entry, fetched.get)

    def _weigh(self, head: Index, count: Index) -> None:
        r, lanes, scores = self.r, self.lanes, self.scores
        peak, decay = partial(self.peak, head, ZERO), partial(self.decay, ZERO)
        r.fill(lanes, lambda lane: (decay(lane), peak(lane)))
        r.fill(lanes, lambda lane: (peak(lane), _largest(count, peak(lane), lambda k: scores(k, lane))))
        r.fill(lanes, lambda lane: (decay(lane), softmax_exp(decay(lane) - peak(lane))))
        r.nest(
            [count, lanes], 1, lambda k, lane, _: (scores(k, lane), softmax_exp(scores(k, lane) - peak(lane)))
        )

    def _add(self, head: Index, values: Callable[[Index, Index], Expr], count: Index) -> None:
        r, width, lanes = self.r, self.x.width, self.lanes

        def add(c: Index, lane: Index, factor: Callable[[Index, Index], Expr]) -> tuple[Load, Expr]:
            total, old = (
                ordered_dot(count, lambda k: (factor(k, c), self.scores(k, lane))),
                self.totals(head, c, lane),
            )
            return old, multiply_add(old, self.decay(ZERO, lane), total)

        def value_or_one(key: Index, c: Index) -> Expr:
            return guard(at_least(c, width), const(1, self.x.dtype), values(key, c))

        rest = width % _TILE
        r.nest([width // _TILE, lanes], _TILE, lambda t, lane, c: add(t * _TILE + c, lane, values))
        r.nest([lanes], (rest + 1).static or _TILE, lambda lane, c: add(width - rest + c, lane, value_or_one))


def _assignment(place: Load, value: Expr, var: Var, at: Index) -> tuple[Load, Expr]:
    return substitute(place, {var: at}), substitute(value, {var: at})


def _divide(r: Writer, x: Operands, totals: Matrix, lanes: int, result: Tensor, at: Sequence[Index]) -> None:
    """Store the results of `lanes` queries, of which the first is `at`."""
    run = math.gcd(x.width.static or 1, lanes, 8)

    def output(c: Index, lane: Index) -> tuple[Load, Expr]:
        total = totals(x.width, lane)
        is_defined = total.compare("ogt", 0) if x.op.zero_nan else at_least(x.keys, 1)
        mean = select(is_defined, totals(c, lane) * (total.like(1) / total), total.like(0))
        return result[*at[:-1], at[-1] + lane, c], mean

    r.nest([x.width // run, lanes], run, lambda t, lane, c: output(t * run + c, lane))


def _largest(count: Index, initial: Expr, term: Callable[[Index], Expr]) -> Expr:
    """It need not see a NaN, which reaches the result through its own exponential."""
    x = term(index(var := Var(count)))
    return Fold((var,), [top := Carried(x.dtype)], [initial], [select(x.compare("ogt", top), x, top)])


def _choose_block(queries: Index) -> int:
    if queries.static is None:
        return _NARROW
    if queries.static < _FEWEST_FOR_A_BLOCK:
        return 1
    return _WIDE if -queries.static % _WIDE < max(_NARROW, queries.static // 50) else _NARROW
