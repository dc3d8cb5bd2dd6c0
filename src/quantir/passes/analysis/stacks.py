"""Slices that an index picks from a constant stack at run time, such as one layer's weights in a loop."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from torch_mlir import ir

from quantir.arithmetic import Array
from quantir.graph import views
from quantir.ir import builders
from quantir.ir.constants import constant
from quantir.ir.slices import slice_bounds
from quantir.ir.traversal import name_of
from quantir.ir.types import shape_of


class Pick(NamedTuple):
    """An `index` that is known at run time, along an axis of `count` slices."""

    index: ir.Value
    count: int  # type: ignore[assignment]


def picks_of(op: ir.OpView) -> list[Pick]:
    """Those of a slice whose only unknowns are the positions along axes of which it takes one element."""
    if name_of(op) != "tensor.extract_slice" or len(op.sizes) or len(op.strides):
        return []
    axes = list(zip(*slice_bounds(op)[:2], shape_of(op.source), strict=True))
    picks = [Pick(at, count) for at, size, count in axes if isinstance(at, ir.Value) and size == 1 and count]
    return picks if len(picks) == len(op.offsets) else []


def slice_at(op: ir.OpView, source: Array, positions: Mapping[Pick, int]) -> Array:
    """The result of a slice that has picks, where those have the given `positions`."""
    offsets, sizes, _ = slice_bounds(op)
    starts = [
        positions[Pick(at, count)] if isinstance(at, ir.Value) else at
        for at, count in zip(offsets, source.shape, strict=True)
    ]
    cut = views.Slice(tuple(sizes), tuple(starts), tuple(op.static_strides))
    return np.reshape(cut.evaluate(source), op.result.type.shape)


def picked_from(stack: Array, picks: tuple[Pick, ...]) -> ir.Value:
    """Build the slice of `stack`, which has a leading axis for each of `picks`."""
    count, shape = len(picks), stack.shape[len(picks) :]
    offsets: list[builders.Size] = [*(pick.index for pick in picks), *[0] * len(shape)]
    part = builders.extract_slice(constant(stack), offsets, [*[1] * count, *shape])
    groups = [range(count + 1), *([axis] for axis in range(count + 1, stack.ndim))]
    return builders.collapse(part, groups if shape else [])
