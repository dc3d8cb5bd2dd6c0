"""Attention as one more tiled contraction: of the softmax's weights, which are never stored, with the values.

So it takes an epilogue as a matmul does, and the transpose and the quantize that follow it are in its kernel.
Its operands are read in place, through any views and widenings.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import cast

from quantir.graph.attention import Attention
from quantir.loops.expr import F32, Carried, Computed, Expr, Op
from quantir.loops.graph import TiledStage
from quantir.loops.index import ZERO, Index, Var, delinearize, index, linearize, product
from quantir.loops.nests import TiledContraction
from quantir.loops.node import find
from quantir.loops.reader.routines.attention_masks import mask_by_lanes, masked_score, scaled_score
from quantir.loops.reader.routines.attention_operands import (
    broadcast_place,
    common_batch,
    two_matmuls,
)
from quantir.loops.reader.routines.writer import check_sizes
from quantir.loops.reader.state import Reader
from quantir.loops.tensors import Load, Tensor, tensors_read


@dataclass(frozen=True)
class FusedAttention(TiledContraction):
    """`k` runs over the keys and then the channels, and `lhs` is the query.

    `score` is what the softmax is taken of, in terms of the `product` of a query and a key.
    """

    op: Attention
    key: Expr
    value: Expr
    product: Carried
    score: Expr

    @property
    def reads(self) -> list[Tensor]:
        return tensors_read(self.lhs, self.key, self.value, self.score)

    def right_side(self) -> tuple[tuple[Var, ...], Expr]:
        return (self.column, self.k[0]), self.value

    def map(self, change: Callable[[Expr], Expr]) -> FusedAttention:
        key, value, score = map(change, (self.key, self.value, self.score))
        return replace(self, lhs=cast(Load, change(self.lhs)), key=key, value=value, score=score)

    def beside(self, lead: FusedAttention) -> None:
        return None

    def explain(self) -> str:
        return "attention, with an online softmax"


def read_attention(
    reader: Reader, op: Attention, query: Tensor, key: Tensor, value: Tensor, *masks: Tensor
) -> Tensor:
    (queries, depth), (keys, width) = query.shape[-2:], value.shape[-2:]
    check_sizes(reader, key.shape[-2:], (keys, depth))
    heads = common_batch(query, key, value)
    batch, row, column, position, channel = map(Var, (product(heads), queries, width, keys, depth))
    place = delinearize(batch, heads)

    def element(tensor: Tensor, *at: Var) -> Load:
        locate = broadcast_place(reader, tensor.shape, [*heads, *tensor.shape[-2:]])
        return _in_place(reader, tensor[locate(*place, *map(index, at))])

    def narrowest(load: Load) -> Load:
        expr = stage.at(load.indices) if (stage := reader.stages.get(load.tensor)) else None
        if not isinstance(expr, Op) or expr.name != "arith.extf" or find(Computed, expr):
            return load
        return _in_place(reader, source) if isinstance(source := expr.operands[0], Load) else load

    sides = element(query, row, channel), element(key, position, channel)
    lhs, rhs = map(narrowest, sides)
    if lhs.dtype != rhs.dtype or query.dtype != F32:  # Products of two halves are exact in float32.
        lhs, rhs = sides
    entries = [mask_by_lanes(reader, mask, (*heads, queries, keys), ZERO, 1) for mask in masks]
    total = Carried(query.dtype if query.dtype.itemsize >= 4 else F32)
    fused = FusedAttention(
        Tensor((batch.size, queries, width), total.dtype, reader.node),
        batch,
        row,
        column,
        (position, channel),
        lhs,
        op,
        rhs,
        narrowest(element(value, position, column)).to(value.dtype),
        total,
        masked_score(
            op, scaled_score(op, total), [entry(place, index(row), index(position)) for entry in entries]
        ),
        matmuls=two_matmuls(heads, queries, keys, depth, width),
    )
    reader.statements.append(sums := TiledStage.holding(fused))

    def result(at: Sequence[Index]) -> Expr:
        return sums[linearize(at[:-2], heads), *at[-2:]].to(query.dtype)

    return reader.define((*heads, queries, width), result)


def _in_place(reader: Reader, load: Load) -> Load:
    while (stage := reader.stages.get(load.tensor)) and isinstance(stage.expr, Load):
        if find(Computed, stage.expr):
            break
        load = cast(Load, stage.at(load.indices))
    return load
