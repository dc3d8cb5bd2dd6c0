"""Ops that combine or order the elements along an axis."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantir.arithmetic import Array
from quantir.arithmetic.functions import FUNCTIONS, identity_of, kind_of
from quantir.errors import ShapeError
from quantir.graph.builder import Builder
from quantir.graph.casts import cast, widened
from quantir.graph.elementwise import ON_SIZES, Elementwise, function_on, operand_of
from quantir.graph.movement import along, squeeze
from quantir.graph.numerics import is_nan
from quantir.graph.op import SMALL, Op, Type, UndecidedError, Value
from quantir.graph.views import check_axes
from quantir.shape_library.movement import axes_in

COMBINERS = ("add", "multiply", "maximum", "minimum")


def check_combiner(function: str, x: Value) -> None:
    if function not in COMBINERS:
        raise ShapeError(f"its function is {function!r}, but must be one of {', '.join(COMBINERS)}")
    Elementwise(function).infer(x, x)


@dataclass(frozen=True)
class Reduce(Op):
    """Combine the elements along `axes` by `add`, `multiply`, `maximum` or `minimum`.

    Those axes keep a size of 1. The order is not fixed. No elements give the function's identity.
    """

    function: str
    axes: tuple[int, ...]
    unsigned: bool = False

    name = "reduce"
    fold_limit = SMALL
    axis_fields = ("axes",)

    def infer(self, input: Value) -> Type:
        check_combiner(self.function, input)
        check_axes(self.axes, input)
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(input.shape)), input.dtype

    def evaluate(self, x: Array) -> Any:
        x, shape = operand_of(x, self.unsigned), self.infer(Value.of(x))[0]
        if (self.function, x.dtype.kind) == ("add", "f"):
            # In float64 and pairwise. NumPy adds pairwise only along an axis that is contiguous.
            rows = np.moveaxis(x, self.axes, range(-len(self.axes), 0)).astype(np.float64, order="C")
            return rows.reshape(*shape, math.prod(x.shape[axis] for axis in self.axes)).sum(-1)
        combine: Any = FUNCTIONS[self.function].evaluate
        return combine.reduce(x, self.axes, keepdims=True, initial=identity_of(self.function, x.dtype))

    def evaluate_sizes(self, *arrays: Array) -> Any:
        if arrays[0].ndim != 1 or not arrays[0].size:
            raise UndecidedError
        return [functools.reduce(ON_SIZES[self.function], arrays[0])]


@dataclass(frozen=True)
class Scan(Op):
    """The running `add`, `multiply`, `maximum`, `minimum` or `log_add_exp` along `axis`, in order.

    Integers are signed. A float32 sum or product carries twice its precision.
    """

    function: str
    axis: int

    name = "scan"
    outlined = True
    axis_fields = ("axis",)

    def infer(self, input: Value) -> Type:
        if self.function != "log_add_exp":
            check_combiner(self.function, input)
        elif not input.is_float:
            raise ShapeError(f"it is not defined on {input.dtype.name}")
        check_axes([self.axis], input)
        return input.shape, input.dtype

    def evaluate(self, x: Array) -> Any:
        combine: Any = np.logaddexp if self.function == "log_add_exp" else FUNCTIONS[self.function].evaluate
        return combine.accumulate(x, self.axis, np.float64 if kind_of(x.dtype) == "f" else x.dtype)


@dataclass(frozen=True)
class Argsort(Op):
    """The int64 positions that sort the input along `axis`. It is stable, and NaN is above every number."""

    axis: int
    descending: bool = False
    unsigned: bool = False

    name = "argsort"
    outlined = True
    axis_fields = ("axis",)

    def infer(self, input: Value) -> Type:
        check_axes([self.axis], input)
        return input.shape, np.dtype(np.int64)

    def evaluate(self, x: Array) -> Array:
        x = operand_of(x, self.unsigned)
        if not self.descending:
            return x.argsort(self.axis, stable=True)
        return np.flip(
            x.shape[self.axis] - 1 - np.flip(x, self.axis).argsort(self.axis, stable=True), self.axis
        )


def reduce(g: Builder, function: str, x: Value, axes: Sequence[int], keep: bool = True) -> Value:
    """Half floats are summed or multiplied in float32."""
    axes = sorted(axes_in(axes, x.rank))
    if not axes:
        return x
    function = function_on(x.dtype, function)
    terms = widened(g, x) if function in COMBINERS[:2] else x
    result = cast(g, g.apply(Reduce(function, tuple(axes), x.is_unsigned), terms), x.dtype)
    return result if keep else squeeze(g, result, axes)


def scan(g: Builder, function: str, x: Value, axis: int) -> Value:
    if x.is_unsigned and function in COMBINERS[2:]:
        sign = np.iinfo(np.int64).min
        return cast(g, scan(g, function, cast(g, x, np.int64) + sign, axis) + sign, x.dtype)
    return cast(g, g.apply(Scan(function, axis), widened(g, x)), x.dtype)


def argsort(g: Builder, x: Value, axis: int, descending: bool) -> Value:
    return g.apply(Argsort(axis, descending, x.is_unsigned), widened(g, x))


def position_of(g: Builder, x: Value, extreme: Value, axis: int, last: bool = False) -> Value:
    """The first or last place along `axis` that holds `extreme`, or a NaN. The axis keeps a size of 1."""
    x, size = widened(g, x), x.shape[axis]
    found = x.equals(widened(g, extreme))
    found = found | is_nan(g, x) if x.is_float else found
    positions = g.where(found, along(g, g.iota(size), axis, x.rank), 0 if last else size - 1)
    return reduce(g, "maximum" if last else "minimum", positions, [axis])


def require_all(g: Builder, condition: Value, problem: str) -> None:
    """Require that a boolean tensor is true everywhere."""
    failures = reduce(g, "add", cast(g, ~condition, np.int64), range(condition.rank), keep=False)
    g.require_zero(g.extents(failures)[0], problem)
