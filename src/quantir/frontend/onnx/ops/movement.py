"""Operators that rearrange, cut or join tensors, and those that read or take a shape."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from quantir.errors import InvalidModelError, ShapeError
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.frontend.onnx.ops.axes import Axes, as_list, at_run_time, count_of, listed
from quantir.graph import Value
from quantir.graph.builder import MAX_ELEMENTS
from quantir.graph.casts import cast
from quantir.graph.movement import (
    concatenate,
    narrow,
    select,
    split,
    squeeze,
    take,
    tile,
    transpose,
    unsqueeze,
)
from quantir.graph.reductions import require_all
from quantir.shape_library import show
from quantir.shape_library.movement import axes_in, axis_in, reshape_shape, slice_range
from quantir.shape_library.symbolic import Extent, maximum, product


def require_shape(g: OnnxBuilder, x: Value, shape: Sequence[Extent], what: str) -> None:
    problem = f"{what} has the shape {show(x.shape)}, but must have {show(shape)}"
    if x.rank != len(shape):
        raise ShapeError(problem)
    for size, wanted in zip(x.shape, shape, strict=True):
        g.require_zero(size - wanted, problem)


def _squeeze(g: OnnxBuilder, call: Call) -> Value:
    x = call[0]
    if given := at_run_time(call, 1):
        dropped = Axes(g, given, x.rank)
        dropped.require_unit(x.shape)
        return g.reshape(x, dropped.dropped_from(x.shape))
    if (axes := listed(g, call, "axes", 1)) is None:
        axes = [axis for axis, size in enumerate(x.shape) if size == 1]
        for size in x.shape:
            if not isinstance(size, int):  # The result's rank has to be the same in every run.
                g.require_at_most(2, size, f"it has no axes, so it would also drop {size} when that is 1")
    return squeeze(g, x, axes)


def _unsqueeze(g: OnnxBuilder, call: Call) -> Value:
    x = call[0]
    if given := at_run_time(call, 1):
        return g.reshape(x, Axes(g, given, x.rank + count_of(given)).inserted_in(x.shape))
    return unsqueeze(g, x, listed(g, call, "axes", 1) or [])


def _flatten(g: OnnxBuilder, call: Call) -> Value:
    x, axis = call[0], call.get("axis", 1)
    axis = axis if axis == x.rank else axis_in(axis, x.rank)
    return g.reshape(x, [product(x.shape[:axis]), product(x.shape[axis:])])


def _gathered_slice(g: OnnxBuilder, call: Call) -> Value:
    """A Slice whose axes or steps are known only at run time. A view has fixed strides, so it gathers."""
    x, starts, ends = call[0], as_list(g, call[1]), as_list(g, call[2])
    steps = as_list(g, call.optional(4) or g.broadcast(g.constant(1), starts.shape))
    given = at_run_time(call, 3) or (
        None if isinstance(starts.count, int) else call.optional(3) or g.iota(starts.count)
    )
    if given:
        named, axes = Axes(g, given, x.rank), list(range(x.rank))
        starts, ends, steps = (
            named.spread(starts, 0),
            named.spread(ends, MAX_ELEMENTS),
            named.spread(steps, 1),
        )
    else:
        axes = axes_in(listed(g, call, "axes", 3) or range(count_of(starts)), x.rank)
        for value in (starts, ends, steps):
            g.same(value.count, len(axes), "a list and the axes differ in length")
    require_all(g, ~steps.equals(0), "a slice's step cannot be 0")
    sizes = g.holding([x.shape[axis] for axis in axes])
    steps = g.where(steps.equals(0), 1, g.clip(steps, -MAX_ELEMENTS, MAX_ELEMENTS))
    shift = cast(g, steps < 0, np.int64)
    first = g.clip(g.where(starts < 0, starts + sizes, starts), 0, sizes - shift)
    last = g.clip(g.where(ends < 0, ends + sizes, ends), -shift, sizes - shift)
    spans = g.map("maximum", g.where(steps < 0, first - last, last - first), 0)
    for i, length in enumerate(g.extents((spans + abs(steps) - 1) / abs(steps))):
        x = take(g, x, g.iota(length) * select(g, steps, 0, i) + select(g, first, 0, i), axes[i])
    return x


def _slice(g: OnnxBuilder, call: Call) -> Value:
    x, bounds = call[0], call.optional(1)
    if at_run_time(call, 3) or at_run_time(call, 4) or (bounds and not isinstance(bounds.count, int)):
        return _gathered_slice(g, call)
    starts = call.get("starts") or g.extents(call[1])
    ends = call.get("ends") or g.extents(call[2])
    axes = axes_in(listed(g, call, "axes", 3) or range(len(starts)), x.rank)
    steps = listed(g, call, "steps", 4) or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        step = max(-MAX_ELEMENTS, min(step, MAX_ELEMENTS))  # A longer one reads the same, and overflows.
        if step < 0 and start != -1:  # Where Python's slice would be empty, ONNX's starts at 0.
            start = maximum(start, -x.shape[axis])
        first, length, needs_an_element = slice_range(x.shape[axis], start, end, step)
        if needs_an_element:
            g.require_at_most(1, x.shape[axis], f"axis {axis} is empty, which this slice does not support")
        x = narrow(g, x, axis, first, length, step)
    return x


def _split(g: OnnxBuilder, call: Call) -> list[Value]:
    x, parts = call[0], call.get("num_outputs", len(call.outputs))
    axis = axis_in(call.get("axis", 0), x.rank)
    lengths = call.get("split") or (g.extents(given) if (given := call.optional(1)) is not None else None)
    if len(lengths or ()) not in (0, parts) or parts != len(call.outputs):
        raise InvalidModelError(f"it has {len(call.outputs)} outputs, but asks for another number of parts")
    if not lengths:
        if call.opset < 18:
            g.require_zero(x.shape[axis] % parts, f"{x.shape[axis]} does not divide into {parts} equal parts")
        each = (x.shape[axis] + parts - 1) // parts
        lengths = [*[each] * (parts - 1), x.shape[axis] - each * (parts - 1)]
    return split(g, x, axis, lengths)


def _tile(g: OnnxBuilder, call: Call) -> Value:
    x, repeats = call[0], g.extents(call[1])
    if len(repeats) != x.rank:
        raise ShapeError(f"it has {len(repeats)} repeats for {x.rank} axes")
    return tile(g, x, repeats)


def _depth_to_space(g: OnnxBuilder, call: Call) -> Value:
    (n, c, h, w), b = call[0].shape, call.need("blocksize")
    if call.choice("mode", "DCR", "CRD") == "DCR":
        blocks = transpose(g, g.reshape(call[0], [n, b, b, c // (b * b), h, w]), [0, 3, 4, 1, 5, 2])
    else:
        blocks = transpose(g, g.reshape(call[0], [n, c // (b * b), b, b, h, w]), [0, 1, 4, 2, 5, 3])
    return g.reshape(blocks, [n, c // (b * b), h * b, w * b])


def _space_to_depth(g: OnnxBuilder, call: Call) -> Value:
    (n, c, h, w), b = call[0].shape, call.need("blocksize")
    order = [0, 3, 5, 1, 2, 4] if call.choice("mode", "DCR", "CRD") == "DCR" else [0, 1, 3, 5, 2, 4]
    blocks = transpose(g, g.reshape(call[0], [n, c, h // b, b, w // b, b]), order)
    return g.reshape(blocks, [n, c * b * b, h // b, w // b])


def _constant_of_shape(g: OnnxBuilder, call: Call) -> Value:
    return g.broadcast(g.reshape(call.get("value") or g.constant(np.float32(0)), []), g.extents(call[0]))


def _expand(g: OnnxBuilder, call: Call) -> Value:
    asked = tuple(g.extents(call[1]))
    shape = g.common_shape(call[0].shape, asked)
    g.require_broadcast(asked, shape)
    return g.broadcast(call[0], shape)


def _reshape(g: OnnxBuilder, call: Call) -> Value:
    return g.reshape(call[0], reshape_shape(call[0].shape, g.extents(call[1]), not call.get("allowzero", 0)))


OPERATORS: dict[str, Operator] = {
    "Concat": lambda g, call: concatenate(g, [call[i] for i in range(len(call.inputs))], call.need("axis")),
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "Flatten": _flatten,
    "Identity": lambda g, call: [call.operand(0)],
    "Reshape": _reshape,
    "Shape": lambda g, call: g.holding(call[0].shape[call.get("start") : call.get("end")]),
    "Size": lambda g, call: g.holding(call[0].count),
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": lambda g, call: transpose(g, call[0], call.get("perm", range(call[0].rank)[::-1])),
    "Unsqueeze": _unsqueeze,
}
