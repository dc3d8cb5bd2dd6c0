"""Ops that make, rearrange, cut or join tensors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from quantir.errors import InvalidModelError, ShapeError
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.frontend.onnx.ops.indexing import gather, look_up
from quantir.frontend.paddle.ops.operands import (
    axis,
    channel_axis,
    given_dtype,
    integers,
    number,
    sizes,
    tensors,
)
from quantir.frontend.paddle.program import dtype_of
from quantir.graph import SMALL, DType, Value
from quantir.graph.casts import cast
from quantir.graph.movement import concatenate, split, squeeze, stack, tile, transpose, unsqueeze
from quantir.shape_library.movement import axes_in, axis_in, reshape_shape
from quantir.shape_library.symbolic import Extent, maximum, product

_VALUE_ATTRIBUTES = ("values", "fp32_values", "int32_values", "int64_values", "fp64_values", "bool_values")
_PADDING_MODES = {"constant": "constant", "circular": "wrap", "reflect": "reflect", "replicate": "edge"}


def _result_dtype(call: Call) -> DType:
    return call[0].dtype if (dtype := given_dtype(call)) is None else dtype


def _filled(g: OnnxBuilder, call: Call, value: Value, shape: Sequence[Extent]) -> Value:
    return g.broadcast(number(g, value, _result_dtype(call)), shape)


def _full(g: OnnxBuilder, call: Call) -> Value:
    shape = g.extents(g.constant(call.need("shape"), np.int64))
    return _filled(g, call, g.constant(call.need("value"), np.float64), shape)


def _assign_value(g: OnnxBuilder, call: Call) -> Value:
    values = [value for name in _VALUE_ATTRIBUTES for value in call.get(name, [])]
    return g.constant(np.reshape(values, call.need("shape")), dtype_of(call.need("dtype")))


def _flatten(g: OnnxBuilder, call: Call) -> Value:
    shape = call[0].shape or (1,)
    first, last = (axis_in(call.get(name, 1), len(shape)) for name in ("start_axis", "stop_axis"))
    return g.reshape(call[0], [*shape[:first], product(shape[first : last + 1]), *shape[last + 1 :]])


def _squeeze(g: OnnxBuilder, call: Call) -> Value:
    """An axis whose size is not 1 stays. A dynamic one that is named has to be 1."""
    x, named = call[0], integers(g, call, 1, "axes")
    dropped = [i for i in axes_in(named, x.rank) if x.shape[i] == 1 or not isinstance(x.shape[i], int)]
    return squeeze(g, x, dropped if named else [i for i, size in enumerate(x.shape) if size == 1])


def _unsqueeze(g: OnnxBuilder, call: Call) -> Value:
    """Each axis counts in the result of inserting those before it."""
    x = call[0]
    for position in integers(g, call, 1, "axes"):
        x = unsqueeze(g, x, [position])
    return x


def _slice(g: OnnxBuilder, call: Call) -> Value:
    x, axes = call[0], call.need("axes")
    starts, ends = sizes(g, call, 1), sizes(g, call, 2)
    strides = integers(g, call, 3, "strides") or [1] * len(axes)
    dropped = call.get("decrease_axis") or []
    for i, (position, start, end, stride) in enumerate(zip(axes, starts, ends, strides, strict=True)):
        size = x.shape[position]
        if start == -1 and end == 0 and stride > 0 and position in dropped:  # x[-1]
            ends[i] = size
        elif stride < 0 and call.opset < 3 and isinstance(end, int) and end < 0:
            # To Paddle 2, -1 is the place before the first element, and no other end reaches it.
            ends[i] = -size - 1 if end == -1 else maximum(size + end, 0)
    x = g.op("Slice", x, g.holding(starts), g.holding(ends), g.holding(axes), g.holding(strides))
    return squeeze(g, x, dropped) if dropped else x


def _split(g: OnnxBuilder, call: Call) -> list[list[Value]]:
    x, lengths = call[0], [] if call.op == "split_with_num" else sizes(g, call, 1)
    position = axis_in(axis(g, call, len(call.inputs) - 1), x.rank)
    parts = call.get("num", 0)
    if parts or not lengths:
        if parts not in range(1, SMALL + 1):
            raise InvalidModelError(f"it asks for {parts!r} parts; 1 to {SMALL} are supported")
        lengths = [x.shape[position] // parts] * parts
    if -1 in lengths:
        lengths[lengths.index(-1)] = x.shape[position] - sum(lengths) - 1
    return [split(g, x, position, lengths)]


def _expand(g: OnnxBuilder, x: Value, target: Sequence[Extent]) -> Value:
    """-1 keeps a size."""
    return g.broadcast(x, g.common_shape(x.shape, tuple(1 if size == -1 else size for size in target)))


def _expand_as(g: OnnxBuilder, call: Call) -> Value:
    call.ignore("target_shape")  # It is the shape that the second input was declared with.
    return _expand(g, call[0], call[1].shape if call.optional(1) else call.need("target_shape"))


def _gather(g: OnnxBuilder, call: Call) -> Value:
    """Indices are a number, a vector, or a matrix of one column. Only in Paddle 3 may they be negative."""
    indices = call[1] if call[1].rank < 2 else squeeze(g, call[1], [1])
    position = axis_in(axis(g, call, 2) if call.optional(2) else 0, call[0].rank)
    return (gather if call.opset >= 3 else look_up)(g, call[0], indices, position)


def _pad3d(g: OnnxBuilder, call: Call) -> Value:
    """The amounts come in pairs, from the last spatial axis to the first."""
    x, amounts = call[0], sizes(g, call, 1)
    if x.rank != 5 or len(amounts) != 6:
        raise ShapeError(f"it has {len(amounts)} amounts for a rank of {x.rank}, but takes 6 for a rank of 5")
    axes = [4, 3, 2] if channel_axis(call, x) == 1 else [3, 2, 1]
    filler = g.constant(call.get("pad_value", 0), x.dtype)
    mode = _PADDING_MODES[call.choice("mode", *_PADDING_MODES)]
    return g.op("Pad", x, g.holding(amounts[::2] + amounts[1::2]), filler, g.holding(axes), mode=mode)


def _triangle(g: OnnxBuilder, call: Call) -> Value:
    upper = not call.get("lower", call.op == "tril")
    return g.op("Trilu", call[0], g.constant(call.get("diagonal", 0), np.int64), upper=upper)


OPERATORS: dict[str, Operator] = {
    "arange": lambda g, call: g.op("Range", *(number(g, call[i], _result_dtype(call)) for i in range(3))),
    "assign_value": _assign_value,
    "builtin.combine": lambda g, call: [[call[i] for i in range(len(call.inputs))]],
    "builtin.slice": lambda g, call: tensors(call, 0)[call.need("index")],
    "builtin.split": lambda g, call: tensors(call, 0),
    "concat": lambda g, call: concatenate(g, tensors(call, 0), axis(g, call, 1)),
    "expand": lambda g, call: _expand(g, call[0], sizes(g, call, 1)),
    "expand_as": _expand_as,
    "flatten": _flatten,
    "full": _full,
    "full_int_array": lambda g, call: g.constant(call.need("value"), dtype_of(call.get("dtype", "int64"))),
    "full_like": lambda g, call: _filled(g, call, call[1], call[0].shape),
    "full_with_tensor": lambda g, call: _filled(g, call, call[0], sizes(g, call, 1)),
    "gather": _gather,
    "pad3d": _pad3d,
    "reshape": lambda g, call: g.reshape(call[0], reshape_shape(call[0].shape, sizes(g, call, 1))),
    "shape": lambda g, call: cast(g, g.holding(call[0].shape), np.int32),
    "shape64": lambda g, call: g.holding(call[0].shape),
    "slice": _slice,
    "split": _split,
    "split_with_num": _split,
    "squeeze": _squeeze,
    "stack": lambda g, call: stack(g, tensors(call, 0), call.get("axis", 0)),
    "strided_slice": _slice,
    "tile": lambda g, call: tile(g, call[0], sizes(g, call, 1)),
    "transpose": lambda g, call: transpose(g, call[0], axes_in(call.need("perm"), call[0].rank)),
    "tril": _triangle,
    "tril_triu": _triangle,
    "triu": _triangle,
    "unsqueeze": _unsqueeze,
}
