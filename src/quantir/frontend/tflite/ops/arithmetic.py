"""Ops that work on two tensors element by element, and changes of type and of scale."""

from __future__ import annotations

import functools
import operator
from functools import partial

import numpy as np

from quantir.arithmetic import Scheme
from quantir.errors import InvalidModelError
from quantir.frontend.calls import OnnxBuilder
from quantir.frontend.tflite.model import Tensor
from quantir.frontend.tflite.node import Converter, Node, activated, by_type, centred, to_result
from quantir.frontend.tflite.ops.normalization import quotient
from quantir.graph import Builder, Value
from quantir.graph.casts import cast
from quantir.graph.fixed_point import requantize
from quantir.graph.fourier import Complex
from quantir.graph.movement import along, broadcast_onto, take
from quantir.graph.quantization import dequantize, quantize

_COMPARISONS = ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]
_PLAIN = {
    "ATAN2": "atan2",
    "BITWISE_XOR": "xor",
    "FLOOR_MOD": "modulo",
    "LOGICAL_AND": "and",
    "LOGICAL_OR": "or",
    "RIGHT_SHIFT": "shift_right",
}


def _binary(function: str, g: Builder, node: Node) -> Value:
    node.ignore("potScaleInt16")
    return activated(g, node, g.map(function, node[0], node[1]))


def _on_one_scale(g: Builder, node: Node, headroom: int) -> tuple[list[Value], float]:
    """Both inputs as int32 multiples of one step, and that step."""
    twice_largest = 2 * max(node.scale(0), node.scale(1))
    terms = [requantize(g, centred(g, node, i) * 2**headroom, node.scale(i) / twice_largest) for i in (0, 1)]
    return terms, twice_largest / 2**headroom


def _sum(function: str, g: Builder, node: Node) -> Value:
    is_wide = node[0].dtype == np.int16
    exponents = np.log2([node.scale(0), node.scale(1), float(node.result.affine.scale)])
    if node.get("potScaleInt16") and is_wide and (abs(exponents - exponents.round()) < 1e-3).all():
        # Scales that are powers of two only call for a shift.
        shifts = exponents.round().astype(int)[:2] - round(exponents[2])
        terms = [_shifted(g, centred(g, node, i), int(shifts[i])) for i in (0, 1)]
        return to_result(g, node, g.map(function, *terms), 1.0, node.activation())
    terms, step = _on_one_scale(g, node, 15 if is_wide else 20)
    return to_result(
        g, node, g.map(function, *terms), step / float(node.result.affine.scale), node.activation()
    )


def _shifted(g: Builder, x: Value, shift: int) -> Value:
    """Doubling first makes the product with the multiplier, which is a half, exact."""
    return requantize(g, x * 2, 2.0 ** (shift - 1))


def _product(g: Builder, node: Node) -> Value:
    return to_result(g, node, centred(g, node, 0) * centred(g, node, 1), node.ratio(0, 1), node.activation())


def _squared_difference(g: Builder, node: Node) -> Value:
    (a, b), step = _on_one_scale(g, node, 7 if node[0].dtype.itemsize == 1 else 0)
    return to_result(g, node, _square(a - b), step * step / float(node.result.affine.scale))


def _square(x: Value) -> Value:
    return x * x


def _compare(function: str, g: Builder, node: Node) -> Value:
    if not node.is_quantized:
        return g.map(function, node[0], node[1])
    return g.map(function, *(requantize(g, centred(g, node, i) * 256, node.scale(i)) for i in (0, 1)))


def _floor_divide(g: Builder, node: Node) -> Value:
    a, b = node[0], node[1]
    return g.map("floor", a / b) if a.is_float else (a - a % b) / b


def _select(g: Builder, node: Node) -> Value:
    """The first version of this op takes a vector of conditions to be one for each row."""
    condition, x = node[0], node[1]
    by_row = node.op == "SELECT" and condition.rank == 1 < x.rank
    return g.where(along(g, condition, 0, x.rank) if by_row else condition, x, node[2])


