"""The values that an expression can take, which decide how narrow its operands may be stored."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from quantir.loops.expr import BOOL, Const, DType, Expr, Guard, Op
from quantir.loops.tensors import Constant, Load


class Range(NamedTuple):
    low: int
    high: int

    @staticmethod
    def of(dtype: DType | type[np.integer]) -> Range:
        return Range(-1, 1) if dtype == BOOL else Range(int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)

    def covers(self, other: Range) -> bool:
        return self.low <= other.low and other.high <= self.high


def value_range(expr: Expr, depth: int = 8) -> Range:
    """Bounds on `expr` read as signed, found by looking `depth` ops deep."""
    whole = Range.of(expr.dtype)
    found = _range(expr, depth - 1) if depth and expr.dtype != BOOL else None
    return found if found and whole.covers(found) else whole


def _range(expr: Expr, depth: int) -> Range | None:
    match expr:
        case Const():
            return Range(int(expr.value), int(expr.value))
        case Load(tensor=Constant() as tensor) if tensor.data.size:
            return Range(*tensor.extremes)
        case Guard() | Op(name="arith.select"):
            a, b = (value_range(side, depth) for side in expr.parts[1:] if isinstance(side, Expr))
            return Range(min(a.low, b.low), max(a.high, b.high))
        case Op(name="arith.extsi" | "arith.trunci", operands=(x,)):
            return value_range(x, depth)
        case Op(name="arith.extui", operands=(x,)):
            signed = value_range(x, depth)
            return signed if signed.low >= 0 else Range(0, 2 ** (8 * x.dtype.itemsize) - 1)
        case Op(name="arith.addi", operands=(x, y)):
            a, b = value_range(x, depth), value_range(y, depth)
            return Range(a.low + b.low, a.high + b.high)
        case Op(name="arith.subi", operands=(x, y)):
            a, b = value_range(x, depth), value_range(y, depth)
            return Range(a.low - b.high, a.high - b.low)
    return None


def float_magnitude(expr: Expr, depth: int = 8) -> float:
    """A bound on `abs(expr)`, up to rounding. It is infinite or NaN unless `expr` is known to be a number."""
    match expr:
        case Const(value=values) | Load(tensor=Constant(data=values)):
            return float(np.abs(values).max(initial=0))
        case Op(name="arith.sitofp", operands=(x,)):
            return value_range(x).magnitude
        case Op(
            name="arith.divf", operands=(x, Const(value=values) | Load(tensor=Constant(data=values)))
        ) if depth:
            least = float(np.abs(values).min(initial=math.inf))
            return float_magnitude(x, depth - 1) / least if least else math.inf
        case Op(name="arith.addf" | "arith.subf" | "arith.mulf" | "arith.maximumf" | "arith.minimumf") if (
            depth
        ):
            a, b = (float_magnitude(x, depth - 1) for x in expr.operands)
            bound = a * b if expr.name == "arith.mulf" else a + b
            return bound if bound < 2**100 else math.inf
    return math.inf
