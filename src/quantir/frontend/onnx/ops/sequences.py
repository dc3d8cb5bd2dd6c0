"""Sequences of tensors. One of fixed length is a Python list, which leaves no op, and any other is packed."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import TensorProto

from quantir.errors import ShapeError
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.frontend.onnx.tensors import dtype_of
from quantir.graph import DType, Value, sequences
from quantir.graph.movement import concatenate, split, squeeze, stack
from quantir.graph.sequences import Packed
from quantir.shape_library.movement import axis_in
from quantir.shape_library.symbolic import Extent

_MOST_PARTS = 256
"""A tensor that is split into more parts than this is split by a loop."""


class _Empty(list[Value]):
    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype


def packed(g: OnnxBuilder, items: list[Value] | Packed) -> Packed:
    if isinstance(items, Packed):
        return items
    return sequences.pack(g, items, items[0].dtype if items else getattr(items, "dtype", np.dtype("float32")))


def sequence(call: Call, index: int = 0) -> list[Value] | Packed:
    if not isinstance(items := call.operand(index), list | Packed):
        raise ShapeError(f"its input {index} must be a sequence")
    return items


def length_of(items: list[Value] | Packed) -> Extent:
    return items.length if isinstance(items, Packed) else len(items)


def _position(g: OnnxBuilder, call: Call, index: int, past_end: bool = False) -> Extent:
    """Counted from the front. By default it is the last that is allowed."""
    length, given = length_of(sequence(call)), call.optional(index)
    last = length if past_end else length - 1
    position = last if given is None else g.extents(g.reshape(given, []))[0]
    for low, high in ((-length, position), (position, last), (0, last)):
        g.require_at_most(low, high, f"position {position} is outside a sequence of {length}")
    if given is None or isinstance(position, int):
        return position + length if isinstance(position, int) and position < 0 else position
    number = g.holding(position)
    return g.size_in(g.where(number < 0, number + length, number))


def _at(g: OnnxBuilder, call: Call) -> Value:
    items, position = sequence(call), _position(g, call, 1)
    if isinstance(items, list) and isinstance(position, int):
        return items[position]
    return sequences.tensor_at(g, packed(g, items), position)


def _insert(g: OnnxBuilder, call: Call) -> list[Any]:
    items, position = sequence(call), _position(g, call, 2, past_end=True)
    if isinstance(items, list) and isinstance(position, int):
        return [[*items[:position], call[1], *items[position:]]]
    return [sequences.insert(g, packed(g, items), call[1], position)]


def _erase(g: OnnxBuilder, call: Call) -> list[Any]:
    items, position = sequence(call), _position(g, call, 1)
    if isinstance(items, list) and isinstance(position, int):
        return [[*items[:position], *items[position + 1 :]] or _Empty(items[0].dtype)]
    return [sequences.erase(g, packed(g, items), position)]


def _split(g: OnnxBuilder, call: Call) -> list[Any]:
    x, given, keep = call[0], call.optional(1), call.get("keepdims", 1)
    axis, keep = axis_in(call.get("axis", 0), x.rank), bool(keep) or given is not None
    if given is not None and given.rank == 1:
        is_fixed = isinstance(given.count, int) and given.count <= (_MOST_PARTS if given.is_known else 16)
        return [split(g, x, axis, g.extents(given)) if is_fixed else sequences.cut(g, x, axis, given)]
    size, each = x.shape[axis], 1 if given is None else g.extents(given)[0]
    if not isinstance(size, int) or not isinstance(each, int) or not 0 < size <= _MOST_PARTS * each:
        return [sequences.cut(g, x, axis, each, keep)]
    parts = split(g, x, axis, [min(each, size - start) for start in range(0, size, each)])
    return [parts if keep else [squeeze(g, part, [axis]) for part in parts]]


def _concatenate(g: OnnxBuilder, call: Call) -> Value:
    items, axis, new_axis = sequence(call), call.need("axis"), bool(call.get("new_axis", 0))
    if isinstance(items, Packed):
        return sequences.join(g, items, axis, new_axis)
    return (stack if new_axis else concatenate)(g, items, axis)


OPERATORS: dict[str, Operator] = {
    "ConcatFromSequence": _concatenate,
    "SequenceAt": _at,
    "SequenceConstruct": lambda g, call: [[call[i] for i in range(len(call.inputs))]],
    "SequenceEmpty": lambda g, call: [_Empty(dtype_of(call.get("dtype", TensorProto.FLOAT)))],
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": lambda g, call: g.holding(length_of(sequence(call))),
    "SplitToSequence": _split,
}