def _prelu(g: Builder, node: Node) -> Value:
    x = centred(g, node, 0)
    sloped = x * broadcast_onto(g, centred(g, node, 1), x.shape)
    negative = to_result(g, node, sloped, node.ratio(0, 1))
    return g.where(x >= 0, to_result(g, node, x, node.ratio(0)), negative)


def _parameters(g: Builder, tensor: Tensor, rank: int) -> tuple[Value, Value, Scheme, list[int]]:
    """What `quantize` and `dequantize` take after their input."""
    scale, zero_point = map(g.constant, tensor.parameters(tensor.axis))
    if scale.rank:
        scale, zero_point = (along(g, each, tensor.axis, rank) for each in (scale, zero_point))
    block = [int(scale.rank > 0 and axis == tensor.axis) for axis in range(rank)]
    return scale, zero_point, Scheme(tensor.dtype.name, rounding="half_away"), block


def _quantize(g: Builder, node: Node) -> Value:
    if (x := node[0]).is_float:
        return quantize(g, x, *_parameters(g, node.result, x.rank))
    return to_result(g, node, centred(g, node, 0), node.ratio(0))


def dequantized(g: Builder, node: Node, index: int = 0) -> Value:
    """An input as float32, whatever it is stored as."""
    x = node[index]
    return (
        cast(g, x, np.float32)
        if x.is_float
        else dequantize(g, x, *_parameters(g, node.tensor(index), x.rank))
    )


def _embedding(g: Builder, node: Node) -> Value:
    """Only the rows that are looked up are dequantized."""
    rows = take(g, node[1], node[0], 0)
    if rows.dtype == node.result.dtype:
        return rows
    scales, zero_points = node.tensor(1).parameters(0)
    if zero_points.any():
        raise InvalidModelError("its table has a zero point, but must be symmetric")
    steps = (
        along(g, take(g, g.constant(scales), node[0], 0), 0, rows.rank) if scales.ndim else g.constant(scales)
    )
    return cast(g, cast(g, rows, np.int8), np.float32) * steps


def _cast(g: Builder, node: Node) -> Value:
    node.ignore("inDataType", "outDataType")  # The tensors say them.
    x = node.operand(0)
    return cast(g, x.real if isinstance(x, Complex) else node[0], node.result.dtype)


def _power(g: OnnxBuilder, node: Node) -> Value:
    return g.op("Pow", node[0], node[1])


CONVERTERS: dict[str, Converter] = {
    **{name: by_type(partial(_binary, function)) for name, function in _PLAIN.items()},
    **{function.upper(): partial(_compare, function) for function in _COMPARISONS},
    "ADD": by_type(partial(_binary, "add"), partial(_sum, "add")),
    "ADD_N": by_type(
        lambda g, node: functools.reduce(operator.add, (node[i] for i in range(len(node.inputs))))
    ),
    "CAST": _cast,
    "DENSIFY": lambda g, node: node[0],  # The reader has done it.
    "DEQUANTIZE": dequantized,
    "DIV": by_type(partial(_binary, "divide"), quotient),
    "EMBEDDING_LOOKUP": _embedding,
    "FLOOR_DIV": by_type(_floor_divide),
    "MAXIMUM": partial(_binary, "maximum"),
    "MINIMUM": partial(_binary, "minimum"),
    "MUL": by_type(partial(_binary, "multiply"), _product),
    "POW": by_type(_power),
    "PRELU": by_type(lambda g, node: g.where(node[0] >= 0, node[0], node[0] * node[1]), _prelu),
    "QUANTIZE": _quantize,
    "SELECT": _select,
    "SELECT_V2": _select,
    "SQUARED_DIFFERENCE": by_type(lambda g, node: _square(node[0] - node[1]), _squared_difference),
    "SUB": by_type(partial(_binary, "subtract"), partial(_sum, "subtract")),
}
