"""Operators of detection models, which read an image at positions that other tensors give.

They gather whole pixels from a channels-last table, so that the channels of one read lie side by side.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from quantir.errors import InvalidModelError, ShapeError
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.frontend.onnx.ops.indexing import flat_index
from quantir.frontend.onnx.ops.movement import require_shape
from quantir.frontend.onnx.ops.windows import check_fits, read_axes
from quantir.graph import Value
from quantir.graph.casts import cast, widened
from quantir.graph.contractions import add_bias, matmul
from quantir.graph.movement import along, move_axis, narrow, select, take, transpose, unsqueeze
from quantir.graph.reductions import reduce, require_all
from quantir.shape_library import show
from quantir.shape_library.symbolic import Extent, maximum, product

_FARTHEST = 2**24
"""Beyond this a float32 no longer tells one pixel from the next."""


class _Tap(NamedTuple):
    """A read along one axis. The index is always in range, and `counts` says whether it is meant."""

    at: Value
    weight: Value
    counts: Value


def _neighbours(g: OnnxBuilder, position: Value, size: Extent) -> list[_Tap]:
    """The two elements that linear interpolation reads. Those beyond an end do not count."""
    below, taps = g.map("floor", position), []
    for at, weight in ((below, 1 - (position - below)), (below + 1, position - below)):
        inside = (at >= 0) & (at < size)
        taps.append(_Tap(cast(g, g.where(inside, at, 0), np.int64), weight, inside))
    return taps


def _corners(g: OnnxBuilder, pixels: Value, image: Value, axes: Sequence[Sequence[_Tap]]) -> Iterator[Value]:
    """The weighted pixel for each choice of a tap on every axis. `pixels` is [images, sizes..., channels]."""
    sizes = pixels.shape[:-1]
    table = g.reshape(pixels, [product(sizes), pixels.shape[-1]])
    for corner in itertools.product(*axes):
        indices, weights, counts = zip(*corner, strict=True)
        weight = unsqueeze(g, functools.reduce(operator.mul, weights), [-1])
        counted = unsqueeze(g, functools.reduce(operator.and_, counts), [-1])
        yield g.where(counted, take(g, table, flat_index([image, *indices], sizes), 0) * weight, 0)


def _deformable_conv(g: OnnxBuilder, call: Call) -> Value:
    """Samples each window into a row, and multiplies the rows by the weight."""
    x, weight, offsets, mask = widened(g, call[0]), widened(g, call[1]), call[2], call.optional(4)
    groups, parts = call.get("group", 1), call.get("offset_group", 1)
    (batch, channels, *sizes), (outputs, depth, *kernel) = x.shape, weight.shape
    axes = read_axes(call, tuple(sizes), kernel)
    check_fits(g, axes)
    if min(groups, parts) < 1:
        raise InvalidModelError("its numbers of groups must be positive")
    g.same(channels, depth * groups, "the input and the weight differ in channels")
    for size, count in ((channels, parts), (outputs, groups)):
        g.require_zero(size % count, f"{size} channels do not divide into {count} groups")
    rank, steps, taps = len(axes), [axis.steps for axis in axes], product(kernel)
    require_shape(g, offsets, [batch, parts * taps * rank, *steps], "its offset tensor")

    def by_window(values: Value, *last: int) -> Value:
        """As [batch, parts, steps..., kernel..., last...]."""
        moved = move_axis(
            g, g.reshape(widened(g, values), [batch, parts, taps * product(last), product(steps)]), 2, 3
        )
        return g.reshape(moved, [batch, parts, *steps, *kernel, *last])

    offsets, reads = by_window(offsets, rank), []
    for i, axis in enumerate(axes):
        regular = along(g, axis.starts(g), i, 2 * rank) + along(
            g, g.iota(axis.kernel) * axis.dilation, rank + i, 2 * rank
        )
        reads.append(_neighbours(g, select(g, offsets, -1, i) + cast(g, regular, x.dtype), axis.size))
    pixels = move_axis(g, g.reshape(x, [batch * parts, channels // parts, *sizes]), 1, -1)
    image = g.reshape(g.iota(batch * parts), [batch, parts, *[1] * 2 * rank])
    samples = g.op("Sum", *_corners(g, pixels, image, reads))
    if mask is not None:
        require_shape(g, mask, [batch, parts * taps, *steps], "its mask")
        samples = samples * by_window(mask, 1)
    samples = move_axis(g, g.reshape(samples, [batch, parts, product(steps), taps, channels // parts]), 1, 3)
    rows = move_axis(g, g.reshape(samples, [batch * product(steps), taps, groups, depth]), 2, 0)
    filters = g.reshape(move_axis(g, weight, 1, -1), [groups, outputs // groups, taps * depth])
    total = matmul(g, g.reshape(rows, [groups, rows.shape[1], taps * depth]), filters, transpose_rhs=True)
    total, bias = g.reshape(move_axis(g, total, 0, 1), [batch, *steps, outputs]), call.optional(3)
    return cast(g, move_axis(g, add_bias(g, total, bias and widened(g, bias)), -1, 1), call[0].dtype)


# A region's samples have the axes [regions, rows, columns, row samples, column samples].


def _regions(g: OnnxBuilder, call: Call, images: Value, boxes: Value) -> tuple[Value, Value, list[Value]]:
    """The pixels, each region's image, and the regions' scaled top, left, bottom and right."""
    if (x := widened(g, call[0])).rank != 4:
        raise ShapeError(f"its input has the shape {show(x.shape)}, but must have 4 axes")
    require_all(g, (images >= 0) & (images < x.shape[0]), "a region's batch index is out of range")
    scaled = cast(g, boxes, x.dtype) * call.get("spatial_scale", 1)
    require_all(g, near := abs(scaled) < _FARTHEST, "a region's corner is not finite, or is beyond 2^24")
    edges = [along(g, select(g, g.where(near, scaled, 0), 1, i), 0, 5) for i in (1, 0, 3, 2)]
    return move_axis(g, x, 1, -1), along(g, cast(g, images, np.int64), 0, 5), edges


def _samples(g: OnnxBuilder, counts: Value, axis: int) -> Value:
    """0, 1, ... along `axis`, for the bin that needs the most."""
    most = g.extents(reduce(g, "maximum", cast(g, counts, np.int64), range(counts.rank), keep=False))[0]
    return cast(g, along(g, g.iota(maximum(most, 0)), axis, 5), counts.dtype)


def _roi_align(g: OnnxBuilder, call: Call) -> Value:
    """As the standard's reference has it, the mode "max" takes the largest weighted corner of any sample."""
    modes = ("half_pixel", "output_half_pixel") if call.opset >= 16 else ("output_half_pixel",)
    centred = call.choice("coordinate_transformation_mode", *modes) == "half_pixel"
    bins, ratio = (call.get("output_height", 1), call.get("output_width", 1)), call.get("sampling_ratio", 0)
    if min(bins) < 1 or ratio < 0:
        raise InvalidModelError("its output size must be positive, and its sampling_ratio not negative")
    require_shape(g, call[1], [call[2].count, 4], "its list of regions")
    pixels, image, edges = _regions(g, call, call[2], call[1])
    edges, reads, counts, used = [edge - 0.5 * centred for edge in edges], [], [], []
    for i, size in enumerate(pixels.shape[1:3]):
        length = edges[i + 2] - edges[i]
        step = (length if centred else g.map("maximum", length, 1)) / bins[i]
        count = g.constant(ratio, step.dtype) if ratio else g.map("maximum", g.map("ceil", step), 0)
        sample, first = _samples(g, count, 3 + i), cast(g, along(g, g.iota(bins[i]), 1 + i, 5), step.dtype)
        at = edges[i] + first * step + (sample + 0.5) * step / count
        counts.append(count)
        used.append(sample < count)
        inside = used[-1] & (at >= -1) & (at <= size)
        below, above = _neighbours(g, g.clip(at, 0, size - 1), size)
        reads.append(
            [below._replace(counts=inside & below.counts), above._replace(counts=inside & above.counts)]
        )
    corners, count = (
        list(_corners(g, pixels, image, reads)),
        g.reshape(g.broadcast(counts[0] * counts[1], image.shape), [image.count, 1, 1, 1]),
    )
    if call.choice("mode", "avg", "max") == "avg":
        result = reduce(g, "add", g.op("Sum", *corners), [3, 4], keep=False) / g.map("maximum", count, 1)
    else:
        candidates = g.where(unsqueeze(g, used[0] & used[1], [-1]), g.op("Max", *corners), -np.inf)
        result = g.where(count > 0, reduce(g, "maximum", candidates, [3, 4], keep=False), 0)
    return cast(g, transpose(g, result, [0, 3, 1, 2]), call[0].dtype)


