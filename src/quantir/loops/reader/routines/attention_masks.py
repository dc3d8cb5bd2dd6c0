"""How attention reads its masks, and which keys they let it skip."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from quantir.graph.attention import Attention
from quantir.loops.expr import (
    BOOL,
    I32,
    I64,
    Const,
    Expr,
    Fold,
    Reduce,
    apply,
    index_of,
    is_const,
    select,
    value_of,
)
from quantir.loops.graph import Stage
from quantir.loops.index import ONE, ZERO, Index, Var, index, substitute
from quantir.loops.node import Node, find, rewrite, walk
from quantir.loops.reader.routines.attention_operands import Element, Span, broadcast_place, clamped
from quantir.loops.reader.state import Reader
from quantir.loops.tensors import Constant, Load, Tensor

_DEEPEST_MASK = 8
"""How many stages deep a mask's formula is followed."""


class Seen(NamedTuple):
    """Some queries see no key of a span but those from `first` up to `end`. Below `clear` they see all."""

    first: Index
    end: Index
    clear: Index


Visible = Callable[[Sequence[Index], Index], Seen]
"""From a place in the batch and the number of a block of queries."""


def scaled_score(op: Attention, product: Expr) -> Expr:
    """From a query's product with a key, to what the masks apply to."""
    if op.scale != 1:
        product = product / op.scale if op.divides else product * op.scale
    return apply("math.tanh", product / op.softcap) * op.softcap if op.softcap else product


def masked_score(op: Attention, score: Expr, masks: Sequence[Expr]) -> Expr:
    """What the softmax is taken of. Causality is left to the caller."""
    for mask in masks:
        is_choice = mask.dtype == BOOL
        score = select(mask, score, score.like(op.hidden)) if is_choice else score + mask.to(score.dtype)
    return score


def mask_by_lanes(reader: Reader, mask: Tensor, shape: Sequence[Index], block: Index, lanes: int) -> Element:
    """A formula of the query and the key is computed in place, and a table of both is transposed."""
    variables, entry = _entry(mask)
    *outer, query, key = variables
    locate = broadcast_place(reader, [var.size for var in variables], shape)
    formula = _spelled_out(reader, entry, query, key)
    if lanes == 1 or not any({query, key} <= load.vars for load in find(Load, formula)):
        return lambda place, row, column: substitute(
            formula, dict(zip(variables, locate(*place, clamped(row, shape[-2], lanes), column), strict=True))
        )
    blocks, lane = Var(query.size.ceil_div(lanes)), Var(lanes)
    transposed = substitute(entry, {query: clamped(index(blocks) * lanes + lane, query.size, lanes)})
    table = reader.add(Stage.of([*outer, blocks, key, lane], transposed, mask.node, stored=True))
    return lambda place, row, column: table[
        *locate(*place, row, column)[:-2], block, column, row - block * lanes
    ]


def visible_keys(
    reader: Reader, op: Attention, masks: Sequence[Tensor], shape: Sequence[Index], lanes: int, span: Span
) -> Visible:
    """The ranges are stages of their own, so that heads share them, and so do the iterations of a loop."""
    mask = next((each for each in masks if _can_hide(reader, op, each)), None)
    if mask is None or ONE in (mask.size, *mask.shape[-1:], span.size):
        return lambda place, block: Seen(ZERO, span.size, ZERO if masks else span.size)
    (*outer, query, key), entry = _entry(mask)
    formula = _spelled_out(reader, entry, query, key)
    queries, lanes = (query.size, lanes) if query in formula.vars else (ONE, 1)
    blocks, lane, own = Var(queries.ceil_div(lanes)), Var(lanes), Var(span.size)
    at = {query: clamped(index(blocks) * lanes + lane, queries, lanes), key: span.start + own}
    seen = substitute(formula if mask.dtype == BOOL else formula.compare("une", -math.inf), at)
    dtype, loops = I32 if span.size.static else I64, (own,) if lanes == 1 else (lane, own)

    def extreme(combiner: str, counts: Expr, position: Index, otherwise: Index) -> Tensor:
        initial = value_of(otherwise).to(dtype)
        found = Reduce(combiner, loops, select(counts, value_of(position).to(dtype), initial), initial)
        return reader.add(Stage.of([*outer, blocks], found.to(I64), mask.node, stored=True))

    first = extreme("arith.minsi", seen, index(own), span.size)
    end = extreme("arith.maxsi", seen, index(own) + 1, ZERO)
    clear = extreme("arith.minsi", seen.compare("eq", False), index(own), span.size)
    locate = broadcast_place(reader, [var.size for var in (*outer, query, key)], shape)

    def visible(place: Sequence[Index], block: Index) -> Seen:
        at = [*locate(*place, ZERO, ZERO)[:-2], ZERO if queries is ONE else block]
        only_hides = mask.dtype == BOOL and len(masks) == 1
        return Seen(index_of(first[at]), index_of(end[at]), index_of(clear[at]) if only_hides else ZERO)

    return visible


def _can_hide(reader: Reader, op: Attention, mask: Tensor) -> bool:
    """Whether it is known to give some keys a score of -inf. Searching every bias for one would not pay."""
    if mask.dtype == BOOL:
        return op.hidden == -math.inf
    tensors = [mask]
    for _ in range(_DEEPEST_MASK):
        stages = [reader.stages[tensor] for tensor in tensors if tensor in reader.stages]
        if any(is_const(number, -math.inf) for stage in stages for number in find(Const, stage.expr)):
            return True
        tensors = list(dict.fromkeys(x for stage in stages for x in stage.reads if x.dtype == mask.dtype))
        if any(isinstance(x, Constant) and x.size is ONE and x.data == -math.inf for x in tensors):
            return True
    return False


def _entry(mask: Tensor) -> tuple[list[Var], Load]:
    """Variables for its axes, of which the last two are the query and the key, and its element there."""
    variables = [Var(size) for size in (ONE, ONE, *mask.shape)[min(len(mask.shape), 2) :]]
    return variables, mask[variables[-len(mask.shape) :] if mask.shape else ()]


def _spelled_out(reader: Reader, entry: Expr, query: Var, key: Var) -> Expr:
    """`entry` without the elementwise stages that vary along both the queries and the keys."""

    def inline(node: Node) -> Expr | None:
        if isinstance(node, Load) and {query, key} <= node.vars and (stage := reader.stages.get(node.tensor)):
            return (
                None
                if any(isinstance(x, Reduce | Fold) for x in walk(stage.expr))
                else stage.at(node.indices)
            )
        return None

    for _ in range(_DEEPEST_MASK):
        entry = rewrite(entry, inline)
    return entry
