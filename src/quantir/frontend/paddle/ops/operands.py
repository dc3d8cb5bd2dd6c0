"""Reading the operands that stand for numbers: Paddle gives each as a tensor, or as a list of tensors."""

from __future__ import annotations

from collections.abc import Callable

from quantir.errors import InvalidModelError
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.frontend.paddle.program import dtype_of
from quantir.graph import DType, Value
from quantir.graph.casts import cast
from quantir.graph.movement import move_axis
from quantir.shape_library.symbolic import Extent

_LAYOUTS = ("NCHW", "NHWC", "NCDHW", "NDHWC", "NCL", "NLC", "NCW", "NWC", "NC", "AnyLayout")


def tensors(call: Call, index: int) -> list[Value]:
    """The tensors of a list operand. One tensor is a list of one, and a missing operand is an empty list."""
    operand = call.operand(index)
    values = [] if operand is None else operand if isinstance(operand, list) else [operand]
    if not all(isinstance(value, Value) for value in values):
        raise InvalidModelError(f"its input {index} is not a list of tensors")
    return values


def sizes(g: OnnxBuilder, call: Call, index: int) -> list[Extent]:
    return [size for value in tensors(call, index) for size in g.extents(cast(g, value, "int64"))]


def integers(g: OnnxBuilder, call: Call, index: int, what: str) -> list[int]:
    return g.integers(g.holding(sizes(g, call, index)), what)


def axis(g: OnnxBuilder, call: Call, index: int) -> int:
    (only,) = integers(g, call, index, "axis")
    return only


def number(g: OnnxBuilder, value: Value, dtype: DType) -> Value:
    """A tensor of one element, at rank 0."""
    return cast(g, g.reshape(value, []), dtype)


def channel_axis(call: Call, x: Value) -> int:
    return x.rank - 1 if call.choice("data_format", *_LAYOUTS).endswith("C") else min(1, x.rank - 1)


def channels_first(translate: Callable[[OnnxBuilder, Call, Value], Value]) -> Operator:
    def operator(g: OnnxBuilder, call: Call) -> Value:
        channel = channel_axis(call, call[0])
        return move_axis(g, translate(g, call, move_axis(g, call[0], channel, 1)), 1, channel)

    return operator


def given_dtype(call: Call) -> DType | None:
    dtype = call.get("dtype", -1)
    return None if dtype == -1 or str(dtype).startswith("Undefined") else dtype_of(dtype)
