"""Convolutions, matrix products and pools."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from quantir.arithmetic.fixed_point import Rounding
from quantir.errors import InvalidModelError, ShapeError, UnsupportedError
from quantir.frontend.tflite.node import Converter, Node, activated, by_type, to_result
from quantir.frontend.tflite.ops.contractions import (
    INT32,
    Convolution,
    Product,
    TransposedConvolution,
    dynamic_range,
    exact_sum,
)
from quantir.graph import Builder, Value
from quantir.graph.casts import cast
from quantir.graph.contractions import add_bias
from quantir.graph.movement import move_axis, unsqueeze
from quantir.graph.pooling import Axis, pool, window_sizes
from quantir.shape_library import show
from quantir.shape_library.symbolic import Extent, maximum


def _axes(node: Node, sizes: Sequence[Extent], kernel: Sequence[Extent]) -> list[Axis]:
    """The height and the width. SAME padding puts its odd element at the end."""
    is_same = node.choice("padding", schema.Padding.SAME, schema.Padding.VALID) == schema.Padding.SAME
    axes = []
    for letter, size, taps in zip("HW", sizes, kernel, strict=True):
        stride, dilation = node.need(f"stride{letter}"), node.get(f"dilation{letter}Factor", 1)
        if not isinstance(taps, int) or min(taps, stride, dilation) < 1:
            raise InvalidModelError(
                "its kernel's sizes, its strides and its dilations must be positive numbers"
            )
        axis = Axis(size, taps, stride, dilation)
        total = maximum((size - 1) // stride * stride + axis.span - size, 0) if is_same else 0
        axes.append(replace(axis, low=total // 2, high=total - total // 2))
    return axes


def _images(node: Node, *indices: int) -> list[Value]:
    if wrong := [node[index] for index in indices if node[index].rank != 4]:
        raise ShapeError(f"an input has the shape {show(wrong[0].shape)}, but must have 4 axes")
    return [node[index] for index in indices]


def _layer(
    g: Builder,
    node: Node,
    product: Product,
    x: Value,
    weight: Value,
    *,
    axis: int = 0,
    bias_input: int = 2,
    x_input: int = 0,
    asymmetric: bool = True,
    rounding: Rounding | None = None,
) -> Value:
    """`product` with its bias and activation. In the file, the weight's outputs run along `axis`."""
    bias, bias_type = node.optional(bias_input), node.get("quantizedBiasType", 0)
    if x.is_float and weight.is_float:
        return activated(g, node, add_bias(g, product.of_floats(g, x, weight), bias))
    scales, zero_points = node.tensor(1).parameters(axis)
    may_be_offset = x.dtype == np.uint8 or not (x.is_float or isinstance(product, Convolution))
    if zero_points.any() and (scales.ndim or not may_be_offset):
        raise InvalidModelError("its weights have a zero point, but must be symmetric")
    if x.is_float:
        return activated(g, node, add_bias(g, dynamic_range(g, product, x, weight, scales, asymmetric), bias))

    codes = node.tensor(x_input).affine
    zeros = [g.constant(codes.zero_point, x.dtype), g.constant(zero_points.flat[0], weight.dtype)]
    has_int32_sums = bias.dtype == np.int32 if bias else bias_type == schema.TensorType.INT32
    if x.dtype.itemsize == 1 or (has_int32_sums and weight.dtype.itemsize == 1):
        total = product.of_codes(g, x, weight, zeros, INT32)
    else:
        total = exact_sum(g, product, x, weight, zeros)
    if bias is not None and bias.dtype not in (np.int32, total.dtype):
        raise ShapeError(f"its bias is {bias.dtype.name}, but must be {total.dtype.name}")
    total = add_bias(g, total, bias and cast(g, bias, total.dtype))
    real = node.scale(x_input) * scales.astype(np.float64) / node.result.affine.scale
    return to_result(g, node, total, real, node.activation(), rounding)


def _conv(g: Builder, node: Node) -> Value:
    x, weight = _images(node, 0, 1)
    channels, each = x.shape[3], weight.shape[3]
    groups = channels // each if isinstance(channels, int) and isinstance(each, int) else 1
    product = Convolution(_axes(node, x.shape[1:3], weight.shape[1:3]), groups)
    asymmetric = groups > 1 or np.unique(node.tensor(1).scales).size > 1
    return _layer(g, node, product, x, weight, asymmetric=asymmetric)


def _depthwise_conv(g: Builder, node: Node) -> Value:
    x, weight = _images(node, 0, 1)
    node.ignore("depthMultiplier")  # The shapes say it, and LiteRT too goes by them.
    if not isinstance(groups := x.shape[3], int):
        raise UnsupportedError("its number of channels must be fixed")
    g.same(weight.shape[0], 1, "its weight's first axis must have size 1")
    product = Convolution(_axes(node, x.shape[1:3], weight.shape[1:3]), groups, is_depthwise=True)
    return _layer(g, node, product, x, move_axis(g, g.reshape(weight, (*weight.shape[1:], 1)), 2, 0), axis=3)


