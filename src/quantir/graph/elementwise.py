"""Ops that work element by element."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantir.arithmetic import Array
from quantir.arithmetic.functions import FUNCTIONS, kind_of, with_sign
from quantir.errors import ShapeError
from quantir.graph.op import SMALL, DType, Op, Type, UndecidedError, Value, integers_in
from quantir.shape_library import Shape, broadcast_shape
from quantir.shape_library.symbolic import Extent, at_most, maximum, minimum

DIVISIONS = ("divide", "modulo", "remainder")


@dataclass(frozen=True)
class Elementwise(Op):
    """Apply a `function` to one or two inputs of one dtype.

    Each has rank 0 or the result's, and its axes of size 1 broadcast.

    Half floats are computed in float32 and rounded once. Integers wrap, and `unsigned` gives their sign.
    `divide` truncates integers, `remainder` has the dividend's sign and `modulo` the divisor's, and each
    fails on an integer zero. A shift by a negative count, or by the width or more, shifts every bit out.
    `maximum` and `minimum` keep NaN, and `round` goes to even.
    """

    function: str
    unsigned: bool = False

    name = "elementwise"
    fold_limit = SMALL
    axis_fields = ()

    def infer(self, first: Value, second: Value | None = None) -> Type:
        function, inputs = FUNCTIONS.get(self.function), [first] if second is None else [first, second]
        if function is None or len(inputs) != function.arity:
            raise ShapeError(f"there is no function {self.function!r} of {len(inputs)} operands")
        if kind_of(dtype := common_dtype(*inputs)) not in function.kinds:
            raise ShapeError(f"it is not defined on {dtype.name}")
        return _common_shape(*inputs), np.dtype(bool) if function.compares else dtype

    def evaluate(self, *arrays: Array) -> Any:
        return FUNCTIONS[self.function].evaluate(*(operand_of(array, self.unsigned) for array in arrays))

    def fails(self, *operands: Value) -> bool:
        return self.function in DIVISIONS and not operands[1].is_float and not operands[1].contents().all()

    def evaluate_sizes(self, *arrays: Array) -> Any:
        if self.function not in ON_SIZES:
            raise UndecidedError
        return np.frompyfunc(ON_SIZES[self.function], len(arrays), 1)(*arrays)


class Select(Op):
    """`chosen` where the boolean `condition` holds, and else `other`. They broadcast as in `elementwise`."""

    name = "select"
    fold_limit = SMALL
    moves_elements = True
    axis_fields = ()

    def infer(self, condition: Value, chosen: Value, other: Value) -> Type:
        if condition.dtype.kind != "b":
            raise ShapeError(f"its condition is {condition.dtype.name}, but must be bool")
        return _common_shape(condition, chosen, other), common_dtype(chosen, other)

    def evaluate(self, condition: Array, chosen: Array, other: Array) -> Array:
        return np.where(integers_in(condition) if condition.dtype == object else condition, chosen, other)


@dataclass(frozen=True)
class Cast(Op):
    """Convert to the result's type, rounding once. Floats are truncated to integers, and integers wrap.

    A boolean result says whether the input is not zero.
    """

    dtype: DType
    unsigned: bool = False
    unsigned_result: bool = False

    name = "cast"
    fold_limit = SMALL
    axis_fields = ()

    def infer(self, input: Value) -> Type:
        return input.shape, self.dtype

    def evaluate(self, x: Array) -> Any:
        x, dtype = operand_of(x, self.unsigned), with_sign(self.dtype, self.unsigned_result)
        truncates = x.dtype.kind == "f" and kind_of(dtype) == "i" and dtype != np.uint64
        return (x.astype(np.int64) if truncates else x).astype(dtype)

    def evaluate_sizes(self, *arrays: Array) -> Any:
        if self.dtype.name not in ("int32", "int64"):
            raise UndecidedError
        return arrays[0]


@dataclass(frozen=True)
class Bitcast(Op):
    """Read the bits of each element as the result's type, which is as wide."""

    dtype: DType

    name = "bitcast"
    fold_limit = SMALL
    axis_fields = ()

    def infer(self, input: Value) -> Type:
        if input.dtype.itemsize != self.dtype.itemsize or "b" in (input.dtype.kind, self.dtype.kind):
            raise ShapeError(f"{input.dtype.name} and {self.dtype.name} differ in width")
        return input.shape, self.dtype

    def evaluate(self, x: Array) -> Array:
        return x.view(self.dtype)


def function_on(dtype: DType, function: str) -> str:
    """The function that stands for `function` on `dtype`. A sum of booleans is their maximum."""
    return "maximum" if (function, dtype.kind) == ("add", "b") else function


def common_dtype(*inputs: Value) -> DType:
    if inputs[0].dtype != inputs[-1].dtype:
        raise ShapeError(
            f"its operands are {inputs[0].dtype} and {inputs[-1].dtype}, but must have one dtype"
        )
    return inputs[0].dtype


def _common_shape(*inputs: Value) -> Shape:
    shape = broadcast_shape(*(x.shape for x in inputs))
    if any(x.rank not in (0, len(shape)) for x in inputs):
        raise ShapeError(f"each operand must have rank 0 or the result's, {len(shape)}")
    return shape


def operand_of(array: Array, unsigned: bool) -> Array:
    """An array as arithmetic reads it: integers with their sign, and narrow floats in float32."""
    if kind_of(array.dtype) == "f":
        return array.astype(np.float32) if array.itemsize < 4 else array
    return array.view(with_sign(array.dtype, unsigned))


def _decide(proven: bool, refuted: bool) -> bool:
    if not (proven or refuted):
        raise UndecidedError
    return proven


def _positive(divisor: Extent) -> Extent:
    if divisor == 0 or not at_most(0, divisor):
        raise UndecidedError
    return divisor


ON_SIZES: dict[str, Callable[..., Any]] = {
    "abs": lambda a: maximum(a, -a),
    "add": lambda a, b: a + b,
    "divide": lambda a, b: maximum(a, 0) // _positive(b) - maximum(-a, 0) // b,
    "equal": lambda a, b: _decide(a == b, at_most(a + 1, b) or at_most(b + 1, a)),
    "greater": lambda a, b: ON_SIZES["less"](b, a),
    "greater_equal": lambda a, b: ON_SIZES["less_equal"](b, a),
    "less": lambda a, b: _decide(at_most(a + 1, b), at_most(b, a)),
    "less_equal": lambda a, b: _decide(at_most(a, b), at_most(b + 1, a)),
    "maximum": maximum,
    "minimum": minimum,
    "modulo": lambda a, b: a % _positive(b),
    "multiply": lambda a, b: a * b,
    "negative": lambda a: -a,
    "subtract": lambda a, b: a - b,
}
"""The functions that can be followed through a tensor that holds symbolic sizes."""
