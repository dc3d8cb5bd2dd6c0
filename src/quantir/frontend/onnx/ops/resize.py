"""Resize and GridSample, as gathers. Indices and weights fold where sizes are fixed."""

from __future__ import annotations

import functools
import itertools
import operator
from fractions import Fraction

import numpy as np

from quantir.errors import ShapeError, UnsupportedError
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.frontend.onnx.ops.indexing import flat_index
from quantir.frontend.onnx.ops.movement import require_shape
from quantir.frontend.onnx.ops.unsupported import refuse
from quantir.graph import Value
from quantir.graph.casts import cast, widened
from quantir.graph.interpolation import CUBIC, interpolate, sample
from quantir.graph.movement import select, take_along
from quantir.graph.reductions import require_all
from quantir.shape_library.movement import axes_in
from quantir.shape_library.symbolic import Extent, maximum, minimum, product

_LARGEST_DENOMINATOR = 64

_TRANSFORMATIONS = (
    "half_pixel",
    "align_corners",
    "asymmetric",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
)


def as_float(g: OnnxBuilder, size: Extent) -> Value:
    return cast(g, g.holding(size), np.float32)


def _coordinates(g: OnnxBuilder, call: Call, size: Extent, resized: Extent, scale: Value) -> Value:
    """Where each output index lies on the input axis."""
    mode = call.get("coordinate_transformation_mode", "half_pixel" if call.opset > 10 else "asymmetric")
    index = cast(g, g.iota(resized), np.float32)
    if mode == "asymmetric":
        return index / scale
    if mode == "align_corners":
        return index * (size - 1) / maximum(resized - 1, 1)
    centre = (index + 0.5) / scale
    if mode == "tf_half_pixel_for_nn":
        return centre
    source = centre - 0.5
    if mode == "half_pixel":
        return source
    if mode == "pytorch_half_pixel":  # A single output reads index 0.
        return source * minimum(resized - 1, 1)
    unused = as_float(g, size) - as_float(g, resized) / scale
    return source + unused * 0.5


