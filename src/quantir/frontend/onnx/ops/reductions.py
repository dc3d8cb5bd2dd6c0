"""Reductions, and the normalizations and softmaxes made from them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from quantir.errors import InvalidModelError, UnsupportedError
from quantir.frontend.onnx.ops.elementwise import cast, widened
from quantir.frontend.onnx.ops.movement import along, expand, listed, reshape, unsqueeze
from quantir.frontend.onnx.tensors import DType, dtype_of
from quantir.frontend.onnx.trace import Call, Operator, Trace, Value
from quantir.shape_library.movement import axes_in, axis_in
from quantir.shape_library.symbolic import product


def identity_of(combine: str, dtype: DType) -> Any:
    if combine in ("Add", "Mul"):
        return int(combine == "Mul")
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if combine == "Max" else np.iinfo(dtype).max
    if dtype.kind == "b":
        return combine == "Min"
    return -np.inf if combine == "Max" else np.inf


def reduce(g: Trace, combine: str, x: Value, axes: Sequence[int], keep: bool = True) -> Value:
    """Combine the given axes with the elementwise operator Add, Mul, Max or Min."""
    axes = sorted(axes_in(axes, x.rank))
    if not axes:
        return x
    if combine in ("Add", "Mul") and (wide := widened(g, x)) is not x:
        return cast(g, reduce(g, combine, wide, axes, keep), x.dtype)
    shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
    result = g.step(
        "Reduce", [x], x.dtype, shape, combine=combine, axes=axes, initial=identity_of(combine, x.dtype)
    )
    return unsqueeze(g, result, axes) if keep else result


def require_all(g: Trace, condition: Value, problem: str) -> None:
    """Require that a boolean tensor is true everywhere."""
    failures = cast(g, g.op("Not", condition), np.int64)
    g.require_zero(g.extents(reduce(g, "Add", failures, range(condition.rank), keep=False))[0], problem)


def mean(g: Trace, x: Value, axes: Sequence[int], keep: bool = True) -> Value:
    count = product([x.shape[axis] for axis in axes_in(axes, x.rank)])
    return g.op("Div", reduce(g, "Add", x, axes, keep), cast(g, g.holding(count), x.dtype))


def _reduce(g: Trace, call: Call) -> Value:
    kind, keep = call.op.removeprefix("Reduce"), bool(call.get("keepdims", 1))
    real = kind in ("L2", "LogSum", "LogSumExp") and not call[0].is_float
    x = cast(g, call[0], np.float64) if real else widened(g, call[0])
    if kind == "Mean" and x.dtype.kind in "iu":  # The mean fits where the sum may not.
        x = cast(g, x, x.dtype.kind + "8")
    by_default = [] if call.get("noop_with_empty_axes", 0) else list(range(x.rank))
    axes = listed(g, call, "axes", 1) or by_default
    if kind == "Mean":
        result = mean(g, x, axes, keep)
    elif kind == "LogSumExp":
        top = reduce(g, "Max", x, axes)
        top = g.op("Where", g.op("IsInf", top), 0, top)
        total = reduce(g, "Add", g.op("Exp", g.op("Sub", x, top)), axes, keep)
        result = g.op("Add", g.op("Log", total), reshape(g, top, total.shape))
    else:
        terms = g.op("Abs", x) if kind == "L1" else g.op("Mul", x, x) if kind in ("L2", "SumSquare") else x
        result = reduce(g, {"Max": "Max", "Min": "Min", "Prod": "Mul"}.get(kind, "Add"), terms, axes, keep)
        if kind in ("L2", "LogSum"):
            result = g.op("Sqrt" if kind == "L2" else "Log", result)
    return cast(g, result, call[0].dtype)


def softmax(g: Trace, call: Call) -> Value:
    """Before opset 13, all axes from `axis` on count as one."""
    x = widened(g, call[0])
    axis = axis_in(call.get("axis", -1 if call.opset >= 13 else 1), x.rank)
    axes = [axis] if call.opset >= 13 else range(axis, x.rank)
    shifted = g.op("Sub", x, reduce(g, "Max", x, axes))
    exponential = g.op("Exp", shifted)
    if call.op == "Softmax":
        return cast(g, g.op("Div", exponential, reduce(g, "Add", exponential, axes)), call[0].dtype)
    # A maximum's term is 1. Leaving one of those out of the sum keeps a log-probability close to 0.
    is_top = g.op("Equal", shifted, 0)
    ties = g.op("Sub", reduce(g, "Add", cast(g, is_top, x.dtype), axes), 1)
    rest = g.op("Add", reduce(g, "Add", g.op("Where", is_top, 0, exponential), axes), ties)
    return cast(g, g.op("Sub", shifted, g.op("Log1p", rest)), call[0].dtype)


def normalize(g: Trace, x: Value, axes: Sequence[int], epsilon: float, centre: bool = True) -> list[Value]:
    """`x` with mean 0 and variance 1 (or just a mean square of 1), its mean, and its inverse deviation."""
    wide = widened(g, x)
    average = mean(g, wide, axes)
    centred = g.op("Sub", wide, average) if centre else wide
    inverse = g.op(
        "Reciprocal", g.op("Sqrt", g.op("Add", mean(g, g.op("Mul", centred, centred), axes), epsilon))
    )
    return [cast(g, g.op("Mul", centred, inverse), x.dtype), average, inverse]


def affine(g: Trace, x: Value, scale: Value, bias: Value | None) -> Value:
    return add_bias(g, g.op("Mul", cast(g, x, scale.dtype), scale), bias)


def add_bias(g: Trace, x: Value, bias: Value | None) -> Value:
    """`x + bias`, where the bias is optional and may not make the result larger."""
    if bias is None:
        return x
    sizes = [1 if a == 1 else b for a, b in zip(reversed(bias.shape), reversed(x.shape), strict=False)]
    return g.op("Add", x, expand(g, bias, sizes[::-1]))


def _layer_norm(g: Trace, call: Call) -> list[Value]:
    x, centre = call[0], call.op == "LayerNormalization"
    axes = range(axis_in(call.get("axis", -1), x.rank), x.rank)
    stash = dtype_of(call.get("stash_type", 1))
    precise = cast(g, x, stash) if stash == np.float64 else x
    normalized, average, inverse = normalize(g, precise, axes, call.get("epsilon", 1e-5), centre)
    statistics = [cast(g, value, stash) for value in ((average, inverse) if centre else (inverse,))]
    return [affine(g, cast(g, normalized, x.dtype), call[1], call.optional(2)), *statistics]


def _instance_norm(g: Trace, call: Call) -> Value:
    x = call[0]
    normalized = normalize(g, x, range(2, x.rank), call.get("epsilon", 1e-5))[0]
    return affine(g, normalized, along(g, call[1], 1, x.rank), along(g, call[2], 1, x.rank))


def _batch_norm(g: Trace, call: Call) -> Value:
    if call.get("training_mode", 0) or any(call.outputs[1:]):
        raise UnsupportedError("it runs in training mode. Export the model in evaluation mode.")
    call.ignore("momentum")  # It only updates the statistics of training.
    x = widened(g, call[0])
    scale, bias, average, variance = (cast(g, call[i], x.dtype) for i in range(1, 5))
    factor = g.op("Div", scale, g.op("Sqrt", g.op("Add", variance, call.get("epsilon", 1e-5))))
    offset = g.op("Sub", bias, g.op("Mul", average, factor))
    if call.get("spatial", 1):  # Otherwise they have an entry for each element of a sample.
        factor, offset = (along(g, value, min(1, x.rank - 1), x.rank) for value in (factor, offset))
    return cast(g, affine(g, x, factor, offset), call[0].dtype)


def _lp_norm(g: Trace, call: Call) -> Value:
    norm = g.op(f"ReduceL{call.choice('p', 2, 1)}", call[0], axes=[call.get("axis", -1)])
    return g.op("Div", call[0], g.op("Where", g.op("Equal", norm, 0), 1, norm))


def _global_pool(g: Trace, reduction: str, x: Value) -> Value:
    return g.op(reduction, x, axes=range(2, x.rank), noop_with_empty_axes=1)


def _global_lp_pool(g: Trace, call: Call) -> Value:
    if (power := call.get("p", 2)) < 1:
        raise InvalidModelError(f"its p is {power}, but must be positive")
    total = _global_pool(g, "ReduceSum", g.op("Pow", g.op("Abs", widened(g, call[0])), power))
    return cast(g, g.op("Pow", total, 1 / power), call[0].dtype)


_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"

OPERATORS: dict[str, Operator] = {
    **{f"Reduce{kind}": _reduce for kind in _REDUCTIONS.split()},
    "BatchNormalization": _batch_norm,
    "GlobalAveragePool": lambda g, call: _global_pool(g, "ReduceMean", call[0]),
    "GlobalLpPool": _global_lp_pool,
    "GlobalMaxPool": lambda g, call: _global_pool(g, "ReduceMax", call[0]),
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _layer_norm,
    "LogSoftmax": softmax,
    "LpNormalization": _lp_norm,
    "RMSNormalization": _layer_norm,
    "SimplifiedLayerNormalization": _layer_norm,  # ONNX Runtime's name for it, in the standard domain.
    "Softmax": softmax,
}
