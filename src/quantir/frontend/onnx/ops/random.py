"""Operators that draw random numbers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from quantir.arithmetic.functions import kind_of
from quantir.errors import InvalidModelError, ShapeError
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.frontend.onnx.tensors import dtype_of
from quantir.graph import DType, Value
from quantir.graph.builder import check_size
from quantir.graph.casts import cast, widened
from quantir.graph.random import Stream
from quantir.graph.reductions import reduce
from quantir.shape_library import show
from quantir.shape_library.symbolic import Extent


def _stream(g: OnnxBuilder, call: Call) -> Stream:
    seed = call.get("seed")
    return Stream(g, None if seed is None else int(np.float64(seed).view(np.int64)))


def _dtype(call: Call, default: DType) -> DType:
    return dtype_of(code) if (code := call.get("dtype")) else default


def _result_type(call: Call) -> tuple[Sequence[Extent], DType]:
    if call.op.endswith("Like"):
        shape, dtype = call[0].shape, _dtype(call, call[0].dtype)
    else:
        check_size(sizes := tuple(call.need("shape")), "its result")
        shape, dtype = sizes, _dtype(call, np.dtype(np.float32))
    if dtype.kind not in "fV" or kind_of(dtype) != "f":
        raise InvalidModelError(f"its dtype is {dtype.name}, but must be a float type")
    return shape, dtype


def _normal(g: OnnxBuilder, call: Call) -> Value:
    shape, dtype = _result_type(call)
    numbers = _stream(g, call).normal(shape, dtype)
    return cast(g, numbers * call.get("scale", 1.0) + call.get("mean", 0.0), dtype)


def _uniform(g: OnnxBuilder, call: Call) -> Value:
    return _stream(g, call).uniform(*_result_type(call), call.get("low", 0.0), call.get("high", 1.0))


def _bernoulli(g: OnnxBuilder, call: Call) -> Value:
    return cast(g, _stream(g, call).bernoulli(call[0].shape, call[0]), _dtype(call, call[0].dtype))


def _multinomial(g: OnnxBuilder, call: Call) -> Value:
    """Its input holds logarithms of weights."""
    logits, count, dtype = widened(g, call[0]), call.get("sample_size", 1), _dtype(call, np.dtype(np.int32))
    if logits.rank != 2:
        raise ShapeError(f"its input has the shape {show(logits.shape)}, but must be a matrix")
    if count < 1:
        raise InvalidModelError(f"its sample_size is {count}, but must be positive")
    if dtype.name not in ("int32", "int64"):
        raise InvalidModelError(f"its dtype is {dtype.name}, but must be int32 or int64")
    weights = g.map("exp", logits - reduce(g, "maximum", logits, [1]))
    return cast(g, _stream(g, call).categorical(weights, count), dtype)


def _dropout(g: OnnxBuilder, call: Call) -> list[Value]:
    x, ratio, training = call[0], call.optional(1), call.optional(2)
    if training is None or training.scalar() is False or (ratio is not None and ratio.scalar() == 0):
        call.ignore("ratio", "seed")  # Nothing is dropped.
        return [x, g.broadcast(g.constant(1, bool if call.opset >= 10 else x.dtype), x.shape)]
    wide = cast(g, x, np.float64 if x.dtype == np.float64 else np.float32)
    ratio = g.constant(0.5, wide.dtype) if ratio is None else cast(g, g.reshape(ratio, []), wide.dtype)
    kept = g.where(g.reshape(training, []), 1 - ratio, 1)
    mask = _stream(g, call).bernoulli(x.shape, kept)
    return [cast(g, cast(g, mask, wide.dtype) * wide * (1 / kept), x.dtype), mask]


OPERATORS: dict[str, Operator] = {
    **dict.fromkeys(("RandomNormal", "RandomNormalLike"), _normal),
    **dict.fromkeys(("RandomUniform", "RandomUniformLike"), _uniform),
    "Bernoulli": _bernoulli,
    "Dropout": _dropout,
    "Multinomial": _multinomial,
}
