"""How attention reads its operands: broadcast over the batch, and in an order that suits it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from quantir.graph.attention import NOT_QUANTIZED, Attention
from quantir.loops.expr import (
    BOOL,
    Computed,
    DType,
    Expr,
    Fold,
    Guard,
    NonNegative,
    Reduce,
    apply,
    least,
    select,
)
from quantir.loops.graph import Stage
from quantir.loops.index import ONE, ZERO, Index, Var, index, is_nonnegative, product, substitute
from quantir.loops.nests import Matmul
from quantir.loops.node import Node, find, rewrite, walk
from quantir.loops.reader.routines.writer import check_sizes
from quantir.loops.reader.state import Reader
from quantir.loops.tensors import Load, Tensor

_DEEPEST_MASK = 8
"""How many stages deep a mask's formula is followed."""

Element = Callable[[Sequence[Index], Index, Index], Expr]
"""An operand's element, from a place in the result's batch and the operand's last two indices."""


@dataclass(frozen=True)
class Span:
    """The keys and values at the positions from `start` to `stop`, which they number from zero."""

    start: Index
    stop: Index
    key: Element
    value: Element


def common_batch(*operands: Tensor) -> list[Index]:
    rank = max(len(each.shape) for each in operands)
    axes = zip(*((ONE,) * (rank - len(each.shape)) + each.shape[:-2] for each in operands), strict=True)
    return [
        max(axis, key=lambda size: (size is not ONE, size.static is not None, size.static)) for axis in axes
    ]


def two_matmuls(
    batch: Sequence[Index], queries: Index, keys: Index, depth: Index, width: Index
) -> tuple[Matmul, ...]:
    """What a report lists for attention."""
    heads = (product(batch),) if batch else ()
    return tuple(Matmul((*heads, queries, *sizes), NOT_QUANTIZED) for sizes in ((keys, depth), (width, keys)))


def clamped(query: Index, queries: Index, lanes: int) -> Index:
    """Lanes past the last query repeat it."""
    return query if queries % lanes is ZERO else least(query, queries - 1)


def broadcast_place(
    reader: Reader, own: Sequence[Index], shape: Sequence[Index]
) -> Callable[..., list[Index]]:
    """From a place in `shape` to one in `own`. On the last batch axis, a run of heads may share one."""
    first, runs = len(shape) - len(own), []
    for axis, size in enumerate(own, first):
        shared = size is ONE or (axis == len(shape) - 3 and size.static and shape[axis].static)
        check_sizes(reader, [size], [size if shared else shape[axis]])
        runs.append(shape[axis] // size if shared else ONE)
    return lambda *place: [
        ZERO if size is ONE else at // run for at, run, size in zip(place[first:], runs, own, strict=True)
    ]


def matrices(reader: Reader, tensor: Tensor, batch: Sequence[Index], dtype: DType, reused: bool) -> Element:
    """Each head's matrix is stored in one piece: a view of an input, such as a cache, only if `reused`."""
    source, variables = tensor, [Var(size) for size in tensor.shape]
    while (
        (stage := reader.stages.get(source))
        and isinstance(stage.expr, Load)
        and not find(Computed, stage.expr)
    ):
        source = stage.expr.tensor
    if reused or source in reader.stages or tensor.dtype != dtype:
        tensor = reader.add(Stage.of(variables, tensor[variables].to(dtype), tensor.node, stored=True))
    locate = broadcast_place(reader, tensor.shape, [*batch, *tensor.shape[-2:]])
    return lambda place, row, column: tensor[locate(*place, row, column)]


def spans(reader: Reader, key: Tensor, value: Tensor, read: Callable[[Tensor], Element]) -> list[Span]:
    """Where new keys and values are joined to a cache, the two parts are read apart, and never joined."""
    keys, values = _parts(reader, key), _parts(reader, value)
    if keys[0].shape[-2] is not values[0].shape[-2] or len(keys) != len(values):
        keys, values = [key], [value]
    ends = [ZERO, *(part.shape[-2] for part in keys[:-1]), key.shape[-2]]
    return list(map(Span, ends, ends[1:], map(read, keys), map(read, values)))


def _parts(reader: Reader, tensor: Tensor) -> list[Tensor]:
    """The two tensors of which it is a concatenation along the positions, through any views; or itself."""
    *batch, position, channel = variables = [Var(size) for size in tensor.shape]
    expr: Expr = tensor[variables]
    while isinstance(expr, Load) and expr.tensor in reader.stages:
        expr = reader.stages[expr.tensor].at(expr.indices)
    if not isinstance(expr, Guard) or not isinstance(expr.condition, NonNegative):
        return [tensor]
    seam = index(position) - expr.condition.index
    if seam.vars or not is_nonnegative(seam) or not is_nonnegative(position.size - seam):
        return [tensor]

    def part(side: Expr, start: Index, stop: Index) -> Tensor:
        own = Var(stop - start)
        element = substitute(side, {position: start + own})
        return reader.add(Stage.of([*batch, own, channel], element, tensor.node))

    return [part(expr.otherwise, ZERO, seam), part(expr.then, seam, position.size)]


def mask_by_lanes(reader: Reader, mask: Tensor, shape: Sequence[Index], block: Index, lanes: int) -> Element:
    """A formula of the query and the key is computed in place, and a table of both is transposed."""
    variables = [Var(size) for size in (ONE, ONE, *mask.shape)[min(len(mask.shape), 2) :]]
    *outer, query, key = variables
    locate, entry = (
        broadcast_place(reader, [var.size for var in variables], shape),
        mask[variables[-len(mask.shape) :] if mask.shape else ()],
    )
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


def masked_score(op: Attention, score: Expr, masks: Sequence[Expr]) -> Expr:
    """What the softmax is taken of, from a query's product with a key. Causality is left to the caller."""
    if op.scale != 1:
        score = score / op.scale if op.divides else score * op.scale
    if op.softcap:
        score = apply("math.tanh", score / op.softcap) * op.softcap
    for mask in masks:
        is_choice = mask.dtype == BOOL
        score = select(mask, score, score.like(op.hidden)) if is_choice else score + mask.to(score.dtype)
    return score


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
