"""Scaled dot-product attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from quantir.errors import ShapeError
from quantir.graph.builder import Builder
from quantir.graph.casts import cast
from quantir.graph.composites import Composite, softmax
from quantir.graph.contractions import Matmul
from quantir.graph.movement import along, broadcast_onto, extend
from quantir.graph.op import Type, Value
from quantir.shape_library import Shape, matmul_shape
from quantir.shape_library.dims import check_broadcasts_to, differ

NOT_QUANTIZED = "neither operand is quantized"


@dataclass(frozen=True)
class Attention(Composite):
    """`softmax(query @ key.T * scale) @ value`, on tensors of [batch..., positions, channels].

    With `divides`, the scores are divided by `scale`.

    A `softcap` other than 0 turns the scores into `tanh(scores / softcap) * softcap`. Then `masks`, which
    have one type, apply in turn: floats are added, and where a boolean is false the score becomes `hidden`.
    With `causal`, query i sees the keys up to i. One that sees no key gives NaN, or 0 with `zero_nan`.

    If the queries have a multiple of the keys' heads, on the last batch axis, each run of them shares one.
    """

    scale: float = 1.0
    divides: bool = False
    softcap: float = 0.0
    causal: bool = False
    zero_nan: bool = False
    hidden: float = -math.inf

    name = "attention"
    outlined = True

    def infer(self, query: Value, key: Value, value: Value, *masks: Value) -> Type:
        if min(query.rank, key.rank, value.rank) < 2:
            raise ShapeError("the query, the key and the value need a rank of 2 or more")
        for other in (key, value, *(mask for mask in masks if mask.dtype.kind != "b")):
            if not query.is_float or other.dtype != query.dtype:
                raise ShapeError(
                    f"its operands are {query.dtype} and {other.dtype}, but must be of one float type"
                )
        scores = _product_shape(query.shape, key.shape, transpose_rhs=True)
        for mask in masks:
            check_broadcasts_to("mask", mask.shape, scores)
        return _product_shape(scores, value.shape), query.dtype

    def decompose(self, g: Builder, query: Value, key: Value, value: Value, *masks: Value) -> Value:
        weights = softmax(g, self.scores(g, query, key, *masks), [-1])
        if self.zero_nan:
            weights = g.where(g.map("not_equal", weights, weights), 0, weights)
        return _product(g, weights, value)

    def scores(self, g: Builder, query: Value, key: Value, *masks: Value) -> Value:
        scores = _product(g, query, key, transpose_rhs=True)
        if self.scale != 1:
            scores = scores / self.scale if self.divides else scores * self.scale
        if self.softcap:
            scores = g.map("tanh", scores / self.softcap) * self.softcap
        for mask in masks:
            scores = scores + mask if mask.is_float else g.where(mask, scores, self.hidden)
        if self.causal:
            rows, columns = map(g.iota, scores.shape[-2:])
            scores = g.where(columns <= along(g, rows, 0, 2), scores, -math.inf)
        return scores


def _sharing(lhs: Shape, rhs: Shape) -> int:
    """How many heads of `lhs` share one of `rhs`."""
    if min(len(lhs), len(rhs)) < 3 or lhs[-3] == 1 or not differ(lhs[-3], rhs[-3]):
        return 1
    if not rhs[-3] or lhs[-3] % rhs[-3]:
        raise ShapeError(f"{lhs[-3]} query heads do not divide among {rhs[-3]} key heads")
    return int(lhs[-3] // rhs[-3])


def _product_shape(lhs: Shape, rhs: Shape, transpose_rhs: bool = False) -> Shape:
    shared = (*rhs[:-3], 1, *rhs[-2:]) if _sharing(lhs, rhs) > 1 else rhs
    return matmul_shape(lhs, shared, transpose_rhs)


def _product(g: Builder, lhs: Value, rhs: Value, transpose_rhs: bool = False) -> Value:
    """Heads that share a head of `rhs` become more rows of one matmul, so that it is never repeated."""
    shape = _product_shape(lhs.shape, rhs.shape, transpose_rhs)
    if (sharing := _sharing(lhs.shape, rhs.shape)) > 1:
        lhs = g.reshape(lhs, (*lhs.shape[:-3], rhs.shape[-3], sharing * lhs.shape[-2], lhs.shape[-1]))
    return g.reshape(g.apply(Matmul(lhs.dtype, transpose_rhs, NOT_QUANTIZED), lhs, rhs), shape)


def with_sinks(
    g: Builder, operands: Sequence[Value], masks: Sequence[Value | None], sinks: Value
) -> tuple[list[Value], list[Value | None]]:
    """The arguments of `attend` for a score of each head that joins its softmax, and has no value.

    That is one more key and value, both 0, with a mask that adds the score.
    """
    query, key, _ = operands
    slot, count = g.iota(key.shape[-2] + 1), key.shape[-2]

    def extended(x: Value, axis: int) -> Value:
        after = [int(i == x.rank + axis) for i in range(x.rank)]
        return extend(g, x, [0] * x.rank, after, g.constant(0, x.dtype))

    bias = g.constant(0, query.dtype)
    for mask in filter(None, masks):
        mask = extended(g.broadcast(mask, (*mask.shape[:-1], count)), -1)
        bias = bias + mask if mask.is_float else g.where(mask, bias, -math.inf)
    bias = g.where(slot < count, bias, along(g, cast(g, sinks, query.dtype), 0, 3))
    return [query, *(extended(x, -2) for x in operands[1:])], [bias]


def attend(
    g: Builder,
    operands: Sequence[Value],
    masks: Sequence[Value | None],
    scale: float | None = None,
    softcap: float = 0,
    causal: bool = False,
) -> Value:
    """`operands` are the query, the key and the value. `scale` is by default 1 / sqrt(channels).

    Of `masks`, those that are added come before those that are boolean.
    """
    query, key, value = operands
    channels = g.same(query.shape[-1], key.shape[-1], "the queries and the keys differ in size")
    g.same(key.shape[-2], value.shape[-2], "the keys and the values differ in number")
    for other in (key, value):
        for size, wanted in zip(other.shape[-4::-1], query.shape[-4::-1], strict=False):
            if 1 not in (size, wanted):
                g.same(size, wanted, "the queries, keys and values differ in batch size")
    if scale is None and isinstance(channels, int):
        scale = max(channels, 1) ** -0.5
    if scale is None:
        query, scale = query * g.map("rsqrt", cast(g, g.holding(channels), query.dtype)), 1
    op = Attention(float(scale), softcap=float(softcap), causal=causal)
    scores = _product_shape(query.shape, key.shape, transpose_rhs=True)
    given = [mask for mask in masks if mask]
    while len(given) > 1 and not given[-1].is_float:
        visible, other = given.pop(), given.pop()
        given.append(g.where(visible, other, -math.inf) if other.is_float else visible & other)
    given = [broadcast_onto(g, mask, scores) for mask in given]
    shape = g.common_shape(*(mask.shape for mask in given))
    return g.apply(op, query, key, value, *(g.broadcast(mask, shape) for mask in given))
