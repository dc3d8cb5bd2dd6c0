"""Sampling images and volumes at the points of a grid, as `grid_sample` and ONNX's GridSample do."""

from __future__ import annotations

import functools
import itertools
import operator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from quantir.graph.builder import Builder
from quantir.graph.casts import cast, widened
from quantir.graph.interpolation import CUBIC, taps
from quantir.graph.movement import select, take_along
from quantir.graph.op import Value
from quantir.shape_library.symbolic import Extent, maximum, product


@dataclass(frozen=True)
class Sampling:
    """With `align_corners`, -1 and 1 are the centres of the outer elements, and otherwise their far edges.

    With `rounds_first`, the nearest element is chosen before the position is reflected, as in ONNX. That
    matters only at a tie.
    """

    mode: Literal["linear", "nearest", "cubic"]
    padding: Literal["zeros", "border", "reflection"]
    align_corners: bool
    rounds_first: bool = False


class _Tap(NamedTuple):
    """An element that a point reads along one axis. One that does not exist has the index 0."""

    position: Value
    weight: Value
    exists: Value


def _padded(g: Builder, position: Value, size: Extent, sampling: Sampling) -> Value:
    """The position inside the axis that stands for `position`. For NaN that is 0."""
    if sampling.padding == "zeros":
        return position
    if sampling.padding == "reflection":
        margin, span = (0.0, maximum(size - 1, 1)) if sampling.align_corners else (0.5, size)
        distance = abs(position + margin)
        rest = distance - g.map("floor", distance / (2 * span)) * (2 * span)
        position = g.map("minimum", rest, 2 * span - rest) - margin
    return g.where(position > 0, g.map("minimum", position, size - 1), 0)


def _taps(g: Builder, coordinate: Value, size: Extent, sampling: Sampling) -> list[_Tap]:
    source = (coordinate + 1) * (size - 1 if sampling.align_corners else size)
    source = (source if sampling.align_corners else source - 1) * 0.5
    if sampling.mode == "nearest":
        source = g.map("round", source) if sampling.rounds_first else source
        positions = [g.map("round", _padded(g, source, size, sampling))]
        weights = [g.constant(1, source.dtype)]
    elif sampling.mode == "linear":
        source = _padded(g, source, size, sampling)
        positions = [g.map("floor", source) + offset for offset in (0, 1)]
        weights = [weight for _, weight in taps(g, source, size, None)]
    else:
        positions = [_padded(g, g.map("floor", source) + offset, size, sampling) for offset in range(-1, 3)]
        weights = [weight for _, weight in taps(g, source, size, CUBIC)]
    exist = [g.clip(position, 0, size - 1).equals(position) for position in positions]
    return [
        _Tap(cast(g, g.where(exists, position, 0), np.int64), weight, exists)
        for position, weight, exists in zip(positions, weights, exist, strict=True)
    ]


def grid_sample(g: Builder, image: Value, grid: Value, sampling: Sampling) -> Value:
    """`image` is [batch, channels, sizes...], and `grid` is [batch, points..., axes], the last axis first."""
    x, grid = widened(g, image), widened(g, grid)
    x = x if x.is_float or sampling.mode == "nearest" else cast(g, x, np.float64)
    batch, channels, *sizes = x.shape
    points = g.reshape(grid, [batch, 1, product(grid.shape[1:-1]), len(sizes)])
    coordinates = [select(g, points, -1, axis) for axis in reversed(range(len(sizes)))]
    axes = [_taps(g, *pair, sampling) for pair in zip(coordinates, sizes, strict=True)]
    flat, terms = g.reshape(x, [batch, channels, product(sizes)]), []
    for corner in itertools.product(*axes):
        index = corner[0].position
        for tap, size in zip(corner[1:], sizes[1:], strict=True):
            index = index * size + tap.position
        read = take_along(g, flat, g.broadcast(index, [batch, channels, points.shape[2]]), 2)
        if sampling.mode != "nearest":
            read = read * cast(g, functools.reduce(operator.mul, (tap.weight for tap in corner)), x.dtype)
        terms.append(g.where(functools.reduce(operator.and_, (tap.exists for tap in corner)), read, 0))
    total = functools.reduce(operator.add, terms)
    return cast(g, g.reshape(total, [batch, channels, *grid.shape[1:-1]]), image.dtype)
