"""Reductions, and the normalizations and softmaxes made from them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from quantir.errors import InvalidModelError, UnsupportedError
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.frontend.onnx.ops.axes import Axes, at_run_time, listed
from quantir.frontend.onnx.tensors import dtype_of
from quantir.graph import Value
from quantir.graph.casts import cast, widened
from quantir.graph.composites import mean, normalize, softmax, statistics
from quantir.graph.control_flow import branch
from quantir.graph.movement import select, squeeze
from quantir.graph.normalization import affine
from quantir.graph.reductions import reduce
from quantir.shape_library.movement import axis_in

_COMBINERS = {"Max": "maximum", "Min": "minimum", "Prod": "multiply"}


def _reduced(g: OnnxBuilder, kind: str, given: Value, axes: Sequence[int], keep: bool) -> Value:
    real = kind in ("L2", "LogSum", "LogSumExp") and not given.is_float
    x = cast(g, given, np.float64) if real else widened(g, given)
    if kind == "Mean" and x.dtype.kind in "iu":  # The mean fits where the sum may not.
        x = cast(g, x, x.dtype.kind + "8")
    if kind == "Mean":
        result = mean(g, x, axes, keep)
    elif kind == "LogSumExp":
        top = reduce(g, "maximum", x, axes)
        top = g.where(g.op("IsInf", top), 0, top)
        total = reduce(g, "add", g.map("exp", x - top), axes, keep)
        result = g.map("log", total) + g.reshape(top, total.shape)
    else:
        terms = abs(x) if kind == "L1" else x * x if kind in ("L2", "SumSquare") else x
        result = reduce(g, _COMBINERS.get(kind, "add"), terms, axes, keep)
        if kind in ("L2", "LogSum"):
            result = g.op("Sqrt" if kind == "L2" else "Log", result)
    return cast(g, result, given.dtype)


def _reduce(g: OnnxBuilder, call: Call) -> Value:
    """With axes that come at run time, each axis splits into a kept and a reduced one. One has size 1.

    The last axis stays whole, and a branch decides about it, since the best order of loops depends on that.
    """
    x, kind, keep = call[0], call.op.removeprefix("Reduce"), bool(call.get("keepdims", 1))
    all_by_default = not call.get("noop_with_empty_axes", 0)
    if not (given := at_run_time(call, 1)):
        return _reduced(g, kind, x, listed(g, call, "axes", 1) or range(x.rank * all_by_default), keep)
    axes, sizes = Axes(g, given, x.rank), g.holding(x.shape)
    if not x.rank:
        return _reduced(g, kind, x, [], keep)
    chosen = axes.chosen | g.holding(given.count).equals(0) if all_by_default else axes.chosen
    kept, reduced = g.extents(g.where(chosen, 1, sizes)), g.extents(g.where(chosen, sizes, 1))
    pairs = [size for pair in zip(kept[:-1], reduced[:-1], strict=True) for size in pair]
    leading = range(1, len(pairs), 2)

    def arm(*last: int) -> list[Value]:
        result = _reduced(g, kind, g.reshape(x, [*pairs, x.shape[-1]]), [*leading, *last], keep=True)
        return [squeeze(g, result, leading)]

    (result,) = branch(g, select(g, chosen, 0, x.rank - 1), lambda: arm(-1), arm)
    return result if keep else g.reshape(result, axes.dropped_from(x.shape))


def softmax_operator(g: OnnxBuilder, call: Call) -> Value:
    """Before opset 13, all axes from `axis` on count as one."""
    x = call[0]
    axis = axis_in(call.get("axis", -1 if call.opset >= 13 else 1), x.rank)
    return softmax(g, x, [axis] if call.opset >= 13 else range(axis, x.rank), call.op == "LogSoftmax")


def _layer_norm(g: OnnxBuilder, call: Call) -> list[Value]:
    x, centre = call[0], call.op == "LayerNormalization"
    axes = range(axis_in(call.get("axis", -1), x.rank), x.rank)
    stash = dtype_of(call.get("stash_type", 1))
    precise = cast(g, x, stash) if stash == np.float64 else x
    settings = precise, axes, call.get("epsilon", 1e-5), centre
    normalized = cast(g, normalize(g, *settings), x.dtype)
    result = affine(g, cast(g, normalized, call[1].dtype), call[1], call.optional(2))
    wanted = statistics(g, *settings)[not centre :] if any(call.outputs[1:]) else []
    return [result, *(cast(g, value, stash) for value in wanted)]


def _instance_norm(g: OnnxBuilder, call: Call) -> Value:
    normalized = normalize(g, call[0], range(2, call[0].rank), call.get("epsilon", 1e-5))
    return affine(g, normalized, call[1], call[2], axis=1)


def _batch_norm(g: OnnxBuilder, call: Call) -> Value:
    if call.get("training_mode", 0) or any(call.outputs[1:]):
        raise UnsupportedError("it runs in training mode. Export the model in evaluation mode.")
    call.ignore("momentum")  # It only updates the statistics of training.
    x = widened(g, call[0])
    scale, bias, average, variance = (cast(g, call[i], x.dtype) for i in range(1, 5))
    factor = scale / g.map("sqrt", variance + call.get("epsilon", 1e-5))
    axis = min(1, x.rank - 1) if call.get("spatial", 1) else None  # Or an entry for each element of a sample.
    return cast(g, affine(g, x, factor, bias - average * factor, axis), call[0].dtype)


def _lp_norm(g: OnnxBuilder, call: Call) -> Value:
    norm = g.op(f"ReduceL{call.choice('p', 2, 1)}", call[0], axes=[call.get("axis", -1)])
    return call[0] / g.where(norm.equals(0), 1, norm)


def _global_pool(g: OnnxBuilder, reduction: str, x: Value) -> Value:
    return g.op(reduction, x, axes=range(2, x.rank), noop_with_empty_axes=1)


def _global_lp_pool(g: OnnxBuilder, call: Call) -> Value:
    if (power := call.get("p", 2)) < 1:
        raise InvalidModelError(f"its p is {power}, but must be positive")
    total = _global_pool(g, "ReduceSum", g.op("Pow", abs(widened(g, call[0])), power))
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
    "LogSoftmax": softmax_operator,
    "LpNormalization": _lp_norm,
    "RMSNormalization": _layer_norm,
    "SimplifiedLayerNormalization": _layer_norm,  # ONNX Runtime's name for it, in the standard domain.
    "Softmax": softmax_operator,
}
