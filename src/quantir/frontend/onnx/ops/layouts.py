"""Convolutions and pools in the layouts that an optimizer chose for them.

ONNX Runtime's NCHWc layout keeps channels in blocks, and the shape of NCHW. Such a tensor stays in NCHW here,
which pools and elementwise operators cannot tell from it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from quantir.errors import UnsupportedError
from quantir.frontend.calls import OPSET, Call, OnnxBuilder, Operator
from quantir.frontend.onnx.ops import movement
from quantir.graph import Value
from quantir.graph.movement import move_axis

_ADVICE = "Save the model with ORT_ENABLE_EXTENDED."


def _channels_last(op: str, domain: str = "", moved: Sequence[int] = (0,)) -> Operator:
    """`op`, with the channels last in its result and in the inputs at `moved`."""

    def convert(g: OnnxBuilder, call: Call) -> Value:
        inputs = [
            move_axis(g, call[i], -1, 1) if i in moved and given else given
            for i, given in enumerate(call.inputs)
        ]
        plain = dataclasses.replace(call, domain=domain, op=op, opset=OPSET, inputs=inputs, outputs=(True,))
        return move_axis(g, g.translate(plain)[0], 1, -1)

    return convert


def _blocked_conv(g: OnnxBuilder, call: Call) -> Value:
    raise UnsupportedError(
        "its weight is in blocks as wide as the vectors of the CPU that optimized it, which the file does "
        f"not record. {_ADVICE}"
    )


def _as_standard(g: OnnxBuilder, call: Call) -> Sequence[Value]:
    return g.translate(dataclasses.replace(call, domain="", opset=OPSET))


def _reorder_input(g: OnnxBuilder, call: Call) -> Value:
    return move_axis(g, call[0], -1, 1) if call.get("channels_last", 0) else call[0]


def _reorder_output(g: OnnxBuilder, call: Call) -> Value:
    g.same(call[0].shape[1], call.need("channels"), "its input does not have as many channels as it names")
    return move_axis(g, call[0], 1, -1) if call.get("channels_last", 0) else call[0]


def _upsample(g: OnnxBuilder, call: Call) -> Value:
    return g.op(
        "Resize",
        call[0],
        None,
        g.constant(call.need("scales"), np.float32),
        mode=call.choice("mode", "nearest", "linear"),
        coordinate_transformation_mode=call.get("coordinate_transformation_mode", "asymmetric"),
        nearest_mode="floor",
    )


def reshape_outside_blocks(g: OnnxBuilder, call: Call) -> Value | Sequence[Value]:
    """Reshape, in a model that may have blocks. To broadcast, the optimizer gives them an axis."""
    if call[0].rank == 4 and call[1].read is not None and call[1].count == 5:
        batch, blocks, height, width, size = call[1].contents().tolist()
        if batch == height == width == 0 and size > 1 and blocks * size == call[0].shape[1]:
            raise UnsupportedError(f"it exposes the blocks of channels that an optimizer made. {_ADVICE}")
    return movement.OPERATORS["Reshape"](g, call)


_POOLS = ("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool")

MICROSOFT_OPERATORS: dict[str, Operator] = {
    "NhwcConv": _channels_last("Conv", moved=(0, 1)),
    "NhwcFusedConv": _channels_last("FusedConv", "com.microsoft", moved=(0, 3)),
    "NhwcMaxPool": _channels_last("MaxPool"),
}
NHWC_OPERATORS: dict[str, Operator] = {name: _channels_last(name) for name in _POOLS}
NCHWC_OPERATORS: dict[str, Operator] = {
    **dict.fromkeys(_POOLS, _as_standard),
    "Conv": _blocked_conv,
    "ReorderInput": _reorder_input,
    "ReorderOutput": _reorder_output,
    "Upsample": _upsample,
}
QONNX_OPERATORS: dict[str, Operator] = {"MaxPoolNHWC": _channels_last("MaxPool")}
QONNX_CHANNELS_LAST_OPERATORS: dict[str, Operator] = {
    "BatchNormalization": _channels_last("BatchNormalization"),
    "Conv": _channels_last("Conv", moved=(0, 1)),
    "MaxPool": _channels_last("MaxPool"),
}
