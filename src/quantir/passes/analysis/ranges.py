"""Bounds on the elements of a tensor, proved from the few ops that lead up to it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from torch_mlir import ir

from quantir import arithmetic
from quantir.dialects import made_by
from quantir.graph.contractions import Conv, Matmul
from quantir.graph.elementwise import Cast, Elementwise
from quantir.ir.traversal import producer
from quantir.ir.types import dtype_of, is_float, shape_of
from quantir.passes.analysis import parameters
from quantir.passes.analysis.movement import unmoved
from quantir.passes.analysis.quantized import Quantized
from quantir.passes.analysis.spellings import call_of, extreme, number_in

_DEPTH = 8
"""How many ops back the proof looks, which keeps a pass linear in the depth of the model."""


@dataclass(frozen=True)
class Clamp:
    """`min(max(source, low), high)`, up to the sign of a zero. NaN passes through."""

    source: ir.Value
    low: float
    high: float

    @staticmethod
    def of(value: ir.Value) -> Clamp | None:
        """The maximum or minimum of floats and one number, such as a ReLU."""
        function, operands = extreme(value)
        if function not in ("maximum", "minimum") or not is_float(value):
            return None
        for source, other in [operands] if call_of(value)[0] == "where" else [operands, operands[::-1]]:
            bound = number_in(other)
            if bound is not None and source.type == value.type and not math.isnan(bound):
                return Clamp(source, *((bound, math.inf) if function == "maximum" else (-math.inf, bound)))
        return None

    def limited(self, low: float, high: float) -> tuple[float, float]:
        """Bounds on the result, from those on the source."""
        return min(max(low, self.low), self.high), min(max(high, self.low), self.high)


def integer_range(value: ir.Value) -> tuple[int, int]:
    """The least and greatest element that a tensor of signed integers may hold.

    A zero point that is chosen at run time is clamped to the codes' range and then cast to a wide type.
    """
    limits = np.iinfo(dtype_of(value))
    low, high = _interval(value, _DEPTH)
    return int(max(low, limits.min)), int(min(high, limits.max))


def _interval(value: ir.Value, depth: int) -> tuple[float, float]:
    """Bounds on the elements other than NaN, whose conversion to an integer is undefined."""
    value = unmoved(value)
    if depth and (clamp := Clamp.of(value)) is not None:
        return clamp.limited(*_interval(clamp.source, depth - 1))
    op, operands = made_by(value, Cast, Elementwise)
    is_exact = isinstance(op, Cast) and not op.unsigned and op.dtype.itemsize >= 4
    if depth and (is_exact or op == Elementwise("round")):
        low, high = _interval(operands[0], depth - 1)
        if -(2**24) < low <= high < 2**24:
            return math.floor(low), math.ceil(high)
    return -math.inf, math.inf


def is_finite(value: ir.Value) -> bool:
    """Whether a float tensor is known to hold no NaN or infinity."""
    return _bound(value, _DEPTH) < math.inf


def _bound(value: ir.Value, depth: int) -> float:
    """A bound on the magnitude of every element, or infinity."""
    bound = _derive_bound(unmoved(value), depth - 1) if depth else math.inf
    largest = 65504 if dtype_of(value).itemsize == 2 else float(np.finfo(np.float32).max)
    return bound if 2 * bound < largest else math.inf


def _magnitude(array: arithmetic.Array) -> float:
    return float(np.abs(array.astype(np.float64)).max(initial=0))


def _derive_bound(value: ir.Value, depth: int) -> float:
    if isinstance(known := parameters.parameter(value), np.ndarray):
        return _magnitude(known)
    if (quantized := Quantized.of(value)) is not None:
        scheme = quantized.scheme
        if quantized.known is None or scheme.storage.is_float:
            return math.inf
        scale, zero_point = quantized.known
        return (2.0**scheme.storage.bits + _magnitude(zero_point)) * _magnitude(
            arithmetic.step_size(scale, scheme)
        )
    if (op := producer(value, "quantir.rescale")) is not None:
        total = 2.0 ** (8 * dtype_of(op.accumulator).itemsize)
        total *= math.prod(max(_bound(x, depth), 1) for x in (op.scale, op.second_scale) if x is not None)
        return total + sum(_bound(addend, depth) for addend in (op.bias, op.residual) if addend is not None)
    contraction, operands = made_by(value, Matmul, Conv)
    if contraction is not None:
        lhs, rhs = operands
        summed = shape_of(lhs)[-1:] if isinstance(contraction, Matmul) else shape_of(rhs)[1:]
        return math.prod(size or math.inf for size in summed) * _bound(lhs, depth) * _bound(rhs, depth)
    if (clamp := Clamp.of(value)) is not None:
        ends = [abs(end) for end in (clamp.low, clamp.high) if math.isfinite(end)]
        return max([_bound(clamp.source, depth), *ends])
    function, operands = made_by(value, Elementwise)
    if function is None or function.function not in ("add", "subtract", "multiply"):
        return math.inf
    left, right = (_bound(operand, depth) for operand in operands)
    return left * right if function.function == "multiply" else left + right