def _transposed(node: Node, x: Value, weight: Value, sizes: Sequence[Extent]) -> Product:
    """It is padded as the convolution of which it is the gradient, whose input has these sizes."""
    axes = [
        replace(axis, high=(size - 1) * axis.stride + axis.kernel - axis.low - axis.size)
        for axis, size in zip(_axes(node, sizes, weight.shape[1:3]), x.shape[1:3], strict=True)
    ]
    return TransposedConvolution(axes)


def _transposed_conv(g: Builder, node: Node) -> Value:
    (weight, x), (_, *sizes, _) = _images(node, 1, 2), g.extents(node[0])
    return _layer(g, node, _transposed(node, x, weight, sizes), x, weight, bias_input=3, x_input=2)


def _mediapipe_transposed_conv(g: Builder, node: Node) -> Value:
    """Its options are a C struct, whose paddings count from 1. Only the file states the result's size."""
    if len(data := node.operator.custom_options) < 12:
        raise InvalidModelError("its custom options are damaged")
    if any(data[12:]):
        raise UnsupportedError("it has options besides the padding and the strides")
    padding, across, down = struct.unpack_from("<3i", data)
    node = replace(node, attributes={"padding": padding - 1, "strideH": down, "strideW": across})
    (x, weight), given, made = _images(node, 0, 1), node.tensor(0).shape, node.result.shape
    sizes = [made[i] + (x.shape[i] - given[i]) * stride for i, stride in ((1, down), (2, across))]
    return _layer(g, node, _transposed(node, x, weight, sizes), x, weight)


def _fully_connected(g: Builder, node: Node) -> Value:
    x, weight = node[0], node[1]
    if weight.rank != 2:
        raise ShapeError(f"its weight has the shape {show(weight.shape)}, but must be a matrix")
    if not node.get("keepNumDims"):
        x = g.reshape(x, [x.count // weight.shape[1], weight.shape[1]])
    asymmetric = node.get("asymmetricQuantizeInputs", False)
    rounding: Rounding = "float64" if weight.dtype.itemsize == 1 else "once"
    return _layer(g, node, Product(), x, weight, asymmetric=asymmetric, rounding=rounding)


def _batch_matmul(g: Builder, node: Node) -> Value:
    is_transposed, asymmetric = node.get("adjY"), node.get("asymmetricQuantizeInputs", False)
    x = move_axis(g, node[0], -1, -2) if node.get("adjX") else node[0]
    weight = node[1] if is_transposed else move_axis(g, node[1], -1, -2)
    if node.result.dtype == np.int32 and x.dtype == np.int8:
        return Product().of_codes(g, x, weight, [g.constant(0, np.int8)] * 2, INT32)
    return _layer(
        g, node, Product(), x, weight, axis=weight.rank - 1 - bool(is_transposed), asymmetric=asymmetric
    )


def _pooled(g: Builder, node: Node, function: str, x: Value) -> tuple[Value, list[Axis]]:
    axes = _axes(node, _images(node, 0)[0].shape[1:3], [node.need("filterHeight"), node.need("filterWidth")])
    return pool(g, function, x, [*axes, Axis(x.shape[3], 1)]), axes


def _average(g: Builder, node: Node, x: Value) -> Value:
    """Padding does not count. Codes are averaged as they are, with ties away from zero."""
    total, axes = _pooled(g, node, "add", x if x.is_float else cast(g, x, np.int32))
    count = window_sizes(g, axes, axes, with_padding=False)
    count = cast(g, unsqueeze(g, count, [-1]) if count.rank else count, total.dtype)
    if x.is_float:
        return total / count
    return cast(g, (total + g.where(total > 0, count / 2, -count / 2)) / count, x.dtype)


CONVERTERS: dict[str, Converter] = {
    "AVERAGE_POOL_2D": lambda g, node: activated(g, node, _average(g, node, node[0])),
    "BATCH_MATMUL": _batch_matmul,
    "CONV_2D": _conv,
    "DEPTHWISE_CONV_2D": _depthwise_conv,
    "FULLY_CONNECTED": _fully_connected,
    "L2_POOL_2D": by_type(
        lambda g, node: activated(g, node, g.map("sqrt", _average(g, node, node[0] * node[0])))
    ),
    "MAX_POOL_2D": lambda g, node: activated(g, node, _pooled(g, node, "maximum", node[0])[0]),
    "TRANSPOSE_CONV": _transposed_conv,
    "custom Convolution2DTransposeBias": by_type(_mediapipe_transposed_conv),
}
