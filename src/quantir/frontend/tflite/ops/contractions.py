"""The three arithmetics of a layer with weights: float, integer, and dynamic range.

A dynamic-range layer has float inputs and int8 weights. It quantizes each item of the batch to int8 by that
item's own range, sums in integers, and scales the sum to float.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quantir.arithmetic import Array, Scheme
from quantir.errors import ShapeError, UnsupportedError
from quantir.graph import Builder, DType, Value
from quantir.graph.casts import cast
from quantir.graph.contractions import Conv, IntConv, IntMatmul, Rescale, matmul, matrices
from quantir.graph.movement import broadcast_onto, extend
from quantir.graph.pooling import Axis
from quantir.graph.quantization import quantize
from quantir.graph.reductions import reduce
from quantir.shape_library import Window

INT32, FLOAT32 = np.dtype(np.int32), np.dtype(np.float32)
_SYMMETRIC = Scheme("i8", -127, 127, "multiply", "half_away", nan="zero")
_ASYMMETRIC = Scheme("i8", scaling="multiply", rounding="half_away", zero_point_first=True)


@dataclass(frozen=True)
class Product:
    """`x` times the transpose of a weight [..., outputs, K]."""

    def of_floats(self, g: Builder, x: Value, weight: Value) -> Value:
        return matmul(g, x, weight, transpose_rhs=True)

    def of_codes(self, g: Builder, x: Value, weight: Value, zeros: Sequence[Value], dtype: DType) -> Value:
        op = IntMatmul(dtype, not x.is_unsigned, not weight.is_unsigned, transpose_rhs=True)
        return g.apply(op, *matrices(g, x, weight, transpose_rhs=True), *zeros)

    def item_axes(self, x: Value) -> Sequence[int]:
        """The axes that share a scale when `x` is quantized by its range."""
        return [x.rank - 1]


@dataclass(frozen=True)
class Convolution(Product):
    """Padding that depends on the input's size is applied first."""

    axes: Sequence[Axis]
    groups: int = 1
    is_depthwise: bool = False

    def window(self, g: Builder, x: Value, zero: Value) -> tuple[Value, Window]:
        low, high = [axis.low for axis in self.axes], [axis.high for axis in self.axes]
        strides, dilations = zip(*((axis.stride, axis.dilation) for axis in self.axes), strict=True)
        pads = [tuple(amount for amount in side if isinstance(amount, int)) for side in (low, high)]
        if any(len(side) < len(self.axes) for side in pads):
            x, pads = extend(g, x, [0, *low, 0], [0, *high, 0], zero), [(), ()]
        return x, Window(strides, dilations, pads[0], pads[1], self.groups).completed(len(self.axes))

    def of_floats(self, g: Builder, x: Value, weight: Value) -> Value:
        x, window = self.window(g, x, g.constant(0, x.dtype))
        return g.apply(Conv(x.dtype, window), x, weight)

    def of_codes(self, g: Builder, x: Value, weight: Value, zeros: Sequence[Value], dtype: DType) -> Value:
        zero = zeros[0]
        if zero.count != 1:  # No one code stands for the padding of every item.
            x, zero = cast(g, x, np.int16) - cast(g, zero, np.int16), g.constant(0, np.int16)
        zero = g.reshape(zero, [])
        x, window = self.window(g, x, zero)
        return g.apply(
            IntConv(dtype, not x.is_unsigned, not weight.is_unsigned, window), x, weight, zero, zeros[1]
        )

    def item_axes(self, x: Value) -> Sequence[int]:
        return range(1, x.rank)


@dataclass(frozen=True)
class TransposedConvolution(Convolution):
    """An axis's padding is cut from the result. A negative amount at the high end is added to it."""

    def window(self, g: Builder, x: Value, zero: Value) -> tuple[Value, Window]:
        rows = [
            (a.stride, a.low, a.high) for a in self.axes if isinstance(a.low, int) and isinstance(a.high, int)
        ]
        if len(rows) < len(self.axes):
            raise UnsupportedError("its padding depends on the model's inputs. Fix their height and width.")
        strides, low, high = zip(*rows, strict=True)
        cut, added = (tuple(max(sign * amount, 0) for amount in high) for sign in (1, -1))
        return x, Window(strides, (), low, cut, 1, True, added).completed(len(rows))


def exact_sum(g: Builder, product: Product, x: Value, weight: Value, zeros: Sequence[Value]) -> Value:
    """The int64 sums for int16 inputs. They are added in int32 if the weights prove that they fit."""
    fits = False
    if weight.read is not None and weight.rank > 1 and zeros[1].scalar() == 0:
        axes = tuple(product.item_axes(weight))
        peak = 2**15 + abs(zeros[0].scalar())
        fits = peak * int(np.abs(weight.read().astype(np.int32)).sum(axes, np.int64).max(initial=0)) < 2**31
    return cast(g, product.of_codes(g, x, weight, zeros, INT32 if fits else np.dtype(np.int64)), np.int64)


def _quantized_by_range(g: Builder, x: Value, axes: Sequence[int], asymmetric: bool) -> list[Value]:
    """The int8 codes, the scales and the zero points. An item of zeros has a scale of 1."""
    block = [0 if axis in axes else 1 for axis in range(x.rank)]
    if not asymmetric:
        peak = reduce(g, "maximum", abs(x), axes)
        peak = g.where(peak.equals(0), 127, peak)
        return [quantize(g, x, 127 / peak, None, _SYMMETRIC, block), peak / 127, g.constant(0, np.int8)]
    low, high = (
        cast(g, g.map(end, reduce(g, end, x, axes), 0), np.float64) for end in ("minimum", "maximum")
    )
    step = g.where(low.equals(high), 1, (high - low) / 255)
    from_low = 128 + abs(low / step) < 127 + abs(high / step)
    real = g.clip(g.where(from_low, -128 - low / step, 127 - high / step), -128, 127)
    zero = cast(g, real + g.where(real < 0, g.constant(-0.5), 0.5), np.int8)
    scale = cast(g, step, x.dtype)
    return [quantize(g, x, 1 / scale, zero, _ASYMMETRIC, block), scale, zero]


def dynamic_range(
    g: Builder, product: Product, x: Value, weight: Value, scales: Array, asymmetric: bool
) -> Value:
    """Old files declare the int8 weights of these layers as uint8."""
    if x.dtype != FLOAT32 or weight.dtype.itemsize != 1:
        raise ShapeError(f"it cannot multiply {x.dtype.name} by {weight.dtype.name}")
    codes, steps, zero = _quantized_by_range(g, x, product.item_axes(x), asymmetric)
    total = product.of_codes(g, codes, cast(g, weight, np.int8), [zero, g.constant(0, np.int8)], INT32)
    # The order of the two multiplications decides a last bit, which the next layer's rounding may amplify.
    one_by_one = isinstance(product, Convolution) and asymmetric and not product.is_depthwise
    factors = [g.constant(scales), steps] if one_by_one else [steps * g.constant(scales)]
    factors = [g.at_rank(broadcast_onto(g, factor, total.shape), total.rank) for factor in factors]
    return g.apply(Rescale(FLOAT32), total, *factors)