def _nearest(g: OnnxBuilder, call: Call, source: Value, scale: Value) -> Value:
    if call.opset <= 10:  # The standard is silent, and this is what ONNX Runtime does.
        return g.where(scale < 1, g.map("ceil", source), g.map("floor", source))
    mode = call.choice("nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    if mode == "round_prefer_floor":
        return g.map("ceil", source - 0.5)
    if mode == "round_prefer_ceil":
        return g.map("floor", source + 0.5)
    return g.map(mode, source)


def _resize_axis(g: OnnxBuilder, call: Call, x: Value, axis: int, resized: Extent, scale: Value) -> Value:
    mode, source = call.get("mode", "nearest"), _coordinates(g, call, x.shape[axis], resized, scale)
    if mode == "nearest":
        return sample(g, x, _nearest(g, call, source, scale), axis)
    return interpolate(g, x, source, axis, call.get("cubic_coeff_a", CUBIC) if mode == "cubic" else None)


def _scaled_size(g: OnnxBuilder, size: Extent, scale: Value) -> Extent:
    """The floor of a float32 product. A symbolic size is multiplied by a fraction where that gives the same.

    It does if the scale's error is too small to round a whole product down, or any other up to a whole one.
    """
    if not isinstance(size, int) and (known := scale.scalar()) is not None and known > 0:
        simple = Fraction(known).limit_denominator(_LARGEST_DENOMINATOR)
        if -(2**-25) <= 1 - simple / Fraction(known) <= 2**-24:
            return size * simple.numerator // simple.denominator
    return g.extents(cast(g, scale * size, np.int64))[0]


def _targets(g: OnnxBuilder, call: Call, sizes: list[Extent]) -> list[tuple[Extent, Value]]:
    """The new size of each axis, and the scale that maps coordinates."""
    if (given := call.optional(3)) is not None and given.count != 0:
        if (scales := call.optional(2)) is not None:
            g.require_zero(scales.count, "it has both scales and sizes")
        resized = g.extents(given)
        return [(n, as_float(g, n) / size) for n, size in zip(resized, sizes, strict=True)]
    listed = call.get("scales")
    scales = g.constant(listed, np.float32) if listed else call[2 if call.opset > 10 else 1]
    if scales.shape != (len(sizes),):
        raise ShapeError(f"it has {scales.count} scales for {len(sizes)} axes")
    require_all(g, scales > 0, "its scales must be positive")
    factors = [select(g, scales, 0, i) for i in range(len(sizes))]
    return [(_scaled_size(g, size, scale), scale) for size, scale in zip(sizes, factors, strict=True)]


def _resize(g: OnnxBuilder, call: Call) -> Value:
    nearest = call.choice("mode", "nearest", "linear", "cubic") == "nearest"
    call.only("antialias", 0)
    call.only("keep_aspect_ratio_policy", "stretch")
    call.only("coordinate_transformation_mode", *_TRANSFORMATIONS)
    call.ignore("extrapolation_value", 1)  # It and `roi` belong to tf_crop_and_resize.
    call.ignore("cubic_coeff_a", "nearest_mode")  # Each is read in its own mode, if an axis changes.
    if call.get("exclude_outside", 0) and call.get("mode") == "cubic":
        raise UnsupportedError("cubic interpolation with exclude_outside is not supported. Set it to 0.")
    x = call[0] if nearest else widened(g, call[0]) if call[0].is_float else cast(g, call[0], np.float32)
    axes = axes_in(call.get("axes", range(x.rank)), x.rank)
    for axis, (resized, scale) in zip(axes, _targets(g, call, [x.shape[i] for i in axes]), strict=True):
        if resized != x.shape[axis] or scale.scalar() not in (1, None):
            x = _resize_axis(g, call, x, axis, resized, scale)
    if not (nearest or call[0].is_float):
        limits = np.iinfo(call[0].dtype)
        x = g.clip(g.map("round", x), limits.min, limits.max)
    return cast(g, x, call[0].dtype)


def _taps(g: OnnxBuilder, call: Call, coordinate: Value, size: Extent) -> list[tuple[Value, Value, Value]]:
    """The index and the weight of each element that a coordinate in [-1, 1] reads, and whether it exists."""
    corners, last = call.get("align_corners", 0), size - 1
    source = (coordinate + 1) * (last if corners else size)
    source = (source if corners else source - 1) * 0.5
    if call.get("padding_mode") == "border":
        source = g.clip(source, 0, last)
    if call.get("mode") == "nearest":
        taps = [(g.map("round", source), g.constant(1, source.dtype))]
    else:
        low = g.map("floor", source)
        fraction = source - low
        taps = [(low, 1 - fraction), (low + 1, fraction)]
    exist = [g.clip(position, 0, last).equals(position) for position, _ in taps]
    return [
        (cast(g, g.where(exists, position, 0), np.int64), weight, exists)
        for exists, (position, weight) in zip(exist, taps, strict=True)
    ]


def _grid_sample(g: OnnxBuilder, call: Call) -> Value | list[Value]:
    mode = call.choice("mode", "linear", "nearest", "cubic", "bilinear", "bicubic")
    if "cubic" in mode or call.choice("padding_mode", "zeros", "border", "reflection") == "reflection":
        remedy = "Use the mode linear or nearest, and pad with zeros or the border."
        return refuse(g, call, f"cubic interpolation and reflection padding are not supported. {remedy}")
    x, grid = widened(g, call[0]), widened(g, call[1])
    x = x if x.is_float or mode == "nearest" else cast(g, x, np.float64)
    batch, channels, *sizes = x.shape
    require_shape(g, grid, [batch, *grid.shape[1 : x.rank - 1], len(sizes)], "its grid")
    points = g.reshape(grid, [batch, 1, product(grid.shape[1:-1]), len(sizes)])
    axes = [_taps(g, call, select(g, points, -1, len(sizes) - 1 - i), size) for i, size in enumerate(sizes)]
    flat, terms = g.reshape(x, [batch, channels, product(sizes)]), []
    for corner in itertools.product(*axes):
        positions, weights, exist = zip(*corner, strict=True)
        index = g.broadcast(flat_index(positions, sizes), [batch, channels, points.shape[2]])
        read = take_along(g, flat, index, 2)
        if mode != "nearest":
            read = read * cast(g, functools.reduce(operator.mul, weights), x.dtype)
        terms.append(g.where(functools.reduce(operator.and_, exist), read, 0))
    return cast(g, g.reshape(g.op("Sum", *terms), [batch, channels, *grid.shape[1:-1]]), call[0].dtype)


OPERATORS: dict[str, Operator] = {"GridSample": _grid_sample, "Resize": _resize, "Upsample": _resize}
