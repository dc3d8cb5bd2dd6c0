"""Matmuls and convolutions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantir.arithmetic import Array, numpy_dtype
from quantir.arithmetic.storage import dtype_name
from quantir.errors import ShapeError
from quantir.graph.builder import Builder
from quantir.graph.casts import cast
from quantir.graph.movement import broadcast_onto, move_axis
from quantir.graph.op import DType, Op, Type, Value
from quantir.shape_library import Window, shapes
from quantir.shape_library.dtypes import float_contraction_dtype, int_contraction_dtype, rescale_dtype


def _dtype(rule: Callable[..., str], *operands: Value, result: DType) -> DType:
    return numpy_dtype(rule(*(dtype_name(x.dtype) for x in operands), dtype_name(result)))


@dataclass(frozen=True)
class Matmul(Op):
    """A float matmul as in NumPy: batch axes broadcast and either operand may be a vector.

    With `transpose_rhs` the right operand is [..., columns, K]. Half operands are summed in float32.
    `why` says what keeps this op from running on integers.
    """

    dtype: DType
    transpose_rhs: bool = False
    why: str = ""

    name = "matmul"

    def infer(self, lhs: Value, rhs: Value) -> Type:
        shape = shapes.matmul_shape(lhs.shape, rhs.shape, self.transpose_rhs)
        return shape, _dtype(float_contraction_dtype, lhs, rhs, result=self.dtype)

    def evaluate(self, lhs: Array, rhs: Array) -> Any:
        rhs = rhs.mT if self.transpose_rhs and rhs.ndim > 1 else rhs
        return lhs.astype(np.float64) @ rhs.astype(np.float64)


@dataclass(frozen=True)
class Conv(Op):
    """A float convolution of [batch, spatial..., channels] by [outputs, kernel..., channels / groups].

    A transposed convolution has the same layouts, and its kernel is not flipped. Half operands are summed in
    float32. `why` says what keeps this op from running on integers.
    """

    dtype: DType
    window: Window
    why: str = ""

    name = "conv"

    def infer(self, input: Value, weight: Value) -> Type:
        shape = shapes.conv_shape(input.shape, weight.shape, self.window)
        return shape, _dtype(float_contraction_dtype, input, weight, result=self.dtype)


@dataclass(frozen=True)
class IntMatmul(Op):
    """`matmul` of `lhs - lhs_zero_point` and `rhs - rhs_zero_point`, with no rounding or saturation.

    Each zero point broadcasts to its operand. The sum is `i32` or `i64`, and wraps if it does not fit: a pass
    that forms this op from float arithmetic chooses a type in which it cannot.
    """

    dtype: DType
    lhs_signed: bool
    rhs_signed: bool
    transpose_rhs: bool = False

    name = "int_matmul"

    def infer(self, lhs: Value, rhs: Value, lhs_zero_point: Value, rhs_zero_point: Value) -> Type:
        a, b = lhs_zero_point, rhs_zero_point
        shape = shapes.int_matmul_shape(lhs.shape, rhs.shape, a.shape, b.shape, self.transpose_rhs)
        return shape, _dtype(int_contraction_dtype, lhs, rhs, a, b, result=self.dtype)


@dataclass(frozen=True)
class IntConv(Op):
    """`conv` of `input - input_zero_point` and `weight - weight_zero_point`, summed as in `int_matmul`.

    The input's zero point has rank 0, and padding stands for it, so that padding adds nothing to the sum.
    """

    dtype: DType
    input_signed: bool
    weight_signed: bool
    window: Window

    name = "int_conv"

    def infer(self, input: Value, weight: Value, input_zero_point: Value, weight_zero_point: Value) -> Type:
        a, b = input_zero_point, weight_zero_point
        shape = shapes.int_conv_shape(input.shape, weight.shape, a.shape, b.shape, self.window)
        return shape, _dtype(int_contraction_dtype, input, weight, a, b, result=self.dtype)


@dataclass(frozen=True)
class Rescale(Op):
    """The epilogue of an integer contraction.

    It is `clamp(float(accumulator) * scale * second_scale + bias + residual, low, high)`, in float32 from
    left to right, and then rounded to the result's type. Every other operand is optional, and broadcasts to
    the accumulator. An infinite bound does nothing, and NaN passes through the clamp.
    """

    dtype: DType
    low: float = -np.inf
    high: float = np.inf

    name = "rescale"

    def infer(
        self,
        accumulator: Value,
        scale: Value | None = None,
        second_scale: Value | None = None,
        bias: Value | None = None,
        residual: Value | None = None,
    ) -> Type:
        if not self.low <= self.high:
            raise ShapeError(f"the clamp [{self.low}, {self.high}] is empty")
        given = [x for x in (accumulator, scale, second_scale, bias, residual) if x is not None]
        dtype = rescale_dtype(*(dtype_name(x.dtype) for x in given), output=dtype_name(self.dtype))
        return shapes.rescale_shape(*(x.shape for x in given)), numpy_dtype(dtype)


def matrices(g: Builder, a: Value, b: Value, transpose_rhs: bool) -> list[Value]:
    """The operands of a matmul, checked, and with their batch axes aligned."""
    shapes.matmul_shape(a.shape, b.shape, transpose_rhs)  # For its errors.
    g.same(a.shape[-1], b.shape[-1 if transpose_rhs or b.rank == 1 else -2], "the summed axes differ")
    return g.align([a, b], skip=2)[1]


def sum_dtype(x: Value) -> DType:
    """The dtype in which products of floats are summed. A layer adds its bias to that, and rounds once."""
    return np.dtype(np.float32) if x.is_float and x.dtype.itemsize < 4 else x.dtype


def _wrapping_dtype(x: Value) -> DType:
    """Integers are multiplied in their own dtype. That sum wraps, so their sign makes no difference."""
    return np.dtype(np.int64 if x.dtype.itemsize == 8 else np.int32)


def matmul(g: Builder, a: Value, b: Value, transpose_rhs: bool = False, dtype: DType | None = None) -> Value:
    a, b = matrices(g, a, b, transpose_rhs)
    if a.is_float:
        return g.apply(Matmul(a.dtype if dtype is None else dtype, transpose_rhs), a, b)
    op = IntMatmul(_wrapping_dtype(a), True, True, transpose_rhs)
    return cast(g, g.apply(op, a, b, g.constant(0, a.dtype), g.constant(0, b.dtype)), a.dtype)


def add_bias(g: Builder, x: Value, bias: Value | None) -> Value:
    """`x + bias`, where the bias is optional and may not make the result larger."""
    return x if bias is None else x + broadcast_onto(g, bias, x.shape)


def convolve(g: Builder, x: Value, weight: Value, bias: Value | None, window: Window) -> Value:
    """A channels-first result from a channels-last input. Neighbouring layers' transposes cancel later."""
    if x.is_float:
        total = g.apply(Conv(x.dtype if bias is None else sum_dtype(x), window), x, weight)
    else:
        op = IntConv(_wrapping_dtype(x), True, True, window)
        total = g.apply(op, x, weight, g.constant(0, x.dtype), g.constant(0, weight.dtype))
    biased = add_bias(g, total, bias and (bias if bias.dtype != x.dtype else cast(g, bias, total.dtype)))
    return move_axis(g, cast(g, biased, x.dtype), -1, 1)


def convolve_channels_first(g: Builder, x: Value, weight: Value, bias: Value | None, window: Window) -> Value:
    """With the input and the weight as PyTorch lays them out."""
    filters = outputs_first(g, weight, window.groups) if window.transposed else move_axis(g, weight, 1, -1)
    return convolve(g, move_axis(g, x, 1, -1), filters, bias, window)


def outputs_first(g: Builder, weight: Value, groups: int) -> Value:
    """The weight of a transposed convolution, from the frameworks' [inputs, outputs / groups, kernel...]."""
    if groups == 1:
        return move_axis(g, weight, 0, -1)
    inputs, outputs, *kernel = weight.shape
    grouped = move_axis(g, g.reshape(weight, [groups, inputs // groups, outputs, *kernel]), 1, -1)
    return g.reshape(grouped, [groups * outputs, *kernel, inputs // groups])
