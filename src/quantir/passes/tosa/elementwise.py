"""Elementwise ops, reductions and scans. TOSA computes on int32, so narrower integers are widened first."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from torch_mlir import ir

from quantir.arithmetic.functions import identity_of
from quantir.errors import UnsupportedError
from quantir.graph.contractions import Rescale
from quantir.graph.elementwise import Cast, Elementwise, Select
from quantir.graph.fixed_point import TopBit
from quantir.graph.reductions import Reduce, Scan
from quantir.ir.traversal import producer, users
from quantir.ir.types import dtype_of, is_float
from quantir.passes.tosa import builders as tosa
from quantir.passes.tosa.builders import FLOAT32, INT32, Tensor, apply
from quantir.passes.tosa.tensors import Converter, Held, Tensors, narrowed

_Function = Callable[..., Tensor]
_CONVOLUTIONS = ("tosa.conv2d", "tosa.conv3d", "tosa.depthwise_conv2d", "tosa.transpose_conv2d")


def _named(**names: str) -> dict[str, _Function]:
    return {ours: partial(apply, theirs) for ours, theirs in names.items()}


def _same(names: str) -> dict[str, _Function]:
    return {name: partial(apply, name) for name in names.split()}


def _remainder(a: Tensor, b: Tensor) -> Tensor:
    return apply("sub", a, apply("mul", apply("intdiv", a, b), b))


def _modulo(a: Tensor, b: Tensor) -> Tensor:
    return _remainder(apply("add", _remainder(a, b), b), b)


def _rounded(x: Tensor) -> Tensor:
    whole = tosa.cast(tosa.cast(x, INT32), tosa.dtype_of(x))
    return apply("select", apply("greater", 2.0**23, apply("abs", x)), whole, x)


def _gelu(x: Tensor) -> Tensor:
    return apply("mul", x, apply("mul", apply("add", apply("erf", apply("mul", x, 0.5**0.5)), 1), 0.5))


def _gelu_tanh(x: Tensor) -> Tensor:
    cubic = apply("mul", x, apply("add", apply("mul", apply("mul", x, x), 0.044715), 1))
    return apply("mul", x, apply("sigmoid", apply("mul", cubic, math.sqrt(8 / math.pi))))


_OF_NUMBERS = {
    **_same("abs add equal greater greater_equal maximum minimum"),
    **_named(multiply="mul", negative="negate", subtract="sub"),
    "less": lambda a, b: apply("greater", b, a),
    "less_equal": lambda a, b: apply("greater_equal", b, a),
    "not_equal": lambda a, b: apply("logical_not", apply("equal", a, b)),
}
_LOGIC = ("and", "not", "or", "xor")
_FUNCTIONS: dict[str, dict[str, _Function]] = {
    "b": _named(**{name: f"logical_{name}" for name in _LOGIC}),
    "i": {
        **_OF_NUMBERS,
        **_named(
            **{name: f"bitwise_{name}" for name in _LOGIC}, divide="intdiv", shift_left="logical_left_shift"
        ),
        "modulo": _modulo,
        "remainder": _remainder,
        "shift_right": tosa.shift_right,
    },
    "f": {
        **_OF_NUMBERS,
        **_same("ceil cos erf exp floor log rsqrt sigmoid sin tanh"),
        **_named(power="pow"),
        "divide": lambda a, b: apply(
            "mul", a, np.asarray(1 / b) if isinstance(b, np.ndarray) else apply("reciprocal", b)
        ),
        "expm1": lambda x: apply("sub", apply("exp", x), 1),
        "gelu": _gelu,
        "gelu_tanh": _gelu_tanh,
        "log1p": lambda x: apply("log", apply("add", x, 1)),
        "round": _rounded,
        "sqrt": lambda x: apply("reciprocal", apply("rsqrt", x)),
    },
}
"""For each kind of operand. Booleans are compared, and their extremes taken, as integers."""


def _as_bias(t: Tensors, sums: ir.Value, addend: ir.Value) -> Tensor | None:
    """Give a convolution that nothing else reads a constant for each channel as its bias."""
    converted, bias = t.get(sums), t.get(addend)
    conv = producer(converted, *_CONVOLUTIONS)
    if conv is None or producer(sums, "quantir.int_conv") is None or len(users(sums)) > 1:
        return None
    if not isinstance(bias, np.ndarray) or bias.size not in (1, *bias.shape[-1:]):
        return None
    conv.operands[2] = tosa.value(np.broadcast_to(bias.reshape(-1), sums.type.shape[-1:]))
    return converted


def _elementwise(t: Tensors, op: Elementwise, result: ir.Value, *operands: ir.Value) -> Tensor | Held:
    kind, dtype = "f" if is_float(operands[0]) else dtype_of(operands[0]).kind, narrowed(dtype_of(result))
    if kind == "b" and op.function in _FUNCTIONS[kind]:
        return _FUNCTIONS[kind][op.function](*map(t.get, operands))
    if op.function == "add" and operands[0].type == result.type and (biased := _as_bias(t, *operands)):
        return biased
    if (function := _FUNCTIONS["f" if kind == "f" else "i"].get(op.function)) is None:
        raise UnsupportedError(f"TOSA has no {op.function}")
    if op.function in ("maximum", "minimum") and op.unsigned and dtype == np.int8:
        return Held(tosa.cast(function(*(tosa.cast(t.get(x, True), INT32) for x in operands)), dtype), True)
    wide = [t.wide(x, op.unsigned) for x in operands]
    low, high = t.bounds.of(operands[-1]) if op.function.startswith("shift") else (0, 0)
    if low < 0 or high > 31:  # TOSA leaves such a shift open.
        is_within = apply("equal", count := tosa.clip(wide[1], 0, 31), wide[1])
        beyond = 0 if op.function == "shift_left" else tosa.shift_right(wide[0], 31)
        return tosa.cast(apply("select", is_within, function(wide[0], count), beyond), dtype)
    return tosa.cast(function(*wide), dtype)


def _select(t: Tensors, op: Select, result: ir.Value, condition: ir.Value, *branches: ir.Value) -> Held:
    is_flipped = t.wants_flipped(result)
    return Held(apply("select", t.get(condition), *(t.get(x, is_flipped) for x in branches)), is_flipped)


def _cast(t: Tensors, op: Cast, result: ir.Value, x: ir.Value) -> Tensor:
    dtype = narrowed(op.dtype)
    if is_float(x) and dtype.kind == "i":
        real = t.get(x)
        whole = apply("select", apply("greater", real, 0), apply("floor", real), apply("ceil", real))
        return tosa.cast(tosa.cast(whole, INT32), dtype)
    return tosa.cast(t.wide(x, True) if op.unsigned and dtype_of(x).kind == "i" else t.get(x), dtype)


def _rescale(t: Tensors, op: Rescale, result: ir.Value, accumulator: ir.Value, *rest: ir.Value) -> Tensor:
    x, view = tosa.cast(t.get(accumulator), FLOAT32), result.owner.opview
    for name, operands in (("mul", (view.scale, view.second_scale)), ("add", (view.bias, view.residual))):
        for operand in filter(None, operands):
            x = apply(name, x, tosa.cast(t.get(operand), FLOAT32))
    return tosa.cast(tosa.clip(x, op.low, op.high) if np.isfinite([op.low, op.high]).any() else x, op.dtype)


def _reduce(t: Tensors, op: Reduce, result: ir.Value, x: ir.Value) -> Tensor:
    name = {"add": "sum", "maximum": "max", "minimum": "min", "multiply": "product"}[op.function]
    wide = t.wide(x, op.unsigned)
    for axis in op.axes:
        shape = [1 if each == axis else size for each, size in enumerate(tosa.shape_of(wide))]
        wide = tosa.op(f"reduce_{name}", [wide], shape, tosa.dtype_of(wide), axis=tosa.axis_attribute(axis))
    return tosa.cast(wide, narrowed(dtype_of(result)))


def _scan(t: Tensors, op: Scan, result: ir.Value, x: ir.Value) -> Tensor:
    """Each round combines an element with the one twice as far back as in the round before."""
    if op.function not in _OF_NUMBERS:
        raise UnsupportedError(f"TOSA has no {op.function}")
    wide, size, axes = t.wide(x), x.type.shape[op.axis], range(x.type.rank)
    identity = identity_of(op.function, tosa.dtype_of(wide))
    for gap in (2**each for each in range((size - 1).bit_length())):
        low = [gap * (axis == op.axis) for axis in axes]
        earlier = tosa.pad(tosa.narrow(wide, op.axis, 0, size - gap), low, [0] * len(axes), identity)
        wide = _OF_NUMBERS[op.function](wide, earlier)
    return tosa.cast(wide, narrowed(dtype_of(result)))


CONVERTERS: dict[type, Converter] = {
    Cast: _cast,
    Elementwise: _elementwise,
    Reduce: _reduce,
    Rescale: _rescale,
    Scan: _scan,
    Select: _select,
    TopBit: lambda t, op, result, x: apply("sub", 31, apply("clz", apply("maximum", t.get(x), 1))),
}
