"""Convolution, pooling and interpolation, with channels first or last."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from quantir.errors import InvalidModelError, UnsupportedError
from quantir.frontend.onnx.ops.movement import concatenate, move_axis, narrow
from quantir.frontend.onnx.trace import SMALL, Call, Operator, Trace, Value
from quantir.frontend.paddle.ops.operands import channel_axis, integers, sizes
from quantir.shape_library.symbolic import Extent


def _channels_first(translate: Callable[[Trace, Call, Value], Value]) -> Operator:
    def operator(g: Trace, call: Call) -> Value:
        channel = channel_axis(call, call[0])
        return move_axis(g, translate(g, call, move_axis(g, call[0], channel, 1)), 1, channel)

    return operator


def _window(call: Call, rank: int) -> dict[str, Any]:
    """Paddle's paddings are one for each axis, or a pair for each. Its SAME ignores dilations."""
    algorithm, strides = call.get("padding_algorithm", "EXPLICIT"), _integers(call, "strides")
    if algorithm == "SAME":
        return {"strides": strides, "auto_pad": "SAME_UPPER"}
    if algorithm not in ("EXPLICIT", "VALID"):
        raise InvalidModelError(
            f"its padding_algorithm is {algorithm!r}, but must be EXPLICIT, SAME or VALID"
        )
    pads = _integers(call, "paddings") if algorithm == "EXPLICIT" else []
    pads = pads * 2 if len(pads) == rank else pads[::2] + pads[1::2]
    return {"strides": strides, "dilations": _integers(call, "dilations"), "pads": pads}


def _integers(call: Call, name: str) -> list[int]:
    values = call.get(name, [])
    if not isinstance(values, list) or not all(type(value) is int for value in values):
        raise InvalidModelError(f"its {name} must be a list of integers")
    return values


def _conv(g: Trace, call: Call, x: Value) -> Value:
    return g.op(
        "Conv", x, call[1], call.optional(2), group=int(call.get("groups", 1)), **_window(call, x.rank - 2)
    )


def _conv_transpose(g: Trace, call: Call, x: Value) -> Value:
    window = _window(call, x.rank - 2)
    if "auto_pad" in window:
        raise UnsupportedError("SAME padding is not supported in a transposed convolution. Give the amounts.")
    extra = _integers(call, "output_padding")
    if wanted := integers(g, call, 2, "output size"):
        unpadded = g.op("ConvTranspose", x, call[1], group=int(call.get("groups", 1)), **window).shape[2:]
        extra = g.integers(g.holding([a - b for a, b in zip(wanted, unpadded, strict=True)]), "input's sizes")
    groups = int(call.get("groups", 1))
    return g.op("ConvTranspose", x, call[1], call.optional(3), group=groups, output_padding=extra, **window)


def _pool(g: Trace, call: Call, x: Value) -> Value:
    kind, kernel = {"avg": "Average", "max": "Max"}[call.need("pooling_type")], integers(g, call, 1, "kernel")
    if call.get("global_pooling") or (call.get("adaptive") and set(kernel) == {1}):
        return g.op(f"Global{kind}Pool", x)
    if call.get("adaptive"):
        return _adaptive_pool(g, kind, x, kernel)
    window, ceil_mode = _window(call, len(kernel)), call.get("ceil_mode", False)
    padded = not call.get("exclusive", True)
    divisor = {"count_include_pad": padded} if kind == "Average" else {}
    result = g.op(f"{kind}Pool", x, kernel_shape=kernel, ceil_mode=ceil_mode, **divisor, **window)
    if ceil_mode and "pads" in window:
        pads = window["pads"] or [0] * 2 * len(kernel)
        for i, (size, taps, stride) in enumerate(zip(x.shape[2:], kernel, window["strides"], strict=True)):
            steps = (size + pads[i] + pads[i + len(kernel)] - taps + stride - 1) // stride + 1
            g.require_zero(steps - result.shape[2 + i], "its last window holds nothing but padding")
    return result


def _adaptive_pool(g: Trace, kind: str, x: Value, counts: list[int]) -> Value:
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


def _interpolate(g: Trace, call: Call, x: Value) -> Value:
    nearest, corners = call.op == "nearest_interp", call.get("align_corners", True)
    centred = not nearest and call.get("align_mode", 1) == 0
    options = {
        "axes": [2, 3],
        "mode": "nearest" if nearest else "linear",
        "nearest_mode": "round_prefer_ceil" if corners else "floor",
        "coordinate_transformation_mode": "align_corners"
        if corners
        else "half_pixel"
        if centred
        else "asymmetric",
    }
    target: list[Extent] = sizes(g, call, 2) or sizes(g, call, 1)
    scale = call.optional(3) or g.constant(call.get("scale", []), np.float32)
    if not target and scale.count != 0:
        both = concatenate(g, [scale, scale], 0) if scale.count == 1 else scale
        return g.op("Resize", x, None, both, **options)
    return g.op(
        "Resize", x, None, None, g.holding(target or [call.need("out_h"), call.need("out_w")]), **options
    )


OPERATORS: dict[str, Operator] = {
    **dict.fromkeys(("conv2d", "conv3d", "depthwise_conv2d"), _channels_first(_conv)),
    **dict.fromkeys(("conv2d_transpose", "depthwise_conv2d_transpose"), _channels_first(_conv_transpose)),
    **dict.fromkeys(("bilinear_interp", "nearest_interp"), _channels_first(_interpolate)),
    "pool2d": _channels_first(_pool),
}