def _max_roi_pool(g: OnnxBuilder, call: Call) -> Value:
    """Corners are rounded to whole pixels, and belong to the region. An empty bin gives 0."""
    if len(bins := call.need("pooled_shape")) != 2 or min(bins) < 1:
        raise InvalidModelError(f"its pooled_shape is {show(bins)}, but must be two positive sizes")
    require_shape(g, call[1], [call[1].shape[0], 5], "its list of regions")
    boxes = narrow(g, call[1], 1, 1, 4)
    pixels, image, edges = _regions(g, call, select(g, widened(g, call[1]), 1, 0), boxes)
    edges, reads = [g.op("Sign", edge) * g.map("floor", abs(edge) + 0.5) for edge in edges], []
    for i, size in enumerate(pixels.shape[1:3]):
        step = g.map("maximum", edges[i + 2] - edges[i] + 1, 1) / bins[i]
        index = cast(g, along(g, g.iota(bins[i]), 1 + i, 5), step.dtype)
        start = g.clip(g.map("floor", index * step) + edges[i], 0, size)
        end = g.clip(g.map("ceil", (index + 1) * step) + edges[i], 0, size)
        at = start + _samples(g, end - start, 3 + i)
        reads.append(_Tap(cast(g, g.where(at < end, at, 0), np.int64), g.constant(1, at.dtype), at < end))
    (read,) = _corners(g, pixels, image, [[tap] for tap in reads])
    used = unsqueeze(g, reads[0].counts & reads[1].counts, [-1])
    result = reduce(g, "maximum", g.where(used, read, -np.inf), [3, 4], keep=False)
    result = g.where(reduce(g, "maximum", used, [3, 4], keep=False), result, 0)
    return cast(g, transpose(g, result, [0, 3, 1, 2]), call[0].dtype)


OPERATORS: dict[str, Operator] = {
    "DeformConv": _deformable_conv,
    "MaxRoiPool": _max_roi_pool,
    "RoiAlign": _roi_align,
}
