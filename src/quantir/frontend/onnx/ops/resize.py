"""Resize and GridSample, as gathers. Indices and weights fold where sizes are fixed."""

from __future__ import annotations

import itertools
from fractions import Fraction

import numpy as np

from quantir.errors import InvalidModelError, ShapeError, UnsupportedError
from quantir.frontend.onnx.ops.delegated import delegate
from quantir.frontend.onnx.ops.elementwise import cast, widened
from quantir.frontend.onnx.ops.indexing import gather, iota
from quantir.frontend.onnx.ops.movement import along, expand, reshape
from quantir.frontend.onnx.trace import Call, Operator, Trace, Value
from quantir.shape_library.movement import axes_in
from quantir.shape_library.symbolic import Extent, maximum, minimum, product


def _real(g: Trace, size: Extent) -> Value:
    return cast(g, g.holding(size), np.float32)


def _coordinates(g: Trace, call: Call, size: Extent, resized: Extent, scale: Value) -> Value:
    """Where each output index lies on the input axis."""
    mode = call.get("coordinate_transformation_mode", "half_pixel" if call.opset > 10 else "asymmetric")
    index = cast(g, iota(g, resized), np.float32)
    if mode == "asymmetric":
        return g.op("Div", index, scale)
    if mode == "align_corners":
        return g.op("Div", g.op("Mul", index, _real(g, size - 1)), _real(g, maximum(resized - 1, 1)))
    centre = g.op("Div", g.op("Add", index, 0.5), scale)
    if mode == "tf_half_pixel_for_nn":
        return centre
    source = g.op("Sub", centre, 0.5)
    if mode == "half_pixel":
        return source
    if mode == "pytorch_half_pixel":  # A single output reads index 0.
        return g.op("Mul", source, _real(g, minimum(resized - 1, 1)))
    if mode == "half_pixel_symmetric":
        unused = g.op("Sub", _real(g, size), g.op("Div", _real(g, resized), scale))
        return g.op("Add", source, g.op("Mul", unused, 0.5))
    raise UnsupportedError(f"the coordinate transformation {mode!r} is not supported")


def _nearest(g: Trace, call: Call, source: Value) -> Value:
    mode = call.get("nearest_mode", "round_prefer_floor" if call.opset > 10 else "floor")
    if mode == "round_prefer_floor":
        return g.op("Ceil", g.op("Sub", source, 0.5))
    if mode == "round_prefer_ceil":
        return g.op("Floor", g.op("Add", source, 0.5))
    if mode in ("floor", "ceil"):
        return g.op(mode.capitalize(), source)
    raise InvalidModelError(f"{mode!r} is not a nearest_mode")


def _cubic_weight(g: Trace, distance: Value, a: float, near: bool) -> Value:
    """Keys' cubic convolution kernel, by Horner's rule."""
    first, *others = (a + 2, -a - 3, 0, 1) if near else (a, -5 * a, 8 * a, -4 * a)
    weight = g.constant(first, np.float32)
    for coefficient in others:
        weight = g.op("Add", g.op("Mul", weight, distance), coefficient)
    return weight


def _resize_axis(g: Trace, call: Call, x: Value, axis: int, source: Value) -> Value:
    def read(position: Value) -> Value:
        index = g.op("Clip", cast(g, position, np.int64), 0, g.holding(x.shape[axis] - 1))
        return gather(g, x, index, axis)

    mode = call.get("mode", "nearest")
    if mode == "nearest":
        return read(_nearest(g, call, source))
    if mode not in ("linear", "cubic"):
        raise InvalidModelError(f"its mode is {mode!r}, but must be nearest, linear or cubic")
    terms = []
    for tap in (0, 1) if mode == "linear" else (-1, 0, 1, 2):
        position = g.op("Add", g.op("Floor", source), tap)
        distance = g.op("Abs", g.op("Sub", source, position))
        if mode == "linear":
            weight = g.op("Sub", 1, distance)
        else:
            weight = _cubic_weight(g, distance, call.get("cubic_coeff_a", -0.75), tap in (0, 1))
        terms.append(g.op("Mul", read(position), along(g, cast(g, weight, x.dtype), axis, x.rank)))
    return g.op("Sum", *terms)


