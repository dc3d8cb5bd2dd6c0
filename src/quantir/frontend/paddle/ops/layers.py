"""Matrix products, embeddings, normalizations and reductions."""

from __future__ import annotations

from quantir.errors import UnsupportedError
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.frontend.onnx.ops.contractions import scaled
from quantir.frontend.onnx.ops.indexing import look_up
from quantir.frontend.onnx.ops.ordering import running_sum
from quantir.frontend.paddle.ops.operands import axis, channel_axis, given_dtype, integers
from quantir.graph import Value
from quantir.graph.casts import cast
from quantir.graph.composites import normalize
from quantir.graph.contractions import add_bias, matmul
from quantir.graph.movement import move_axis, unsqueeze
from quantir.graph.normalization import affine, normalize_groups
from quantir.shape_library.movement import axis_in
from quantir.shape_library.symbolic import product

_REDUCTIONS = {name: name.capitalize() for name in ("max", "mean", "min", "prod", "sum")}
_REDUCTIONS |= {"all": "Min", "any": "Max"}


def _matmul(g: OnnxBuilder, call: Call) -> Value:
    """Transposing a vector changes nothing."""
    x, y = call[0], call[1]
    if call.get("transpose_x") and x.rank > 1:
        x = move_axis(g, x, -1, -2)
    return scaled(matmul(g, x, y, bool(call.get("transpose_y")) and y.rank > 1), call.get("alpha", 1))


def _matmul_with_flatten(g: OnnxBuilder, call: Call) -> Value:
    x, y = call[0], call[1]
    i, j = call.get("x_num_col_dims", 1), call.get("y_num_col_dims", 1)
    rows = g.reshape(x, [*x.shape[:i], product(x.shape[i:])])
    columns = g.reshape(y, [product(y.shape[:j]), product(y.shape[j:])])
    return g.reshape(matmul(g, rows, columns), [*x.shape[:i], *y.shape[j:]])


def _embedding(g: OnnxBuilder, call: Call) -> Value:
    ids, padding = call[0], call.get("padding_idx", -1)
    rows = look_up(g, call[1], ids)
    return rows if padding == -1 else g.where(unsqueeze(g, ids.equals(padding), [-1]), 0, rows)


def _batch_norm(g: OnnxBuilder, call: Call) -> Value:
    frozen = not call.get("trainable_statistics") and call.get("is_test")
    if not (call.get("use_global_stats") or frozen):
        raise UnsupportedError("it uses the statistics of each batch. Save the model in evaluation mode.")
    x, mean, variance = call[0], call[1], call[2]
    factor = 1 / g.map("sqrt", variance + call.get("epsilon", 1e-5))
    offset = -(mean * factor)
    if scale := call.optional(3):
        factor, offset = factor * scale, offset * scale
    return affine(g, x, factor, add_bias(g, offset, call.optional(4)), channel_axis(call, x))


def _layer_norm(g: OnnxBuilder, call: Call) -> Value:
    x = call[0]
    first = axis_in(call.get("begin_norm_axis", 1), x.rank)
    scale, bias = (value and g.reshape(value, x.shape[first:]) for value in map(call.optional, (1, 2)))
    return affine(g, normalize(g, x, range(first, x.rank), call.get("epsilon", 1e-5)), scale, bias)


def _group_norm(g: OnnxBuilder, call: Call) -> Value:
    channel = channel_axis(call, call[0])
    normalized = normalize_groups(g, call[0], call.need("groups"), channel, call.get("epsilon", 1e-5))
    return affine(g, normalized, call.optional(1), call.optional(2), channel)


def _reduce(g: OnnxBuilder, call: Call) -> Value:
    x, dtype, axes = call[0], given_dtype(call), integers(g, call, 1, "axes") or call.get("axis", [])
    axes = [] if call.get("reduce_all") else axes
    if call.op in ("all", "any"):
        x = cast(g, x, bool)
    elif dtype is not None:
        x = cast(g, x, dtype)
    elif call.op == "sum" and x.dtype.name in ("bool", "int32"):
        x = cast(g, x, "int64")
    return g.op(f"Reduce{_REDUCTIONS[call.op]}", x, axes=axes, keepdims=call.get("keepdim", False))


def _p_norm(g: OnnxBuilder, call: Call) -> Value:
    if (order := call.get("porder", 2.0)) not in (1, 2):
        raise UnsupportedError(f"its order is {order}; 1 and 2 are supported")
    position = call.get("axis", -1)
    axes = [] if call.get("asvector") else [position]
    return g.op(f"ReduceL{int(order)}", call[0], axes=axes, keepdims=call.get("keepdim", False))


def _flattened(g: OnnxBuilder, call: Call) -> tuple[Value, int]:
    """The operand and the axis of an op that can work on all elements as one vector."""
    if not call.get("flatten"):
        return call[0], axis(g, call, 1)
    call.ignore(1)
    return g.reshape(call[0], [call[0].count]), 0


def _position_of_extremum(g: OnnxBuilder, call: Call) -> Value:
    (x, position), keep = _flattened(g, call), call.get("keepdims", False)
    result = g.op("ArgMax" if call.op == "argmax" else "ArgMin", x, axis=position, keepdims=keep)
    if keep and call.get("flatten"):
        result = g.reshape(result, [1] * call[0].rank)
    return cast(g, result, "int64" if (dtype := given_dtype(call)) is None else dtype)


def _cumsum(g: OnnxBuilder, call: Call) -> Value:
    x, position = _flattened(g, call)
    return running_sum(g, x, axis_in(position, x.rank), call.get("exclusive"), call.get("reverse"))


OPERATORS: dict[str, Operator] = {
    **dict.fromkeys(_REDUCTIONS, _reduce),
    "argmax": _position_of_extremum,
    "argmin": _position_of_extremum,
    "batch_norm": _batch_norm,
    "bmm": _matmul,
    "cumsum": _cumsum,
    "embedding": _embedding,
    "group_norm": _group_norm,
    "layer_norm": _layer_norm,
    "log_softmax": lambda g, call: g.op("LogSoftmax", call[0], axis=call.get("axis", -1)),
    "matmul": _matmul,
    "matmul_with_flatten": _matmul_with_flatten,
    "p_norm": _p_norm,
    "softmax": lambda g, call: g.op("Softmax", call[0], axis=call.get("axis", -1)),
    "sync_batch_norm": _batch_norm,
}
