"""Sequences of tensors. One of fixed length is a Python list during tracing, and leaves no step."""

from __future__ import annotations

from quantir.errors import ShapeError, UnsupportedError
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.graph import SMALL, Value
from quantir.graph.movement import concatenate, split, squeeze, stack
from quantir.shape_library.movement import axis_in
from quantir.shape_library.symbolic import Extent


def _items(call: Call) -> list[Value]:
    if not isinstance(items := call.operand(0), list):
        raise ShapeError("its first input must be a sequence")
    return list(items)


def _position(g: OnnxBuilder, call: Call, index: int, default: int, limit: int) -> int:
    value = call.optional(index)
    position = default if value is None else g.integers(value, "position")[0]
    if not -len(_items(call)) <= position < limit:
        raise ShapeError(f"position {position} is outside a sequence of {len(_items(call))}")
    return position


def _empty(g: OnnxBuilder, call: Call) -> list[list[Value]]:
    call.ignore("dtype")  # Each tensor that is inserted has its own.
    return [[]]


def _insert(g: OnnxBuilder, call: Call) -> list[list[Value]]:
    items = _items(call)
    items.insert(_position(g, call, 2, len(items), len(items) + 1), call[1])
    return [items]


def _erase(g: OnnxBuilder, call: Call) -> list[list[Value]]:
    items = _items(call)
    del items[_position(g, call, 1, -1, len(items))]
    return [items]


def _split(g: OnnxBuilder, call: Call) -> list[list[Value]]:
    x, given, keep = call[0], call.optional(1), call.get("keepdims", 1)
    axis = axis_in(call.get("axis", 0), x.rank)
    if given is not None and given.rank == 1:
        return [split(g, x, axis, g.extents(given))]
    size, each = x.shape[axis], 1 if given is None else g.integers(given, "split")[0]
    if not isinstance(size, int) or size > SMALL * each:
        raise UnsupportedError(
            f"it splits an axis of {size}; a sequence needs a fixed length of at most {SMALL}"
        )
    lengths: list[Extent] = [min(each, size - start) for start in range(0, size, each)]
    parts = split(g, x, axis, lengths)
    return [parts if given is not None or keep else [squeeze(g, part, [axis]) for part in parts]]


def _concatenate(g: OnnxBuilder, call: Call) -> Value:
    return (stack if call.get("new_axis", 0) else concatenate)(g, _items(call), call.need("axis"))


OPERATORS: dict[str, Operator] = {
    "ConcatFromSequence": _concatenate,
    "SequenceAt": lambda g, call: _items(call)[_position(g, call, 1, 0, len(_items(call)))],
    "SequenceConstruct": lambda g, call: [[call[i] for i in range(len(call.inputs))]],
    "SequenceEmpty": _empty,
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": lambda g, call: g.holding(len(_items(call))),
    "SplitToSequence": _split,
}
