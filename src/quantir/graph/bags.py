"""Looking rows up in a table and combining them in groups, without storing the rows in between."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from quantir.errors import ShapeError
from quantir.graph.builder import Builder
from quantir.graph.casts import cast, widened
from quantir.graph.composites import Composite
from quantir.graph.indexing import INDEXED
from quantir.graph.movement import along, extend, narrow, scatter, take
from quantir.graph.op import Type, Value
from quantir.graph.ordering import search_sorted
from quantir.graph.reductions import reduce
from quantir.shape_library import compatible


@dataclass(frozen=True)
class EmbeddingBag(Composite):
    """For each bag, the `add` or the `maximum` of the rows of `table` that it holds, each times its weight.

    Bag `i` holds the int64 `indices` from `starts[i]` up to `ends[i]`, but for those that equal `padding`.
    The first starts at 0, and each other where the one before it ends. An empty bag gives zeros.
    """

    function: str
    padding: int = -1

    name = "embedding_bag"
    outlined = True
    evaluate = None  # type: ignore[assignment]

    def infer(
        self, table: Value, indices: Value, starts: Value, ends: Value, weights: Value | None = None
    ) -> Type:
        if self.function not in ("add", "maximum"):
            raise ShapeError(f"its function is {self.function!r}, but must be add or maximum")
        if table.rank != 2 or not table.is_float:
            raise ShapeError("its table must be a matrix of floats")
        if any(x.rank != 1 or x.dtype != np.int64 for x in (indices, starts, ends)):
            raise ShapeError("its indices, starts and ends must be int64 vectors")
        if not compatible(starts.shape, ends.shape):
            raise ShapeError("it needs an end for each start")
        if weights is not None and (
            weights.dtype != table.dtype or not compatible(weights.shape, indices.shape)
        ):
            raise ShapeError("it needs a weight of the table's dtype for each index")
        return (starts.shape[0], table.shape[1]), table.dtype

    def expand(self, g: Builder, *operands: Value) -> Value:
        table, indices, starts, ends, *weights = operands
        count, size, width = starts.count, indices.count, table.shape[1]
        rows = widened(g, take(g, table, indices, 0))
        if weights:
            rows = rows * along(g, widened(g, weights[0]), 0, 2)
        # What no bag holds goes to a spare one. Bags that are out of order send everything out of bounds.
        previous = narrow(g, extend(g, ends, [1], [0], g.constant(0)), 0, 0, count)
        in_order = reduce(g, "minimum", starts.equals(previous) & (starts <= ends) & (ends <= size), [0])
        bags = g.where(indices.equals(self.padding), count, search_sorted(g, ends, g.iota(size), right=True))
        bags = g.where(in_order, bags, -1)
        start = g.broadcast(g.constant(0, rows.dtype), [count + 1, width])
        if self.function == "maximum":
            start = scatter(g, start, rows, [bags], [INDEXED, 1], "")
        combined = scatter(g, start, rows, [bags], [INDEXED, 1], self.function)
        return cast(g, narrow(g, combined, 0, 0, count), table.dtype)


def embedding_bag(g: Builder, function: str, padding: int | None, *operands: Value) -> Value:
    return g.apply(EmbeddingBag(function, -1 if padding is None else padding), *operands)
