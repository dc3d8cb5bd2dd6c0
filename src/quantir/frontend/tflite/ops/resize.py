"""Resizing images."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator

import numpy as np

from quantir.errors import InvalidModelError, ShapeError
from quantir.frontend.tflite.node import Converter, Node
from quantir.graph import Builder, Value
from quantir.graph.casts import cast
from quantir.graph.interpolation import sample
from quantir.graph.movement import along
from quantir.shape_library import show

_ONE = 2**10
"""Signed codes are resized in fixed point, where this is the distance between two pixels."""


def _axes(g: Builder, node: Node) -> Iterator[tuple[int, Value, Value, Value]]:
    """The height and the width: the axis, its output positions, and the two sides of the ratio of sizes."""
    x, sizes = node[0], g.extents(node[1])
    if x.rank != 4 or len(sizes) != 2:
        raise ShapeError(f"it resizes {show(x.shape)} to {show(sizes)}, but takes images and two sizes")
    for axis, size in enumerate(sizes, 1):
        g.require_at_most(1, size, "its output's height and width must be positive")
        old, new = g.holding(x.shape[axis]), g.holding(size)
        if node.get("alignCorners"):
            old, new = g.where(new > 1, old - 1, old), g.map("maximum", new - 1, 1)
        yield axis, g.iota(size), old, new


def _positions(g: Builder, node: Node, at: Value, old: Value, new: Value) -> Value:
    at, old, new = (cast(g, each, np.float32) for each in (at, old, new))
    return (at + 0.5 if node.get("halfPixelCenters") else at) * (old / new)


def _nearest(g: Builder, node: Node) -> Value:
    x = node[0]
    for axis, *sizes in _axes(g, node):
        positions = _positions(g, node, *sizes)
        below = g.map("floor", positions)
        x = sample(
            g,
            x,
            g.where(positions - below >= 0.5, below + 1, below) if node.get("alignCorners") else below,
            axis,
        )
    return x


def _bilinear(g: Builder, node: Node) -> Value:
    x, is_centred = node[0], node.get("halfPixelCenters")
    if is_centred and node.get("alignCorners"):
        raise InvalidModelError("it cannot both align corners and use half-pixel centers")
    is_fixed = x.dtype.kind == "i"
    dtype = np.float32 if not is_fixed else np.int32 if x.dtype.itemsize == 1 else np.int64
    taps = []
    for axis, at, old, new in _axes(g, node):
        if is_fixed:
            step = (old * _ONE + new / 2) / new
            positions = at * step + (step / 2 - _ONE // 2) if is_centred else at * step
            below, above = g.map("maximum", positions / _ONE, 0), (positions + (_ONE - 1)) / _ONE
        else:
            positions = _positions(g, node, at, old, new) - (0.5 if is_centred else 0)
            below, above = g.map("maximum", g.map("floor", positions), 0), g.map("ceil", positions)
        one = _ONE if is_fixed else 1
        weight = along(g, cast(g, positions - below * one, dtype), axis, 4)
        taps.append([(below, one - weight), (above, weight)])
    terms = [
        cast(g, sample(g, sample(g, x, row, 1), column, 2), dtype) * row_weight * column_weight
        for column, column_weight in taps[1]
        for row, row_weight in taps[0]
    ]
    total = functools.reduce(operator.add, terms)
    if is_fixed:
        total = g.where(total > 0, total + _ONE**2 // 2, total - _ONE**2 // 2) / _ONE**2
    return cast(g, total + 0.5 if x.is_unsigned else total, x.dtype)


CONVERTERS: dict[str, Converter] = {"RESIZE_BILINEAR": _bilinear, "RESIZE_NEAREST_NEIGHBOR": _nearest}
