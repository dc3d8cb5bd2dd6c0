"""A pool over several axes as one pool for each: 62 terms for each output of a 31x31 window, and not 961."""

from __future__ import annotations

import math
from dataclasses import replace

from torch_mlir import ir

from quantir.dialects import definition_of
from quantir.dialects.emitter import IrBuilder
from quantir.graph.pooling import Axis, Pool

_LEAST_GAIN = 2.5
"""In terms, to pay for the tensor in between."""


def _shrinkage(axis: Axis) -> float:
    size, steps = axis.size, axis.steps
    return size / max(steps, 1) if isinstance(size, int) and isinstance(steps, int) else axis.stride


def _along(pool: Pool, axis: int) -> Pool:
    def only(values: tuple[int, ...], default: int) -> tuple[int, ...]:
        return tuple(value if i == axis else default for i, value in enumerate(values))

    kernel, strides, dilations = (only(each, 1) for each in (pool.kernel, pool.strides, pool.dilations))
    low, high = only(pool.pad_low, 0), only(pool.pad_high, 0)
    return replace(pool, kernel=kernel, strides=strides, dilations=dilations, pad_low=low, pad_high=high)


def separate_axes(op: ir.OpView) -> list[ir.Value] | None:
    pool, g = definition_of(op), IrBuilder()
    assert isinstance(pool, Pool)
    x = g.wrap(op.input)
    axes = {i: axis for i, axis in enumerate(pool.axes(x.shape)) if axis != Axis(axis.size, 1)}
    terms = sum(
        axis.kernel * math.prod(_shrinkage(later) for j, later in axes.items() if j > i)
        for i, axis in axes.items()
    )
    if not axes or terms * _LEAST_GAIN > math.prod(pool.kernel):
        return None
    for i in axes:
        x = g.apply(_along(pool, i), x)
    return [g.unwrap(x)]
