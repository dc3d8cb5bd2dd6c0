"""Matrix products and convolutions, on floats and on integers."""

from __future__ import annotations

import dataclasses

import numpy as np

from quantir.errors import ShapeError, UnsupportedError
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.frontend.onnx.ops.windows import check_fits, read_axes, share_padding, window_of
from quantir.graph import DType, Value
from quantir.graph.casts import cast
from quantir.graph.contractions import IntConv, IntMatmul, add_bias, convolve, matmul, matrices, outputs_first
from quantir.graph.movement import along, extend, move_axis, unsqueeze
from quantir.shape_library import Window, conv_shape, show
from quantir.shape_library.symbolic import Extent, product


def _zero_point(g: OnnxBuilder, given: Value | None, of: Value) -> Value:
    if given is None:
        return g.constant(0, of.dtype)
    if given.dtype != of.dtype:
        raise ShapeError(f"a zero point is {given.dtype.name}, but its data is {of.dtype.name}")
    return g.reshape(given, []) if given.count == 1 else given


def _accumulator(depth: Extent, a: Value, b: Value, exact: bool) -> DType:
    """ONNX lets an int32 result wrap. A sum that is rescaled afterwards gets 64 bits where it could."""
    largest = (2 ** (8 * a.dtype.itemsize) - 1) * (2 ** (8 * b.dtype.itemsize) - 1)
    return np.dtype(
        np.int64 if exact and largest * (depth if isinstance(depth, int) else 1) >= 2**31 else np.int32
    )


def per_row(g: OnnxBuilder, parameter: Value, a: Value) -> Value:
    """A scale or zero point of a left operand, which as a vector has one entry for each row."""
    return unsqueeze(g, parameter, [1]) if parameter.rank == 1 and a.rank > 1 else parameter


def int_matmul(
    g: OnnxBuilder,
    a: Value,
    b: Value,
    a_zero: Value | None,
    b_zero: Value | None,
    *,
    transpose_rhs: bool = False,
    exact: bool = True,
) -> Value:
    a, b = matrices(g, a, b, transpose_rhs)
    a_zero, b_zero = per_row(g, _zero_point(g, a_zero, a), a), _zero_point(g, b_zero, b)
    operands = [a, b, a_zero, per_row(g, b_zero, b) if transpose_rhs else b_zero]
    op = IntMatmul(
        _accumulator(a.shape[-1], a, b, exact), not a.is_unsigned, not b.is_unsigned, transpose_rhs
    )
    return g.apply(op, *operands)


def gemm_operands(g: OnnxBuilder, call: Call, a: Value, b: Value) -> tuple[Value, Value]:
    if b.rank != 2:
        raise ShapeError(f"its right operand {show(b.shape)} must be a matrix")
    return (move_axis(g, a, -1, -2) if call.get("transA", 0) and a.rank > 1 else a), b


def scaled(x: Value, factor: float) -> Value:
    return x if factor == 1 else x * factor


def _gemm(g: OnnxBuilder, call: Call) -> Value:
    alpha, beta, bias = call.get("alpha", 1), call.get("beta", 1), call.optional(2)
    result = matmul(g, *gemm_operands(g, call, call[0], call[1]), bool(call.get("transB", 0)))
    if not result.is_float and (alpha % 1 or beta % 1):
        result, bias = cast(g, result, "float64"), bias and cast(g, bias, "float64")
    result = add_bias(g, scaled(result, alpha), scaled(bias, beta) if bias and beta else None)
    return cast(g, result, call[0].dtype)


def _windowed(g: OnnxBuilder, call: Call, x: Value, weight: Value, filler: Value) -> tuple[Value, Window]:
    """A channels-last input, padded already if the amounts are symbolic, and the window over it."""
    if x.rank < 3 or weight.rank != x.rank:
        raise ShapeError(
            f"the input {show(x.shape)} and the weight {show(weight.shape)} need one rank, of 3 or more"
        )
    axes = read_axes(call, x.shape[1:-1], weight.shape[1:-1])
    check_fits(g, axes)
    window = window_of(axes, call.get("group", 1))
    if not window.pad_low:
        x = extend(g, x, [0, *(a.low for a in axes), 0], [0, *(a.high for a in axes), 0], filler)
    conv_shape(x.shape, weight.shape, window)  # For its errors.
    g.same(x.shape[-1], weight.shape[-1] * window.groups, "the input and the weight differ in channels")
    return x, window


def conv(g: OnnxBuilder, call: Call) -> Value:
    weight = move_axis(g, call[1], 1, -1)
    x, window = _windowed(g, call, move_axis(g, call[0], 1, -1), weight, g.constant(0, call[0].dtype))
    return convolve(g, x, weight, call.optional(2), window)


def int_conv(
    g: OnnxBuilder,
    call: Call,
    x: Value,
    weight: Value,
    x_zero: Value | None,
    w_zero: Value | None,
    *,
    exact: bool = True,
) -> Value:
    """The sums for a channels-last input, channels-last. The weight is in ONNX's layout."""
    x_zero, w_zero = _zero_point(g, x_zero, x), _zero_point(g, w_zero, weight)
    weight, w_zero = move_axis(g, weight, 1, -1), along(g, w_zero, 0, weight.rank) if w_zero.rank else w_zero
    x, window = _windowed(g, call, x, weight, x_zero)
    accumulator = _accumulator(product(weight.shape[1:]), x, weight, exact)
    return g.apply(
        IntConv(accumulator, not x.is_unsigned, not weight.is_unsigned, window), x, weight, x_zero, w_zero
    )


def _conv_integer(g: OnnxBuilder, call: Call) -> Value:
    x = move_axis(g, call[0], 1, -1)
    return move_axis(g, int_conv(g, call, x, call[1], call.optional(2), call.optional(3), exact=False), -1, 1)


def _conv_transpose(g: OnnxBuilder, call: Call) -> Value:
    x, groups = move_axis(g, call[0], 1, -1), call.get("group", 1)
    (inputs, _, *kernel), weight = call[1].shape, outputs_first(g, call[1], groups)
    g.same(x.shape[-1], inputs, "the input and the weight differ in channels")

    axes = read_axes(call, x.shape[1:-1], kernel)
    extra = list(call.get("output_padding") or [0] * len(axes))
    wanted = call.get("output_shape", [])[-len(axes) :]
    if not wanted and call.get("auto_pad", "").startswith("SAME"):
        wanted = [axis.size * axis.stride for axis in axes]
    for i, (axis, size) in enumerate(zip(axes, wanted, strict=bool(wanted))):
        total = axis.stride * (axis.size - 1) + extra[i] + axis.span - size
        if not isinstance(total, int):
            raise UnsupportedError("it has a fixed output_shape, but its input's size is symbolic")
        low, high = share_padding(call, max(total, 0))
        axes[i], extra[i] = dataclasses.replace(axis, low=low, high=high), extra[i] + max(-total, 0)
    window = dataclasses.replace(window_of(axes, groups), transposed=True, output_padding=tuple(extra))
    return convolve(g, x, weight, call.optional(2), window)


OPERATORS: dict[str, Operator] = {
    "Conv": conv,
    "ConvInteger": _conv_integer,
    "ConvTranspose": _conv_transpose,
    "Gemm": _gemm,
    "MatMul": lambda g, call: matmul(g, call[0], call[1]),
    "MatMulInteger": lambda g, call: int_matmul(
        g, call[0], call[1], call.optional(2), call.optional(3), exact=False
    ),
}