def _targets(g: Trace, call: Call, sizes: list[Extent]) -> list[tuple[Extent, Value]]:
    """The new size of each axis, and the scale that maps coordinates."""
    if (given := call.optional(3)) is not None and given.count != 0:
        resized = g.extents(given)
        return [(n, g.op("Div", _real(g, n), _real(g, size))) for n, size in zip(resized, sizes, strict=True)]
    scales = (
        g.constant(call.get("scales"), np.float32)
        if call.get("scales")
        else call[2 if call.opset > 10 else 1]
    )
    if scales.shape != (len(sizes),):
        raise ShapeError(f"it has {scales.count} scales for {len(sizes)} axes")
    if scales.read is None:
        real = g.op("Mul", scales, cast(g, g.holding(sizes), np.float32))
        resized = g.extents(cast(g, real, np.int64))
    else:
        factors = [Fraction(float(scale)) for scale in scales.read()]
        resized = [
            int(np.float32(size) * np.float32(f))
            if isinstance(size, int)
            else size * f.numerator // f.denominator
            for size, f in zip(sizes, [f.limit_denominator(4096) for f in factors], strict=True)
        ]
    return [(n, gather(g, scales, g.constant(i), 0)) for i, n in enumerate(resized)]


def _resize(g: Trace, call: Call) -> Value:
    nearest = call.get("mode", "nearest") == "nearest"
    for name, default in (("antialias", 0), ("keep_aspect_ratio_policy", "stretch")):
        if call.get(name, default) != default:
            raise UnsupportedError(f"{name}={call.get(name)!r} is not supported")
    if call.get("exclude_outside", 0) and call.get("mode") == "cubic":
        raise UnsupportedError("cubic interpolation with exclude_outside is not supported")
    x = call[0] if nearest else widened(g, call[0]) if call[0].is_float else cast(g, call[0], np.float32)
    axes = axes_in(call.get("axes", range(x.rank)), x.rank)
    for axis, (resized, scale) in zip(axes, _targets(g, call, [x.shape[i] for i in axes]), strict=True):
        if resized != x.shape[axis] or scale.scalar() not in (1, None):
            x = _resize_axis(g, call, x, axis, _coordinates(g, call, x.shape[axis], resized, scale))
    if not (nearest or call[0].is_float):
        limits = np.iinfo(call[0].dtype)
        x = g.op("Clip", g.op("Round", x), limits.min, limits.max)
    return cast(g, x, call[0].dtype)


def _taps(g: Trace, call: Call, coordinate: Value, size: Extent) -> list[tuple[Value, Value]]:
    """The index and the weight of each element that a coordinate in [-1, 1] reads on one axis."""
    corners, last = call.get("align_corners", 0), _real(g, size - 1)
    source = g.op("Mul", g.op("Add", coordinate, 1), last if corners else _real(g, size))
    source = g.op("Mul", source if corners else g.op("Sub", source, 1), 0.5)
    if call.get("padding_mode") == "border":
        source = g.op("Clip", source, 0, last)
    if call.get("mode") == "nearest":
        taps = [(g.op("Round", source), g.constant(1, np.float32))]
    else:
        low = g.op("Floor", source)
        fraction = g.op("Sub", source, low)
        taps = [(low, g.op("Sub", 1, fraction)), (g.op("Add", low, 1), fraction)]
    inside = [g.op("Clip", position, 0, last) for position, _ in taps]
    return [
        (cast(g, index, np.int64), g.op("Where", g.op("Equal", index, position), weight, 0))
        for index, (position, weight) in zip(inside, taps, strict=True)
    ]


def _grid_sample(g: Trace, call: Call) -> Value | list[Value]:
    if "cubic" in call.get("mode", "") or call.get("padding_mode") == "reflection":
        return delegate(g, call)
    x, grid = widened(g, call[0]), cast(g, call[1], np.float32)
    batch, channels, *sizes = x.shape
    points = reshape(
        g,
        grid,
        [g.same(grid.shape[0], batch, "the batches differ"), 1, product(grid.shape[1:-1]), len(sizes)],
    )
    axes = [_taps(g, call, gather(g, points, g.constant(-1 - i), -1), size) for i, size in enumerate(sizes)]
    flat, terms = reshape(g, x, [batch, channels, product(sizes)]), []
    for corner in itertools.product(*axes):
        index, weight = corner[0]
        for (position, factor), size in zip(corner[1:], sizes[1:], strict=True):
            index, weight = (
                g.op("Add", g.op("Mul", index, g.holding(size)), position),
                g.op("Mul", weight, factor),
            )
        read = g.op("GatherElements", flat, expand(g, index, [batch, channels, points.shape[2]]), axis=2)
        terms.append(g.op("Mul", read, cast(g, weight, x.dtype)))
    return cast(g, reshape(g, g.op("Sum", *terms), [batch, channels, *grid.shape[1:-1]]), call[0].dtype)


OPERATORS: dict[str, Operator] = {"GridSample": _grid_sample, "Resize": _resize, "Upsample": _resize}
