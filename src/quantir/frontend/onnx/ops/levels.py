"""Codes for the operators that simulate quantization in floats, with parameters that broadcast as in NumPy.

A converter that rounds in a way of its own does so with float ops, and hands the result to `as_codes`. That
changes no value, and gives the passes the codes for an integer contraction or a narrow weight.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from quantir.arithmetic import Scheme
from quantir.arithmetic.scheme import Precision
from quantir.arithmetic.storage import storage_for_range
from quantir.errors import ShapeError
from quantir.frontend.calls import Call, OnnxBuilder
from quantir.graph import Value
from quantir.graph.casts import cast, widened
from quantir.graph.quantization import dequantize, quantize

MOST_LEVELS = 2**16
"""Integer kernels take no wider codes, so a finer grid stays in floats."""


def operands(g: OnnxBuilder, call: Call, *positions: int) -> list[Value]:
    """The data, then the parameters at `positions`, in one float type and at rank 0 or the result's."""
    if not call[0].is_float:
        raise ShapeError(f"its input is {call[0].dtype.name}, but must be a float")
    x = widened(g, call[0])
    shape, (x, *given) = g.align([x, *(cast(g, call[i], x.dtype) for i in positions)])
    parameters = [g.reshape(p, []) if p.count == 1 else g.at_rank(p, len(shape)) for p in given]
    return [g.broadcast(x, shape), *parameters]


def integer_scheme(x: Value, low: int, high: int, zero_point_first: bool = False) -> Scheme:
    """The narrowest codes from `low` to `high`, computed in the precision of `x`."""
    precision: Precision = "float64" if x.dtype == np.float64 else "float32"
    storage = storage_for_range(low, high)
    return Scheme(storage, low, high, zero_point_first=zero_point_first, precision=precision)


def _blocks(x: Value, parameters: Sequence[Value]) -> list[int]:
    return [int(any(p.rank and p.shape[axis] != 1 for p in parameters)) for axis in range(x.rank)]


def _as_code(g: OnnxBuilder, zero_point: Value | None, scheme: Scheme) -> Value:
    """A constant zero point takes the codes' type if it is one of them."""
    storage = scheme.storage
    if zero_point is None or zero_point.read is None:
        return zero_point or g.constant(0, storage.dtype)
    known = zero_point.contents()
    is_code = np.array_equal(known, np.rint(known).clip(storage.min, storage.max))
    return g.constant(known, storage.dtype) if is_code else zero_point


def round_trip(g: OnnxBuilder, x: Value, scheme: Scheme, scale: Value, zero_point: Value | None) -> Value:
    """`x`, quantized and dequantized."""
    zero_point = _as_code(g, zero_point, scheme)
    parameters = scale, zero_point, scheme, _blocks(x, [scale, zero_point])
    return dequantize(g, quantize(g, x, *parameters), *parameters)


def as_codes(g: OnnxBuilder, rounded: Value, scheme: Scheme, scale: Value, zero_point: Value | None) -> Value:
    """`(clip(rounded) - zero_point) * scale`, for floats that are codes of the scheme or lie beyond them."""
    zero_point = _as_code(g, zero_point, scheme)
    codes = quantize(g, rounded, g.constant(1, scale.dtype), None, scheme)
    return dequantize(g, codes, scale, zero_point, scheme, _blocks(rounded, [scale, zero_point]))
