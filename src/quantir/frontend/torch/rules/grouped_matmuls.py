"""The matmul of a mixture of experts, whose rows are sorted by the expert that multiplies them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from quantir.errors import UnsupportedError
from quantir.frontend.torch.rules.table import Rules
from quantir.frontend.torch.tracer import Tracer
from quantir.graph import Builder, Value
from quantir.graph.contractions import matmul
from quantir.graph.control_flow import repeat, row_of
from quantir.graph.indexing import INDEXED
from quantir.graph.movement import narrow, scatter
from quantir.graph.selection import flat_nonzero
from quantir.shape_library.symbolic import Extent

rules = Rules("Grouped matmuls")


def _by_groups(g: Builder, x: Value, weights: Value, starts: Value, counts: Value) -> Value:
    """The weight of a group with no rows is not read. Rows after the last group are zeros."""
    groups = flat_nonzero(g, counts)

    def multiply(number: Extent, result: Value) -> list[Value]:
        group = g.size_in(row_of(g, groups, number))
        start, count = (g.size_in(row_of(g, each, group)) for each in (starts, counts))
        products = matmul(g, narrow(g, x, 0, start, count), row_of(g, weights, group))
        return [scatter(g, result, products, [g.iota(count) + start], (INDEXED, 1), "")]

    zeros = g.broadcast(g.constant(0, x.dtype), [x.shape[0], weights.shape[2]])
    return repeat(g, groups.count, [zeros], multiply)[0]


@rules("aten._grouped_mm")
def grouped_matmul(
    t: Tracer, x: Tensor, weights: Tensor, ends: Tensor | None, bias: Any, dtype: Any
) -> Tensor:
    if weights.ndim != 3 or bias is not None or dtype not in (None, x.dtype):
        raise UnsupportedError("it is supported for a stack of weights, with no bias and no other dtype")
    if ends is None:
        return x @ weights
    counts = ends.long().diff(prepend=torch.zeros(1, dtype=torch.int64))
    t.require((counts >= 0) & (ends <= x.shape[0]), "its offsets must ascend, and lie within the rows")
    return t.build((x.shape[0], weights.shape[2]), _by_groups, x, weights, ends - counts, counts)


@rules("transformers.grouped_mm_fallback")
def grouped_matmul_of_transformers(t: Tracer, x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """What transformers exports for weights other than bfloat16."""
    return grouped_matmul(t, x, weights, ends, None, None)
