"""Arithmetic, comparisons and activations."""

from __future__ import annotations

from quantir.errors import ShapeError, UnsupportedError
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.frontend.paddle.ops.operands import channel_axis, number, tensors
from quantir.frontend.paddle.program import dtype_of
from quantir.graph import Value
from quantir.graph.casts import cast, widened
from quantir.graph.movement import along
from quantir.shape_library import show

_UNARY = {
    name: name.capitalize()
    for name in "abs ceil cos erf exp floor log reciprocal relu sigmoid sign sin sqrt tanh".split()  # noqa: SIM905
} | {"assign": "Identity", "logical_not": "Not"}
_REAL = ("cos", "erf", "exp", "log", "reciprocal", "sigmoid", "sin", "sqrt", "tanh")

_PADDLE_2_EQUAL = 1e-8
"""Paddle 2 takes floats that are this close for equal."""

_BINARY = """add greater_equal greater_than less_equal less_than logical_and logical_or logical_xor maximum
    minimum multiply subtract"""
_AS_IN_ONNX = {"divide": "Div", "elementwise_pow": "Pow", "remainder": "Mod"}


def _aligned(g: OnnxBuilder, call: Call) -> list[Value]:
    """A `.pdmodel` may line the operand of lower rank up with the other from `axis` on, not from the end."""
    x, y, axis = call[0], call[1], call.get("axis", -1)
    if call.op.startswith("logical"):
        return [cast(g, x, bool), cast(g, y, bool)]
    if axis == -1 or x.rank == y.rank:
        return [x, y]
    rank = max(x.rank, y.rank)
    if not 0 <= axis <= abs(x.rank - y.rank):
        raise ShapeError(f"{show(x.shape)} and {show(y.shape)} cannot be lined up at axis {axis}")
    return [v if v.rank == rank else g.reshape(v, [*v.shape, *[1] * (rank - axis - v.rank)]) for v in (x, y)]


def _unary(g: OnnxBuilder, call: Call) -> Value:
    x = call[0]
    if call.op == "logical_not":
        x = cast(g, x, bool)
    elif call.op in _REAL and not x.is_float:
        x = cast(g, x, "float32")
    return g.op(_UNARY[call.op], x)


def _binary(g: OnnxBuilder, call: Call) -> Value:
    return g.map(call.op.removeprefix("logical_").removesuffix("_than"), *_aligned(g, call))


def _equal(g: OnnxBuilder, call: Call) -> Value:
    x, y = _aligned(g, call)
    equal = x.equals(y)
    if call.opset >= 3 or not x.is_float:
        return equal
    return equal | (abs(widened(g, x - y)) <= _PADDLE_2_EQUAL)


def _floor_divide(g: OnnxBuilder, call: Call) -> Value:
    x, y = _aligned(g, call)
    if x.is_float:
        raise UnsupportedError("it divides floats; only integers are supported")
    return (x - g.op("Mod", x, y)) / y


def _scale(g: OnnxBuilder, call: Call) -> Value:
    x, bias, after = call[0], call.get("bias", 0.0), call.get("bias_after_scale", True)
    factor = number(g, call[1], x.dtype)
    if bias and not after:
        x = x + bias
    if factor.scalar() != 1:
        x = x * factor
    return x + bias if bias and after else x


def _clip(g: OnnxBuilder, call: Call) -> Value:
    x = call[0]
    if x.is_float:
        return g.clip(x, number(g, call[1], x.dtype), number(g, call[2], x.dtype))
    # The bounds are floats, and one that is left out is the largest float.
    low, high = (g.clip(cast(g, call[i], "float64"), -(2.0**62), 2.0**62) for i in (1, 2))
    wide = cast(g, x, "int64")
    return cast(g, g.clip(wide, number(g, low, wide.dtype), number(g, high, wide.dtype)), x.dtype)


def _dropout(g: OnnxBuilder, call: Call) -> Value:
    probability = call[2].scalar()
    if probability is None or (probability and not call.get("is_test", False)):
        raise UnsupportedError("it drops values at random. Save the model in evaluation mode.")
    mode = call.choice("mode", "downgrade_in_infer", "downscale_in_infer", "upscale_in_train")
    return call[0] if mode == "upscale_in_train" else call[0] * (1 - probability)


def _hardswish(g: OnnxBuilder, call: Call) -> Value:
    x = call[0]
    gate = g.clip(x + call.get("offset", 3.0), 0, call.get("threshold", 6.0))
    return gate * x / call.get("scale", 6.0)


def _swish(g: OnnxBuilder, call: Call) -> Value:
    x, beta = call[0], call.get("beta", 1.0)
    return x * g.map("sigmoid", x if beta == 1 else x * beta)


def _softplus(g: OnnxBuilder, x: Value, beta: float, threshold: float) -> Value:
    scaled = x * beta
    return g.where(scaled > threshold, x, g.op("Softplus", scaled) / beta)


def _elu(g: OnnxBuilder, call: Call) -> Value:
    return g.where(call[0] > 0, call[0], (g.map("exp", call[0]) - 1) * call.get("alpha", 1.0))


def _prelu(g: OnnxBuilder, call: Call) -> Value:
    x, slope, channel = call[0], call[1], channel_axis(call, call[0])
    if call.choice("mode", "all", "channel", "element") != "element":
        slope = along(g, slope, channel, x.rank)
    return g.op("PRelu", x, slope)


OPERATORS: dict[str, Operator] = {
    **dict.fromkeys(_UNARY, _unary),
    **dict.fromkeys(_BINARY.split(), _binary),
    **dict.fromkeys(_AS_IN_ONNX, lambda g, call: g.op(_AS_IN_ONNX[call.op], *_aligned(g, call))),
    "add_n": lambda g, call: g.op("Sum", *tensors(call, 0) or [call[0]]),
    "cast": lambda g, call: cast(g, call[0], dtype_of(call.need("dtype"))),
    "clip": _clip,
    "dropout": _dropout,
    "elu": _elu,
    "equal": _equal,
    "floor_divide": _floor_divide,
    "gelu": lambda g, call: g.op("Gelu", call[0], approximate="tanh" if call.get("approximate") else "none"),
    "hardsigmoid": lambda g, call: g.op(
        "HardSigmoid", call[0], alpha=call.get("slope", 0.2), beta=call.get("offset", 0.5)
    ),
    "hardswish": _hardswish,
    "leaky_relu": lambda g, call: g.op("LeakyRelu", call[0], alpha=call.get("negative_slope", 0.02)),
    "mish": lambda g, call: call[0] * g.map("tanh", _softplus(g, call[0], 1, call.get("lambda", 20.0))),
    "not_equal": lambda g, call: ~_equal(g, call),
    "pow": lambda g, call: g.op(
        "Pow", call[0], number(g, call.optional(1) or g.constant(call.need("y")), call[0].dtype)
    ),
    "prelu": _prelu,
    "relu6": lambda g, call: g.clip(call[0], 0, call.get("threshold", 6.0)),
    "rsqrt": lambda g, call: 1 / g.map("sqrt", call[0]),
    "scale": _scale,
    "silu": _swish,
    "softplus": lambda g, call: _softplus(g, call[0], call.get("beta", 1.0), call.get("threshold", 20.0)),
    "square": lambda g, call: call[0] * call[0],
    "swish": _swish,
    "where": lambda g, call: g.where(call[0], call[1], call[2]),
}
