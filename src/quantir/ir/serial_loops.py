"""The one form of serial loop in IR: a nest of `scf.for` that updates a tensor an element at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch_mlir import ir
from torch_mlir.dialects import scf, tensor

from quantir.ir.builders import Size, index

MOST_TRIPS = "quantir.most_trips"
"""On an `scf.for` whose bounds depend on data, a bound on its trip count."""

Update = Callable[[ir.Value, list[ir.Value]], tuple[ir.Value, list[ir.Value]]]
"""From the tensor so far and the loop indices, to a scalar and the position at which to store it."""


def update_in_order(target: ir.Value, sizes: Sequence[Size], update: Update) -> ir.Value:
    """Visit every position of `sizes` in row-major order, storing one element of `target` at each."""
    zero, one, bounds = index(0), index(1), [index(size) for size in sizes]

    def nest(carried: ir.Value, position: list[ir.Value]) -> ir.Value:
        if len(position) == len(bounds):
            value, at = update(carried, position)
            return tensor.insert(value, carried, at)
        loop = scf.ForOp(zero, bounds[len(position)], one, [carried])
        with ir.InsertionPoint(loop.body):
            scf.YieldOp([nest(loop.inner_iter_args[0], [*position, loop.induction_variable])])
        return loop.result

    return nest(target, [])
