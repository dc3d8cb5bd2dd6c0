"""Recognising ReLU, hardtanh and clip, however their comparisons are spelled."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from torch_mlir import ir

from quantir.arithmetic import Array
from quantir.ir import scalar_ops
from quantir.ir.traversal import name_of, producer
from quantir.ir.types import dtype_of, is_float, shape_of
from quantir.passes.analysis.structured import Structured, predicate_of

_CHOICES = (
    "arith.cmpf",
    "arith.select",
    "arith.maximumf",
    "arith.minimumf",
    "arith.maxnumf",
    "arith.minnumf",
)


@dataclass(frozen=True)
class Clamp:
    """`min(max(source, low), high)`, up to the sign of a zero. Some spellings turn NaN into a bound."""

    source: ir.Value
    low: float
    high: float
    of_nan: float

    @property
    def keeps_nan(self) -> bool:
        return math.isnan(self.of_nan)


def as_clamp(op: ir.OpView | None) -> Clamp | None:
    """The clamp that an elementwise op computes, if it is one.

    A body that only compares its input with constants and picks among them is either the identity or
    constant between neighbouring constants. So trying each, and two points on either side of it, is a proof.
    """
    if op is None or name_of(op) != "linalg.generic" or len(op.results) != 1 or not is_float(op.result):
        return None
    *_, terminator = op.regions[0].blocks[0].operations
    if producer(terminator.operands[0], *_CHOICES) is None:
        return None
    structured = Structured.of(op)
    if structured is None or not structured.is_elementwise or structured.has_checks:
        return None
    choices = [statement for statement in structured.statements if name_of(statement) in _CHOICES]
    leaves = {operand for choice in choices for operand in choice.operands} - {c.result for c in choices}
    known = {leaf: value for leaf in leaves if (value := structured.constant(leaf)) is not None}
    unknown = list(leaves - known.keys())
    term = structured.element(unknown[0]) if len(unknown) == 1 else None
    if term is None or term.cast or term.value.type != op.result.type or not term.spans(shape_of(op.result)):
        return None

    probes = _around(np.array([*known.values(), -np.inf, np.inf], dtype_of(op.result)))
    known[unknown[0]] = np.append(probes, probes.dtype.type("nan"))
    for choice in choices:
        operands = [known[operand] for operand in choice.operands]
        known[choice.result] = scalar_ops.evaluate(
            name_of(choice), operands, dtype_of(choice.result), predicate_of(choice)
        )
    results = np.broadcast_to(known[structured.yielded[0]], probes.size + 1).astype(np.float64)
    low, high = float(results[0]), float(results[-2])
    if not low <= high or not np.array_equal(results[:-1], np.clip(probes.astype(np.float64), low, high)):
        return None
    return Clamp(term.value, low, high, of_nan=float(results[-1]))


@np.errstate(all="ignore")
def _around(points: Array) -> Array:
    """The points and their two nearest neighbours on each side, in order."""
    up, down = points.dtype.type("inf"), points.dtype.type("-inf")
    for _ in range(2):
        points = np.concatenate([points, np.nextafter(points, up), np.nextafter(points, down)])
    return np.unique(points[~np.isnan(points)].astype(np.float64)).astype(points.dtype)
