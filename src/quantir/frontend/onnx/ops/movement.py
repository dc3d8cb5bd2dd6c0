"""Operators that rearrange, cut or join tensors, and those that read or take a shape."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from quantir.errors import InvalidModelError, ShapeError
from quantir.frontend.onnx.tensors import MAX_ELEMENTS
from quantir.frontend.onnx.trace import Call, Operator, Trace, Value
from quantir.shape_library import broadcast_shape, show
from quantir.shape_library.movement import (
    axes_in,
    axis_in,
    broadcast_extent,
    may_stretch,
    reshape_shape,
    slice_range,
)
from quantir.shape_library.symbolic import Extent, Extents, maximum, product


def listed(g: Trace, call: Call, name: str, index: int) -> list[int] | None:
    """Constant integers that older opsets give as an attribute, and newer ones as an input."""
    if name in call.attributes:
        return list(call.get(name))
    return None if (value := call.optional(index)) is None else g.integers(value, name)


def require_shape(g: Trace, x: Value, shape: Sequence[Extent], what: str) -> None:
    problem = f"{what} has the shape {show(x.shape)}, but must have {show(shape)}"
    if x.rank != len(shape):
        raise ShapeError(problem)
    for size, wanted in zip(x.shape, shape, strict=True):
        g.require_zero(size - wanted, problem)


def reshape(g: Trace, x: Value, shape: Sequence[Extent]) -> Value:
    if tuple(shape) == x.shape:
        return x
    result = g.step("Reshape", [x], x.dtype, shape)
    g.require_zero(x.count - result.count, f"{show(x.shape)} cannot be reshaped to {show(result.shape)}")
    return result


def along(g: Trace, x: Value, axis: int, rank: int) -> Value:
    """A vector, made to broadcast along one axis of a tensor of the given rank."""
    return reshape(g, x, [x.count if i == axis % rank else 1 for i in range(rank)])


def transpose(g: Trace, x: Value, permutation: Sequence[int]) -> Value:
    if sorted(permutation) != list(range(x.rank)):
        raise ShapeError(f"{show(permutation)} is not a permutation of {x.rank} axes")
    if list(permutation) == sorted(permutation):
        return x
    return g.step(
        "Transpose", [x], x.dtype, [x.shape[i] for i in permutation], permutation=tuple(permutation)
    )


def move_axis(g: Trace, x: Value, source: int, target: int) -> Value:
    order = list(range(x.rank))
    order.insert(axis_in(target, x.rank), order.pop(axis_in(source, x.rank)))
    return transpose(g, x, order)


def expand(g: Trace, x: Value, shape: Sequence[Extent]) -> Value:
    if tuple(shape) == x.shape:
        return x
    result = g.step("Expand", [x], x.dtype, shape)
    _require_broadcast(g, x.shape, result.shape)
    return result


def _require_broadcast(g: Trace, shape: Sequence[Extent], to: Extents) -> None:
    problem = f"{show(shape)} does not broadcast to {show(to)}"
    if len(shape) > len(to):
        raise ShapeError(problem)
    for size, target in zip(reversed(shape), reversed(to), strict=False):
        if size != 1:
            g.require_zero((size - target) * (size - 1 if may_stretch(size, target) else 1), problem)


def common_shape(*shapes: Extents) -> Extents:
    broadcast_shape(*shapes)  # For its error.
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(functools.reduce(broadcast_extent, sizes) for sizes in columns)[::-1]


def align(g: Trace, values: Sequence[Value], skip: int = 0) -> tuple[Extents, list[Value]]:
    """Broadcast all but the last `skip` axes, so that afterwards only axes of the fixed size 1 stretch.

    An operand is expanded at run time only on an axis where the symbols leave open whether it has to be.
    """
    leading = [value.shape[: max(value.rank - skip, 0)] for value in values]
    shape = common_shape(*leading)
    aligned = []
    for value, sizes in zip(values, leading, strict=True):
        targets = shape[len(shape) - len(sizes) :]
        stretched = [1 if size == 1 else target for size, target in zip(sizes, targets, strict=True)]
        aligned.append(expand(g, value, (*stretched, *value.shape[len(sizes) :])))
    return shape, aligned


def narrow(g: Trace, x: Value, axis: int, start: Extent, length: Extent, step: int = 1) -> Value:
    """`length` elements of one axis, which the caller knows to be there."""
    if (start, length, step) == (0, x.shape[axis], 1):
        return x
    axis, shape = axis_in(axis, x.rank), list(x.shape)
    shape[axis] = length
    return g.step(
        "Slice",
        [x],
        x.dtype,
        shape,
        axis=axis,
        start=start if length != 0 else 0,
        stride=step if length != 1 else 1,
    )


def split(g: Trace, x: Value, axis: int, lengths: Sequence[Extent]) -> list[Value]:
    *starts, total = itertools.accumulate(lengths, initial=0)
    g.same(total, x.shape[axis], "the parts do not add up to the axis")
    return [narrow(g, x, axis, start, length) for start, length in zip(starts, lengths, strict=True)]


def concatenate(g: Trace, values: Sequence[Value], axis: int) -> Value:
    if len({(value.rank, value.dtype) for value in values}) != 1:
        raise ShapeError(
            f"cannot join {', '.join(v.dtype.name + show(v.shape) for v in values[:8]) or 'nothing'}"
        )
    axis = axis_in(axis, values[0].rank)
    values = [value for value in values if value.shape[axis] != 0] or values[:1]
    shape = [
        sum(sizes) if i == axis else functools.reduce(lambda a, b: g.same(a, b, f"axis {i} differs"), sizes)
        for i, sizes in enumerate(zip(*(value.shape for value in values), strict=True))
    ]
    return values[0] if len(values) == 1 else g.step("Concat", values, values[0].dtype, shape, axis=axis)


def unsqueeze(g: Trace, x: Value, axes: Sequence[int]) -> Value:
    rank, sizes = x.rank + len(axes), iter(x.shape)
    new = axes_in(axes, rank)
    return reshape(g, x, [1 if axis in new else next(sizes) for axis in range(rank)])


def squeeze(g: Trace, x: Value, axes: Sequence[int]) -> Value:
    dropped = axes_in(axes, x.rank)
    for axis in dropped:
        g.same(x.shape[axis], 1, f"axis {axis} must have size 1")
    return g.step("Reshape", [x], x.dtype, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def _squeeze(g: Trace, call: Call) -> Value:
    x, axes = call[0], listed(g, call, "axes", 1)
    if axes is None:
        axes = [axis for axis, size in enumerate(x.shape) if size == 1]
        for size in x.shape:
            if not isinstance(size, int):  # The result's rank has to be the same in every run.
                g.require_at_most(2, size, f"it has no axes, so it would also drop {size} when that is 1")
    return squeeze(g, x, axes)


def _flatten(g: Trace, call: Call) -> Value:
    x, axis = call[0], call.get("axis", 1)
    axis = axis if axis == x.rank else axis_in(axis, x.rank)
    return reshape(g, x, [product(x.shape[:axis]), product(x.shape[axis:])])


def _slice(g: Trace, call: Call) -> Value:
    x = call[0]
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


def _split(g: Trace, call: Call) -> list[Value]:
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
    for length in lengths:
        g.require_at_most(0, length, "a part has a negative length")
    return split(g, x, axis, lengths)


def _tile(g: Trace, call: Call) -> Value:
    x, repeats = call[0], g.extents(call[1])
    if len(repeats) != x.rank:
        raise ShapeError(f"it has {len(repeats)} repeats for {x.rank} axes")
    for repeat in repeats:
        g.require_at_most(0, repeat, "a repeat is negative")
    spaced = reshape(g, x, [n for size, repeat in zip(x.shape, repeats, strict=True) for n in (1, size)])
    tiled = expand(g, spaced, [n for pair in zip(repeats, x.shape, strict=True) for n in pair])
    return reshape(g, tiled, [a * b for a, b in zip(tiled.shape[::2], tiled.shape[1::2], strict=True)])


def _depth_to_space(g: Trace, call: Call) -> Value:
    (n, c, h, w), b = call[0].shape, call.need("blocksize")
    if call.choice("mode", "DCR", "CRD") == "DCR":
        blocks = transpose(g, reshape(g, call[0], [n, b, b, c // (b * b), h, w]), [0, 3, 4, 1, 5, 2])
    else:
        blocks = transpose(g, reshape(g, call[0], [n, c // (b * b), b, b, h, w]), [0, 1, 4, 2, 5, 3])
    return reshape(g, blocks, [n, c // (b * b), h * b, w * b])


def _space_to_depth(g: Trace, call: Call) -> Value:
    (n, c, h, w), b = call[0].shape, call.need("blocksize")
    order = [0, 3, 5, 1, 2, 4] if call.choice("mode", "DCR", "CRD") == "DCR" else [0, 1, 3, 5, 2, 4]
    blocks = transpose(g, reshape(g, call[0], [n, c, h // b, b, w // b, b]), order)
    return reshape(g, blocks, [n, c * b * b, h // b, w // b])


def _constant_of_shape(g: Trace, call: Call) -> Value:
    return expand(g, reshape(g, call.get("value") or g.constant(np.float32(0)), []), g.extents(call[0]))


def _expand(g: Trace, call: Call) -> Value:
    asked = tuple(g.extents(call[1]))
    shape = common_shape(call[0].shape, asked)
    _require_broadcast(g, asked, shape)
    return expand(g, call[0], shape)


def _reshape(g: Trace, call: Call) -> Value:
    return reshape(g, call[0], reshape_shape(call[0].shape, g.extents(call[1]), not call.get("allowzero", 0)))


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
    "Unsqueeze": lambda g, call: unsqueeze(g, call[0], listed(g, call, "axes", 1) or []),
}
