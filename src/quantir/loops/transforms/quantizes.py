"""Finding the last steps of a quantize, for a back end to spell more cheaply.

fptosi(clamp(roundeven(scaled) + zero_point, low, high))

One with no zero point may also send NaN to 0, which is the same as doing so to `scaled`.
"""

from __future__ import annotations

from typing import NamedTuple

from quantir.loops.expr import F32, I8, I16, I32, Const, Expr, Op, apply, const, is_const, select
from quantir.loops.ranges import Range, value_range
from quantir.loops.transforms.division import without_division


class Quantize(NamedTuple):
    """`zero_point` is an i32 of about 16 bits at most, as are the ends of `codes`. NaN gives the low end."""

    scaled: Expr
    zero_point: Expr
    codes: Range

    def without_division(self) -> Expr:
        """What gives the same codes as `scaled`, for a target with a fused multiply-add."""
        low, high = value_range(self.zero_point)
        return without_division(self.scaled, max(self.codes.high - low, high - self.codes.low))


def match_quantize(expr: Expr) -> Quantize | None:
    if (
        not isinstance(expr, Op)
        or expr.name != "arith.fptosi"
        or (expr.dtype, expr.operands[0].dtype) != (I32, F32)
    ):
        return None
    match expr.operands[0]:
        case Op(name="arith.select", operands=(Op(predicate="uno") as test, zero, clamped)):
            found = _match_clamp(clamped)
            if not found or not is_const(zero, 0) or not is_const(found.zero_point, 0):
                return None
            x = found.scaled
            if set(test.operands) != {apply("math.roundeven", x)} or not found.codes.covers(Range(0, 0)):
                return None
            return found._replace(scaled=select(x.compare("uno", x), zero, x))
    return _match_clamp(expr.operands[0])


def _match_clamp(expr: Expr) -> Quantize | None:
    upper = _bounded(expr, "olt")
    lower = upper and _bounded(upper[0], "ogt")
    if not upper or not lower or lower[1] > upper[1]:
        return None
    codes = Range(lower[1], upper[1])
    match lower[0]:
        case Op(name="math.roundeven", operands=(x,)):
            return Quantize(x, const(0, I32), codes)
        case Op(name="arith.addf", operands=(Op(name="math.roundeven", operands=(x,)), addend)):
            zero_point = _small_integer(addend)
            return Quantize(x, zero_point, codes) if zero_point else None
    return None


def _bounded(expr: Expr, predicate: str) -> tuple[Expr, int] | None:
    """`x` and `bound`, if `expr` is `x <predicate> bound ? x : bound`."""
    match expr:
        case Op(name="arith.select", operands=(Op(name="arith.cmpf") as test, x, Const() as bound)):
            if test.operands == (x, bound) and test.predicate == predicate and _small_integer(bound):
                return x, int(bound.value)
    return None


def _small_integer(expr: Expr) -> Expr | None:
    """A float as an i32, if it is known to be a whole number of about 16 bits at most."""
    match expr:
        case Const(value=value) if abs(value) <= 2**16 and value == int(value):
            return const(value, I32)
        case Op(name="arith.sitofp" | "arith.uitofp", operands=(x,)) if x.dtype in (I8, I16):
            return x.cast("extsi" if expr.name == "arith.sitofp" else "extui", I32)
    return None
