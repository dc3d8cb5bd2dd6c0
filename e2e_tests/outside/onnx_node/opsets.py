"""Operators whose form or meaning has changed, in each of their older versions, against ONNX Runtime."""

import functools

import numpy as np
import onnx

from ...framework import Case
from ...onnx_builders import Dynamic, Fixed, f32, i32, i64, randn, runtime, use
from .sweeps import ROUNDING, example

OLDEST = 7
X = randn(2, 3, 4)


def _moved(opset, since, op, x, outputs=1, others=None, **moved):
    """A node with arguments that are attributes before the opset `since`, and inputs from then on."""
    if opset < since:
        return use(op, x, outputs=outputs, **moved, **(others or {}))
    inputs = [Fixed(f32(value) if isinstance(value, float) else i64(value)) for value in moved.values()]
    return use(op, x, *inputs, outputs=outputs, **(others or {}))


def _movements(opset):
    moved, axis = functools.partial(_moved, opset), -2 if opset >= 11 else 1
    yield moved(10, "Slice", Dynamic(X), starts=[1, -3], ends=[99, -1], axes=[1, 2])
    yield moved(11, "Pad", X, pads=[0, 1, -1, 1, 0, 2], value=3.0)
    yield moved(11, "Pad", X, others={"mode": "reflect"}, pads=[0, 2, 0, 0, 1, 3])
    yield moved(13, "Split", X, 2, {"axis": axis}, split=[1, 2])
    yield moved(13, "Squeeze", X[:1, :1], axes=[axis])
    yield moved(13, "Unsqueeze", X, axes=[3, 0])
    yield use("Flatten", X, axis=axis)
    yield use("DepthToSpace", randn(1, 8, 2, 3), blocksize=2)
    yield use("OneHot", i64([0, 2, 7]), Fixed(i64(3)), f32([2, 5]), axis=0)
    yield use("Scatter" if opset < 11 else "ScatterElements", X, i32([[[2, 0]]]), X[1:, :1, :2], axis=axis)


def _arithmetic(opset):
    moved, axis = functools.partial(_moved, opset), -2 if opset >= 11 else 1
    yield moved(11, "Clip", f32([-np.inf, -1, 2, np.inf] if opset < 11 else [-1, 2]), min=-0.5)
    yield moved(13, "ReduceSum", X, axes=[axis])
    for kind in ("L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare"):
        yield moved(18, f"Reduce{kind}", X, others={"keepdims": 0}, axes=[0, axis])
    yield use("TopK", X, outputs=2, k=2) if opset < 10 else use("TopK", X, i64([2]), outputs=2)
    yield from (use(op, X) for op in ("ArgMax", "Hardmax", "LogSoftmax", "Softmax", "Softsign", "Dropout"))
    yield from (use(op, X, alpha=0.7) for op in ("Celu", "Elu", "Selu", "ThresholdedRelu"))
    yield from (use("Shrink", x, lambd=1.5, bias=1.5) for x in (2 * X, i32([-3, -2, -1, 1, 2, 3])))
    yield use("MeanVarianceNormalization", X, axes=[0, 2])
    yield use("BatchNormalization", X, *np.abs(randn(4, 3)), epsilon=0.1)
    yield use("Gemm", X[0], X[1], X[0, 0], transA=1, alpha=0.5, beta=2.0)


def _windows(opset):
    image, scales = randn(1, 2, 4, 5), [1.0, 1.0, 1.5, 2.0]
    yield use("ConvTranspose", image, randn(2, 1, 3, 2), strides=[2, 1], auto_pad="SAME_UPPER")
    yield from (use(op, image, kernel_shape=[2, 3], pads=[1, 0, 0, 2]) for op in ("AveragePool", "MaxPool"))
    yield use("GridSample", image, randn(1, 2, 2, 2), padding_mode="border")
    for mode in ("nearest", "linear"):
        if opset < 9:
            yield use("Upsample", image, scales=scales, mode=mode)
        else:
            roi = [Fixed(f32([]))] * (opset > 10)
            yield use("Upsample" if opset == 9 else "Resize", image, *roi, Fixed(f32(scales)), mode=mode)


def _begins_at(op, opset):
    return onnx.defs.has(op, opset) and max(onnx.defs.get_schema(op, opset).since_version, OLDEST) == opset


def _example(opset):
    uses = [one for kind in (_movements, _arithmetic, _windows) for one in kind(opset)]
    return example([one for one in uses if _begins_at(one[0], opset)], runtime, opset)


CASES = [
    Case(f"opset_{opset}", "opsets", functools.partial(_example, opset), "onnx", allowance=ROUNDING)
    for opset in (*range(OLDEST, 17), 18, 19)
]
