"""Resize and GridSample, as gathers, and AffineGrid. Indices and weights fold where sizes are fixed."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from quantir.errors import ShapeError
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.frontend.onnx.ops.movement import require_shape
from quantir.graph import Value
from quantir.graph.casts import cast, widened
from quantir.graph.grids import Sampling, grid_sample
from quantir.graph.interpolation import CUBIC, Filter, filter_taps, interpolate, resample, sample
from quantir.graph.movement import along, select
from quantir.graph.reductions import require_all
from quantir.shape_library.movement import axes_in
from quantir.shape_library.symbolic import Extent, maximum, minimum

_LARGEST_DENOMINATOR = 64

_TRANSFORMATIONS = (
    "half_pixel",
    "align_corners",
    "asymmetric",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_crop_and_resize",
    "tf_half_pixel_for_nn",
)


@dataclass(frozen=True)
class _Target:
    """What becomes of one axis. `scale` maps coordinates, and `crop` has the relative start and end."""

    size: Extent
    scale: Value
    crop: tuple[Value, Value] | None = None
    may_be_unscaled: bool = False

    def keeps(self, size: Extent) -> bool:
        whole = self.crop is None or [bound.scalar() for bound in self.crop] == [0, 1]
        return whole and self.size == size and self.scale.scalar() in (1, None)


def as_float(g: OnnxBuilder, size: Extent) -> Value:
    return cast(g, g.holding(size), np.float32)


def _coordinates(g: OnnxBuilder, call: Call, size: Extent, target: _Target) -> Value:
    """Where each output index lies on the input axis."""
    mode = call.get("coordinate_transformation_mode", "half_pixel" if call.opset > 10 else "asymmetric")
    resized, scale = target.size, target.scale
    index = cast(g, g.iota(resized), np.float32)
    if target.crop is not None:
        start, end = target.crop
        spread = start * (size - 1) + index * (end - start) * (size - 1) / maximum(resized - 1, 1)
        return g.where(g.holding(resized) > 1, spread, (start + end) * 0.5 * (size - 1))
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


def _resize_axis(g: OnnxBuilder, call: Call, x: Value, axis: int, source: Value, scale: Value) -> Value:
    mode = call.get("mode", "nearest")
    if mode == "nearest":
        return sample(g, x, _nearest(g, call, source, scale), axis)
    a = call.get("cubic_coeff_a", CUBIC) if mode == "cubic" else None
    stretch = g.where((scale > 0) & (scale < 1), 1 / scale, 1) if call.get("antialias") else as_float(g, 1)
    exclude_outside = bool(call.get("exclude_outside"))
    if stretch.scalar() == 1 and not (exclude_outside and mode == "cubic"):
        return interpolate(g, x, source, axis, a)
    return resample(
        g, x, *filter_taps(g, source, x.shape[axis], Filter.of(a), stretch, exclude_outside), axis
    )


def _scaled_size(g: OnnxBuilder, size: Extent, scale: Value) -> Extent:
    """The floor of a float32 product. A symbolic size is multiplied by a fraction where that gives the same.

    It does if the scale's error is too small to round a whole product down, or any other up to a whole one.
    """
    if not isinstance(size, int) and (known := scale.scalar()) is not None and known > 0:
        simple = Fraction(known).limit_denominator(_LARGEST_DENOMINATOR)
        if -(2**-25) <= 1 - simple / Fraction(known) <= 2**-24:
            return size * simple.numerator // simple.denominator
    return g.extents(cast(g, scale * size, np.int64))[0]


def _by_sizes(g: OnnxBuilder, call: Call, sizes: list[Extent], wanted: list[Extent]) -> list[_Target]:
    if len(wanted) != len(sizes):
        raise ShapeError(f"it has {len(wanted)} sizes for {len(sizes)} axes")
    scales = [as_float(g, n) / size for n, size in zip(wanted, sizes, strict=True)]
    if (policy := call.get("keep_aspect_ratio_policy", "stretch")) == "stretch":
        return list(map(_Target, wanted, scales))
    for size in sizes:
        g.require_at_most(1, size, "an empty axis has no aspect ratio to keep")
    scale = g.op("Min" if policy == "not_larger" else "Max", *scales)
    rounded = (cast(g, g.map("floor", scale * size + 0.5), np.int64) for size in sizes)
    return [_Target(g.extents(size)[0], scale) for size in rounded]


def _targets(g: OnnxBuilder, call: Call, sizes: list[Extent]) -> list[_Target]:
    if (given := call.optional(3)) is not None and given.count != 0:
        if (scales := call.optional(2)) is not None:
            g.require_zero(scales.count, "it has both scales and sizes")
        return _by_sizes(g, call, sizes, g.extents(given))
    listed = call.get("scales")
    scales = g.constant(listed, np.float32) if listed else call[2 if call.opset > 10 else 1]
    require_shape(g, scales, [len(sizes)], "its list of scales")
    require_all(g, scales > 0, "its scales must be positive")
    factors = [select(g, scales, 0, i) for i in range(len(sizes))]
    return [
        _Target(_scaled_size(g, size, scale), scale, may_be_unscaled=not scales.is_known)
        for size, scale in zip(sizes, factors, strict=True)
    ]


def _cropped(g: OnnxBuilder, roi: Value, targets: list[_Target]) -> list[_Target]:
    require_shape(g, roi, [2 * len(targets)], "its roi")
    bounds = [select(g, cast(g, roi, np.float32), 0, i) for i in range(2 * len(targets))]
    return [replace(each, crop=(bounds[i], bounds[len(targets) + i])) for i, each in enumerate(targets)]


def _resize(g: OnnxBuilder, call: Call) -> Value:
    nearest = call.choice("mode", "nearest", "linear", "cubic") == "nearest"
    crops = call.choice("coordinate_transformation_mode", *_TRANSFORMATIONS) == "tf_crop_and_resize"
    call.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    # Each of these is read in its own mode, if an axis changes.
    call.ignore("antialias", "cubic_coeff_a", "exclude_outside", "extrapolation_value", "nearest_mode", 1)
    x = call[0] if nearest else widened(g, call[0]) if call[0].is_float else cast(g, call[0], np.float32)
    axes = axes_in(call.get("axes", range(x.rank)), x.rank)
    targets, inside = _targets(g, call, [x.shape[i] for i in axes]), []
    for axis, target in zip(axes, _cropped(g, call[1], targets) if crops else targets, strict=True):
        if not target.keeps(size := x.shape[axis]):
            source = _coordinates(g, call, size, target)
            if crops:
                inside.append(along(g, (source >= 0) & (source <= size - 1), axis, x.rank))
            resized = _resize_axis(g, call, x, axis, source, target.scale)
            if target.may_be_unscaled and not nearest and not crops:  # A weight of 0 would spread a NaN.
                resized = g.where(target.scale.equals(1), sample(g, x, g.iota(target.size), axis), resized)
            x = resized
    if inside:
        x = g.where(functools.reduce(operator.and_, inside), x, call.get("extrapolation_value", 0))
    if not (nearest or call[0].is_float):
        limits = np.iinfo(call[0].dtype)
        x = g.clip(g.map("round", x), limits.min, limits.max)
    return cast(g, x, call[0].dtype)


def _grid_sample(g: OnnxBuilder, call: Call) -> Value:
    mode = call.choice("mode", "linear", "nearest", "cubic", "bilinear", "bicubic").removeprefix("bi")
    padding = call.choice("padding_mode", "zeros", "border", "reflection")
    x, grid = call[0], call[1]
    require_shape(g, grid, [x.shape[0], *grid.shape[1 : x.rank - 1], x.rank - 2], "its grid")
    return grid_sample(
        g, x, grid, Sampling(mode, padding, bool(call.get("align_corners")), rounds_first=True)
    )


def _affine_grid(g: OnnxBuilder, call: Call) -> Value:
    """The standard's function body has branches that differ in rank, so it needs the sizes to be constant."""
    theta, (batch, _, *sizes) = widened(g, call[0]), g.extents(call[1])
    require_shape(g, theta, [batch, len(sizes), len(sizes) + 1], "its theta")
    matrices = g.reshape(theta, [theta.shape[0], *[1] * len(sizes), *theta.shape[1:]])
    terms, corners = [], call.get("align_corners")
    for axis, size in reversed(list(enumerate(sizes, 1))):
        step = 2 / cast(g, g.holding(maximum(size - 1 if corners else size, 1)), theta.dtype)
        points = cast(g, g.iota(size), theta.dtype) * step + (-1 if corners else step / 2 - 1)
        terms.append(select(g, matrices, -1, len(sizes) - axis) * along(g, points, axis, len(sizes) + 2))
    return cast(g, g.op("Sum", *terms, select(g, matrices, -1, len(sizes))), call[0].dtype)


OPERATORS: dict[str, Operator] = {
    "AffineGrid": _affine_grid,
    "GridSample": _grid_sample,
    "Resize": _resize,
    "Upsample": _resize,
}
