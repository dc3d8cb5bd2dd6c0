"""Convolution and pooling, with channels first or last."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from quantir.errors import InvalidModelError, UnsupportedError
from quantir.frontend.calls import Call
from quantir.frontend.onnx.builder import OPSET, OnnxBuilder, Operator
from quantir.frontend.onnx.ops.windows import read_axes
from quantir.frontend.paddle.ops.operands import channels_first, integers
from quantir.graph import SMALL, Value
from quantir.graph.casts import cast
from quantir.graph.movement import along, concatenate, narrow
from quantir.graph.pooling import Axis
from quantir.shape_library.symbolic import Extent, at_most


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
    extra = _integers(call, "output_padding")
    if wanted := integers(g, call, 2, "output size"):
        unpadded = g.op("ConvTranspose", x, call[1], group=int(call.get("groups", 1)), **window).shape[2:]
        extra = g.integers(g.holding([a - b for a, b in zip(wanted, unpadded, strict=True)]), "input's sizes")
    groups = int(call.get("groups", 1))
    return g.op("ConvTranspose", x, call[1], call.optional(3), group=groups, output_padding=extra, **window)


def _pool(g: OnnxBuilder, call: Call, x: Value) -> Value:
    call.need("pooling_type")
    kind = {"avg": "Average", "max": "Max"}[call.choice("pooling_type", "avg", "max")]
    kernel, whole, adaptive = integers(g, call, 1, "kernel"), call.get("global_pooling"), call.get("adaptive")
    window, ceil_mode = _window(call, x.rank - 2), call.get("ceil_mode", False)
    with_padding = not call.get("exclusive", True) and kind == "Average"
    if whole and adaptive:  # The input's size becomes the output's.
        return x
    if whole or (adaptive and set(kernel) == {1}):
        return g.op(f"Global{kind}Pool", x)
    if adaptive:
        return _adaptive_pool(g, kind, x, kernel)

    divisor = {"count_include_pad": with_padding} if kind == "Average" else {}
    result = g.op(f"{kind}Pool", x, kernel_shape=kernel, ceil_mode=ceil_mode, **divisor, **window)
    for i, axis in enumerate(read_axes(Call("", "", OPSET, [], window), x.shape[2:], kernel), start=2):
        steps, problem = result.shape[i], "it has a window that holds nothing but padding"
        if ceil_mode:
            g.require_zero(replace(axis, high=axis.high + axis.stride - 1).steps - steps, problem)
        if not with_padding:
            g.require_at_most(axis.low + 1, axis.kernel, problem)
        if not at_most(axis.high + 1, axis.kernel):
            last = (steps - 1) * axis.stride - axis.low
            g.require_at_most(last + 1, axis.size + (axis.low if with_padding else 0), problem)
        if with_padding and axis.low != axis.high:
            result = result * along(g, cast(g, _recount(g, axis, steps), x.dtype), i, x.rank)
    return result


def _recount(g: OnnxBuilder, axis: Axis, steps: Extent) -> Value:
    """ONNX's divisors over Paddle's, which count as much padding after the input as there is before it."""
    starts = g.iota(steps) * axis.stride
    counts = (
        g.map("minimum", g.holding(axis.low + axis.size + after) - starts, axis.kernel)
        for after in (axis.high, axis.low)
    )
    return g.map("divide", *(cast(g, count, np.float32) for count in counts))


def _adaptive_pool(g: OnnxBuilder, kind: str, x: Value, counts: list[int]) -> Value:
    """Window i of n over a size s covers floor(i * s / n) up to ceil((i + 1) * s / n)."""
    pairs = list(zip(g.integers(g.holding(x.shape[2:]), "input's height and width"), counts, strict=True))
    if not all(0 < count <= SMALL for count in counts):
        raise InvalidModelError(f"its output size is {counts}; 1 to {SMALL} are supported")
    if all(size % count == 0 for size, count in pairs):
        kernel = [size // count for size, count in pairs]
        return g.op(f"{kind}Pool", x, kernel_shape=kernel, strides=kernel)
    for axis, (size, count) in enumerate(pairs, start=2):
        bounds = [(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]
        windows = [narrow(g, x, axis, start, end - start) for start, end in bounds]
        reduction = "ReduceMax" if kind == "Max" else "ReduceMean"
        x = concatenate(g, [g.op(reduction, window, axes=[axis]) for window in windows], axis)
    return x


OPERATORS: dict[str, Operator] = {
    **dict.fromkeys(("conv2d", "conv3d", "depthwise_conv2d"), channels_first(_conv)),
    **dict.fromkeys(("conv2d_transpose", "depthwise_conv2d_transpose"), channels_first(_conv_transpose)),
    "pool2d": channels_first(_pool),
}
