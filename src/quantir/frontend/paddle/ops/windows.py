"""Convolution and pooling, with channels first or last."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from quantir.errors import InvalidModelError, UnsupportedError
from quantir.frontend.calls import OPSET, Call, OnnxBuilder, Operator
from quantir.frontend.onnx.ops.windows import pool_axes
from quantir.frontend.paddle.ops.operands import channels_first, integers
from quantir.graph import SMALL, Value
from quantir.graph.movement import take
from quantir.graph.pooling import adaptive_average, adaptive_windows, average_pool, pool, window_sizes
from quantir.graph.reductions import reduce
from quantir.shape_library.symbolic import at_most


def _window(call: Call, rank: int) -> dict[str, Any]:
    """Paddle's paddings are one for each axis, or a pair for each. SAME and VALID override them."""
    algorithm = call.choice("padding_algorithm", "EXPLICIT", "SAME", "VALID")
    strides, pads = _integers(call, "strides"), _integers(call, "paddings")
    if algorithm == "SAME":
        return {"strides": strides, "auto_pad": "SAME_UPPER"}
    pads = pads * 2 if len(pads) == rank else pads[::2] + pads[1::2]
    return {"strides": strides, "pads": pads if algorithm == "EXPLICIT" else []}


def _dilated_window(call: Call, rank: int) -> dict[str, Any]:
    """SAME overrides the dilations too."""
    window, dilations = _window(call, rank), _integers(call, "dilations")
    return window if "auto_pad" in window else window | {"dilations": dilations}


def _integers(call: Call, name: str) -> list[int]:
    values = call.get(name, [])
    if not isinstance(values, list) or not all(type(value) is int for value in values):
        raise InvalidModelError(f"its {name} must be a list of integers")
    return values


def _conv(g: OnnxBuilder, call: Call, x: Value) -> Value:
    window = _dilated_window(call, x.rank - 2)
    return g.op("Conv", x, call[1], call.optional(2), group=int(call.get("groups", 1)), **window)


def _conv_transpose(g: OnnxBuilder, call: Call, x: Value) -> Value:
    window = _dilated_window(call, x.rank - 2)
    if "auto_pad" in window:
        raise UnsupportedError("SAME padding is not supported in a transposed convolution. Give the amounts.")
    extra, groups = _integers(call, "output_padding"), int(call.get("groups", 1))
    if wanted := integers(g, call, 2, "output size"):
        unpadded = g.op("ConvTranspose", x, call[1], group=groups, **window).shape[2:]
        extra = g.integers(g.holding([a - b for a, b in zip(wanted, unpadded, strict=True)]), "input's sizes")
    return g.op("ConvTranspose", x, call[1], call.optional(3), group=groups, output_padding=extra, **window)


def _pool(g: OnnxBuilder, call: Call, x: Value) -> Value:
    call.need("pooling_type")
    averages = call.choice("pooling_type", "avg", "max") == "avg"
    kernel, whole, adaptive = integers(g, call, 1, "kernel"), call.get("global_pooling"), call.get("adaptive")
    window, ceil_mode = _window(call, x.rank - 2), call.get("ceil_mode", False)
    with_padding = not call.get("exclusive", True) and averages
    if whole and adaptive:  # The input's size becomes the output's.
        return x
    if whole or (adaptive and set(kernel) == {1}):
        return g.op("GlobalAveragePool" if averages else "GlobalMaxPool", x)
    if adaptive:
        return _adaptive_pool(g, x, kernel, averages)
    window |= {"kernel_shape": kernel, "ceil_mode": ceil_mode}
    given, padded = pool_axes(g, Call("", "", OPSET, [x], window))
    for axis, pooled in zip(given, padded, strict=True):
        problem = "it has a window that holds nothing but padding"
        if ceil_mode:
            g.require_zero(replace(axis, high=axis.high + axis.stride - 1).steps - pooled.steps, problem)
        if not with_padding:
            g.require_at_most(axis.low + 1, axis.kernel, problem)
        if not at_most(axis.high + 1, axis.kernel):
            last = (pooled.steps - 1) * axis.stride - axis.low
            g.require_at_most(last + 1, axis.size + (axis.low if with_padding else 0), problem)
    if not averages:
        return pool(g, "maximum", x, padded)
    # Paddle counts as much padding after the input as there is before it.
    counted = [replace(axis, high=axis.low) for axis in given] if with_padding else given
    return average_pool(g, x, padded, window_sizes(g, counted, padded, with_padding))


def _adaptive_pool(g: OnnxBuilder, x: Value, counts: list[int], averages: bool) -> Value:
    if len(counts) != x.rank - 2 or not all(0 < count <= SMALL for count in counts):
        raise InvalidModelError(f"its output size is {counts}, but must be from 1 to {SMALL} for each axis")
    if averages:
        return adaptive_average(g, x, counts)
    for axis, count in enumerate(counts, start=2):
        windows = take(g, x, adaptive_windows(g, x.shape[axis], count)[0], axis)
        x = reduce(g, "maximum", windows, [axis + 1], keep=False)
    return x


OPERATORS: dict[str, Operator] = {
    **dict.fromkeys(("conv2d", "conv3d", "depthwise_conv2d"), channels_first(_conv)),
    **dict.fromkeys(("conv2d_transpose", "depthwise_conv2d_transpose"), channels_first(_conv_transpose)),
    "pool2d": channels_first(_pool),
}
