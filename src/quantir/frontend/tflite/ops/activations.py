"""Functions of one tensor. On codes each is a requantization, or a look-up in a table of all its results."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from quantir.arithmetic import Array
from quantir.frontend.tflite.model import Affine
from quantir.frontend.tflite.node import Converter, Node, Range, by_type, centred, clamped, to_result
from quantir.frontend.tflite.ops import tables
from quantir.graph import Builder, Value, fixed_point
from quantir.graph.casts import cast
from quantir.graph.movement import take

Formula = Callable[[Builder, Node, Value], Value]
"""A function of floats, which may read the op's options."""

_RECTIFIERS = {"RELU": (0, math.inf), "RELU6": (0, 6), "RELU_0_TO_1": (0, 1), "RELU_N1_TO_1": (-1, 1)}
_PLAIN = {name: name.lower() for name in ("CEIL", "COS", "FLOOR", "ROUND", "SIN")}
_PLAIN |= {"LOGICAL_NOT": "not", "NEG": "negative"}


def look_up(g: Builder, table: Array, places: Value) -> Value:
    """The entries at int32 places, which the caller knows to be within the table."""
    return take(g, g.constant(table), places, 0)


def _tabulated(results: Callable[[Array, Affine, Affine], Array], g: Builder, node: Node) -> Value:
    source, target = node.tensor(0).affine, node.result.affine
    codes = np.arange(256**source.dtype.itemsize).astype(source.dtype).astype(np.int64)
    table = results(codes, source, target).clip(*target.bounds).astype(target.dtype)
    if source.dtype.itemsize == target.dtype.itemsize == 1:
        return fixed_point.look_up(g, node[0], np.roll(table, 128))
    return look_up(g, table, cast(g, cast(g, node[0], f"u{source.dtype.itemsize}"), np.int32))


def _sampled(formula: Formula, g: Builder, node: Node) -> Value:
    def function(reals: Array) -> Array:
        folder = Builder(folds_all=True)
        return formula(folder, node, folder.constant(reals)).contents()

    return _tabulated(partial(tables.sampled, function), g, node)


def _of(formula: Formula, quantized: Converter | None = None) -> Converter:
    """Unless it has a converter for codes, those are mapped by the formula too."""
    return by_type(lambda g, node: formula(g, node, node[0]), quantized or partial(_sampled, formula))


def _function(name: str) -> Formula:
    return lambda g, node, x: g.map(name, x)


def _sigmoid(formula: Formula, g: Builder, node: Node) -> Value:
    if node[0].dtype == np.int16:
        return _tabulated(partial(tables.sigmoid16, node.op == "TANH"), g, node)
    return _sampled(formula, g, node)


def _logistic_in_steps(g: Builder, node: Node, x: Value) -> Value:
    """With each step rounded to float32, which now and then decides an entry of the table."""
    return 1 / (1 + g.map("exp", -x))


def _log_or_least(g: Builder, node: Node, x: Value) -> Value:
    codes = node.result.affine
    return g.where(x > 0, g.map("log", x), float((codes.bounds[0] - codes.zero_point) * codes.scale))


def _rectifier(limits: Range) -> Converter:
    return _of(
        lambda g, node, x: clamped(g, x, limits),
        lambda g, node: to_result(g, node, centred(g, node, 0), node.ratio(0), limits),
    )


def _leaky_relu(g: Builder, node: Node) -> Value:
    x, slope = centred(g, node, 0), node.ratio(0) * node.get("alpha", 0)
    return g.where(x >= 0, to_result(g, node, x, node.ratio(0)), to_result(g, node, x, slope))


CONVERTERS: dict[str, Converter] = {
    **{name: by_type(partial(lambda f, g, node: g.map(f, node[0]), f)) for name, f in _PLAIN.items()},
    **{name: _rectifier(limits) for name, limits in _RECTIFIERS.items()},
    "ABS": _of(_function("abs"), lambda g, node: to_result(g, node, abs(centred(g, node, 0)), node.ratio(0))),
    "ELU": _of(lambda g, node, x: g.where(x < 0, g.map("expm1", x), x)),
    "EXP": _of(_function("exp")),
    "GELU": _of(lambda g, node, x: g.map("gelu_tanh" if node.get("approximate") else "gelu", x)),
    "HARD_SWISH": _of(lambda g, node, x: x * g.clip(x + 3, 0, 6) / 6, partial(_tabulated, tables.hard_swish)),
    "LEAKY_RELU": _of(lambda g, node, x: g.where(x > 0, x, x * node.get("alpha", 0)), _leaky_relu),
    "LOG": _of(_function("log"), partial(_sampled, _log_or_least)),
    "LOGISTIC": _of(_function("sigmoid"), partial(_sigmoid, _logistic_in_steps)),
    "SIGN": by_type(
        lambda g, node: cast(g, node[0] > 0, node[0].dtype) - cast(g, node[0] < 0, node[0].dtype)
    ),
    "SQRT": _of(_function("sqrt"), partial(_tabulated, tables.square_root)),
    "SQUARE": by_type(lambda g, node: node[0] * node[0]),
    "TANH": _of(_function("tanh"), partial(_sigmoid, _function("tanh"))),
}
