"""Bounds on the elements of a tensor, proved from the few ops that lead up to it."""

from __future__ import annotations

import math

import numpy as np
from torch_mlir import ir

from quantir import arithmetic, dialects
from quantir.ir.traversal import producer
from quantir.ir.types import dtype_of, shape_of
from quantir.passes.analysis import parameters
from quantir.passes.analysis.clamps import as_clamp
from quantir.passes.analysis.movement import unmoved
from quantir.passes.analysis.quantized import Quantized
from quantir.passes.analysis.structured import Structured, Term

_DEPTH = 8
"""How many ops back the proof looks, which keeps a pass linear in the depth of the model."""

_KEEP_WHOLE_BOUNDS = ("arith.fptosi", "arith.extsi", "arith.extf", "math.roundeven", "math.round")


def integer_range(value: ir.Value) -> tuple[int, int]:
    """The least and greatest element that a tensor of signed integers may hold.

    A zero point that is chosen at run time is clamped to the codes' range and then cast to a wide type.
    """
    limits = np.iinfo(dtype_of(value))
    low, high = _interval(value, _DEPTH)
    return int(max(low, limits.min)), int(min(high, limits.max))


def _interval(value: ir.Value, depth: int) -> tuple[float, float]:
    """Bounds on the elements other than NaN, whose conversion to an integer is undefined."""
    op = producer(unmoved(value)) if depth else None
    if (clamp := as_clamp(op)) is not None:
        low, high = _interval(clamp.source, depth - 1)
        ends = [min(max(end, clamp.low), clamp.high) for end in (low, high)]
        ends += [] if clamp.keeps_nan else [clamp.of_nan]
        return min(ends), max(ends)
    structured = Structured.of(op)
    step = None if structured is None else producer(structured.yielded[0], *_KEEP_WHOLE_BOUNDS)
    term = None if structured is None or step is None else structured.element(step.operands[0])
    if term is None or term.cast:
        return -math.inf, math.inf
    low, high = _interval(term.value, depth - 1)
    return (math.floor(low), math.ceil(high)) if -(2**24) < low <= high < 2**24 else (-math.inf, math.inf)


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
    op = producer(value)
    if isinstance(op, dialects.RescaleOp):
        total = 2.0 ** (8 * dtype_of(op.accumulator).itemsize)
        total *= math.prod(max(_bound(scale, depth), 1) for scale in op.scales)
        return total + sum(_bound(addend, depth) for addend in (op.bias, op.residual) if addend is not None)
    if isinstance(op, dialects.MatmulOp | dialects.ConvOp):
        lhs, rhs = op.operands
        summed = shape_of(lhs)[-1:] if isinstance(op, dialects.MatmulOp) else shape_of(rhs)[1:]
        return math.prod(size or math.inf for size in summed) * _bound(lhs, depth) * _bound(rhs, depth)
    if (clamp := as_clamp(op)) is not None:
        ends = [abs(end) for end in (clamp.low, clamp.high) if math.isfinite(end)]
        return max([_bound(clamp.source, depth), *ends])
    structured = Structured.of(op)
    if structured is None or (binary := structured.binary()) is None:
        return math.inf
    name, *terms = binary
    if name not in ("arith.addf", "arith.subf", "arith.mulf"):
        return math.inf
    if any(isinstance(term, Term) and term.cast for term in terms):
        return math.inf
    left, right = (
        _bound(term.value, depth) if isinstance(term, Term) else _magnitude(term) for term in terms
    )
    return left * right if name == "arith.mulf" else left + right
