"""Proving that a float tensor holds whole numbers from a small range, which makes it a tensor of codes."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from torch_mlir import ir

from quantir.arithmetic.functions import kind_of
from quantir.dialects import made_by
from quantir.graph.elementwise import Elementwise
from quantir.graph.op import DType, fold
from quantir.graph.reductions import Reduce
from quantir.ir.traversal import producer
from quantir.ir.types import Shape, dtype_of, is_float, shape_of
from quantir.passes.analysis.movement import RESHAPES, evaluated, unmoved
from quantir.passes.analysis.spellings import (
    ROUNDINGS,
    call_of,
    extreme,
    is_sign,
    number_in,
    operands_of,
    uncast,
    without_estimator,
)

_KEEP_WHOLE = ("add", "subtract", "multiply", "maximum", "minimum", "negative", "abs", "where", "cast")
_MONOTONIC = (*ROUNDINGS, "add", "subtract", "multiply", "divide", "maximum", "minimum", "negative", "tanh")
"""These take their extremes where their operands do, if no divisor is zero."""

_DEPTH = 16
"""How many ops back a proof looks."""


@dataclass(frozen=True)
class Interval:
    """Bounds on the elements other than NaN, and whether all of those are whole numbers."""

    low: float = -math.inf
    high: float = math.inf
    is_whole: bool = False

    def within(self, low: float, high: float) -> bool:
        return low <= self.low and self.high <= high


def origins(value: ir.Value) -> set[str]:
    """What could make `value` whole: "rounding" and "comparison". This is cheap, and proves nothing."""
    found, frontier = set(), {value}
    for _ in range(_DEPTH):
        calls, frontier = [call_of(unmoved(x)) for x in frontier], set()
        for function, operands in calls:
            if function in ROUNDINGS:
                found.add("rounding")
            elif function.startswith(("greater", "less")):
                found.add("comparison")
            elif function in _KEEP_WHOLE:
                frontier.update(x for x in operands if not is_codes(x))
    return found


def is_rounded(value: ir.Value) -> bool:
    return "rounding" in origins(value) and interval(value).is_whole


def is_codes(value: ir.Value) -> bool:
    """Whether it holds integers that a kernel takes as they are."""
    return dtype_of(value).name in ("int8", "int16")


def interval(value: ir.Value) -> Interval:
    """A constant is computed, and has no bounds if it holds a NaN. Estimators are seen through."""
    varying: set[ir.Value] = set()

    @cache
    def of(value: ir.Value, depth: int) -> Interval:
        value = without_estimator(value)
        if dtype_of(value).kind != "b" and (array := evaluated(value, varying)) is not None:
            array = array.astype(np.float32) if array.itemsize < 4 else array
            if not array.size or np.isnan(low := array.min()):
                return Interval()
            return Interval(float(low), float(array.max()), bool((array == np.rint(array)).all()))
        if (source := unmoved(value)) != value:
            return of(source, depth)
        function, operands = extreme(value) if depth else ("", [])
        if dtype_of(value).kind == "b":
            return Interval(0, 1, True)
        parts = [of(operand, depth - 1) for operand in operands]
        if is_float(value):
            return _of_floats(uncast(value), function, operands, parts)
        return _of_integers(uncast(value), function, parts)

    return of(value, _DEPTH)


def _of_floats(value: ir.Value, function: str, operands: list[ir.Value], parts: list[Interval]) -> Interval:
    parts, dtype = parts[function == "where" :], dtype_of(value)
    is_whole = function in ROUNDINGS or (function in _KEEP_WHOLE and all(part.is_whole for part in parts))
    if is_sign(value):
        return Interval(-1, 1, True)
    if function == "where":
        return Interval(min(part.low for part in parts), max(part.high for part in parts), is_whole)
    if function in ("abs", "sigmoid"):
        return Interval(0, max(-parts[0].low, parts[0].high) if function == "abs" else 1, is_whole)
    if (peak := _normalized_peak(function, operands)) is not None:
        return Interval(-peak, peak)
    if function == "cast":
        if kind_of(dtype_of(operands[0])) == "i" and value.owner.opview.unsigned and parts[0].low < 0:
            return Interval(is_whole=True)
        with np.errstate(over="ignore"):
            low, high = np.array([parts[0].low, parts[0].high]).astype(dtype)
        return Interval(float(low), float(high), is_whole)
    if function not in _MONOTONIC or (function == "divide" and parts[1].low <= 0 <= parts[1].high):
        return Interval()
    return _at_corners(function, parts, dtype, is_whole)


def _of_integers(value: ir.Value, function: str, parts: list[Interval]) -> Interval:
    """As signed numbers. Only what cannot wrap is followed."""
    limits, found = np.iinfo(dtype_of(value)), Interval()
    if function in _KEEP_WHOLE and function != "where" and not value.owner.opview.unsigned:
        if function == "cast":
            found = parts[0]
        elif function in _MONOTONIC:
            found = _at_corners(function, parts, np.dtype(np.float64), True)
    fits = found.is_whole and found.within(limits.min, limits.max)
    return found if fits else Interval(limits.min, limits.max, True)


def _at_corners(function: str, parts: list[Interval], dtype: DType, is_whole: bool) -> Interval:
    """The op itself rounds its results at the corners, so these are its extremes to the last bit."""
    corners = np.array(list(itertools.product(*((part.low, part.high) for part in parts)))).T.astype(dtype)
    results = fold(Elementwise(function), list(corners), dtype).astype(np.float64)
    if np.isnan(results).any():
        return Interval(is_whole=is_whole)
    return Interval(float(results.min()), float(results.max()), is_whole)


def _normalized_peak(function: str, operands: list[ir.Value]) -> float | None:
    """A bound on `x / (amax / limit)` or `x * (limit / amax)`, where `amax` is the abs-max of `x`.

    It takes the scale for a normal number, which a half float may well not be.
    """
    orders = {"divide": [operands], "multiply": [operands, operands[::-1]]}.get(function, [])
    for x, scale in orders:
        factor, is_inverse = _against_peak(scale, x, shape_of(scale), _DEPTH) or (0, False)
        if factor and is_inverse == (function == "multiply") and dtype_of(x).itemsize >= 4:
            slack = 1 + _DEPTH * float(np.finfo(dtype_of(x)).eps)  # For the rounding of each step.
            return slack * (factor if is_inverse else 1 / factor)
    return None


def _against_peak(scale: ir.Value, x: ir.Value, shape: Shape, depth: int) -> tuple[float, bool] | None:
    """`(f, False)` if `scale >= f * |x|`, and `(f, True)` if `0 <= scale <= f / |x|`, in the given shape."""
    scale = _unreshaped(scale)
    reduce, reduced = made_by(scale, Reduce)
    if reduce is not None:
        source = next(iter(operands_of(_unreshaped(reduced[0]), "abs")), None)
        if reduce.function != "maximum" or source is None or _unreshaped(source) != _unreshaped(x):
            return None
        kept = tuple(1 if axis in reduce.axes else size for axis, size in enumerate(shape_of(reduced[0])))
        is_aligned = set(kept) <= {1} or (kept == shape and operands_of(reduced[0], "abs") == [x])
        return (1, False) if is_aligned else None
    function, operands = call_of(scale)
    if len(operands) != 2 or not depth:
        return None
    is_swapped = number_in(operands[0]) is not None
    inner, number = operands[is_swapped], number_in(operands[not is_swapped])
    if number is None or not 0 < number < math.inf:
        return None
    if (found := _against_peak(inner, x, shape, depth - 1)) is None:
        return None
    factor, is_inverse = found
    if function == "divide" and is_swapped:
        return number / factor, not is_inverse
    if function in ("multiply", "divide"):
        return factor * number if function == "multiply" else factor / number, is_inverse
    return found if function in (("minimum",) if is_inverse else ("maximum", "add")) else None


def _unreshaped(value: ir.Value) -> ir.Value:
    return value if (op := producer(value, *RESHAPES)) is None else _unreshaped(op.operands[0])
