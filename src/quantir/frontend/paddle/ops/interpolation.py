"""Resizing, as gathers. Paddle multiplies each index by a float32 ratio, where ONNX divides by a scale."""

from __future__ import annotations

import functools
import operator
from fractions import Fraction

import numpy as np

from quantir.errors import InvalidModelError, ShapeError, UnsupportedError
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.frontend.onnx.ops.resize import as_float
from quantir.frontend.paddle.ops.operands import channels_first, sizes
from quantir.graph import SMALL, Value
from quantir.graph.casts import cast, widened
from quantir.graph.interpolation import CUBIC, interpolate, sample
from quantir.graph.movement import select
from quantir.shape_library.symbolic import Extent, maximum

_METHODS = ("nearest", "bilinear", "bicubic")


def _scales(g: OnnxBuilder, call: Call, count: int) -> list[Value]:
    """One for each axis, in the precision of the file: float64 from Paddle 3.3 on, and float32 before."""
    listed = g.constant(call.get("scale", []))
    scale = call.optional(3) or listed
    if scale.count == 0:
        return []
    if scale.count not in (1, count):
        raise ShapeError(f"it has {scale.count} scales for {count} axes")
    if scale.read is not None and not (np.isfinite(scale.read()) & (scale.read() > 0)).all():
        raise InvalidModelError(f"its scale is {scale.read().tolist()}, but must be positive")
    flat = g.reshape(scale if scale.dtype == np.float64 else cast(g, scale, np.float32), [scale.count])
    return [select(g, flat, 0, 0 if scale.count == 1 else i) for i in range(count)]


def _scaled(g: OnnxBuilder, size: Extent, scale: Value) -> Extent:
    if (known := scale.scalar()) is not None and (exact := Fraction(known)).denominator <= SMALL:
        return size * exact.numerator // exact.denominator
    return g.extents(cast(g, scale * size, np.int64))[0]


def _targets(g: OnnxBuilder, call: Call, old: list[Extent], corners: bool) -> list[tuple[Extent, Value]]:
    """Each axis's new size and ratio. A list of sizes overrides a scale, but a tensor keeps its ratio."""
    listed, packed, scales = sizes(g, call, 2), sizes(g, call, 1), _scales(g, call, len(old))
    scales = [] if listed else scales
    fixed = [call.get(name, 0) for name in ("out_d", "out_h", "out_w")][-len(old) :]
    new = listed or packed or [_scaled(g, *pair) for pair in zip(old, scales, strict=False)] or fixed
    if len(new) != len(old):
        raise ShapeError(f"it has {len(new)} sizes for {len(old)} axes")
    for size in new:
        g.require_at_most(1, size, f"it resizes an axis to {size}, but must leave at least one element")
    pairs = list(zip(old, new, strict=True))
    if corners:
        ratios = [as_float(g, m - 1) / maximum(n - 1, 1) for m, n in pairs]
    elif scales:  # Paddle copies the input if they leave every size as it is.
        equal = [g.holding(m).equals(n) for m, n in pairs]
        copies = functools.reduce(operator.and_, equal)
        ratios = [g.where(copies, 1, cast(g, 1 / scale, np.float32)) for scale in scales]
    else:
        ratios = [as_float(g, m) / n for m, n in pairs]
    return [(n, g.where(g.holding(n).equals(1), 0, ratio)) for n, ratio in zip(new, ratios, strict=True)]


def _interpolate(g: OnnxBuilder, call: Call, x: Value) -> Value:
    method = call.choice("interp_method", *dict.fromkeys([call.op.removesuffix("_interp"), *_METHODS]))
    corners, asymmetric = call.get("align_corners", True), call.choice("align_mode", 1, 0)
    centred = not corners and (method == "bicubic" or (method == "bilinear" and not asymmetric))
    if x.rank != 4 and (x.rank, method) != (5, "nearest"):
        raise ShapeError(f"its input has {x.rank} axes, but must have 4")
    if method != "nearest" and not x.is_float:
        raise UnsupportedError(f"it interpolates {x.dtype.name} values. Cast them to float32 first.")
    result = x if method == "nearest" else widened(g, x)
    for axis, (size, ratio) in enumerate(_targets(g, call, list(x.shape[2:]), corners), start=2):
        if size == x.shape[axis] and (size == 1 or ratio.scalar() == 1):
            continue
        index = cast(g, g.iota(size), np.float32)
        at = (index + 0.5) * ratio - 0.5 if centred else index * ratio
        if method == "nearest":
            below = g.map("floor", at)
            result = sample(
                g, result, g.where(at - below >= 0.5, below + 1, below) if corners else below, axis
            )
        else:
            result = interpolate(g, result, at, axis, CUBIC if method == "bicubic" else None)
    return cast(g, result, x.dtype)


OPERATORS: dict[str, Operator] = {f"{method}_interp": channels_first(_interpolate) for method in _METHODS}
