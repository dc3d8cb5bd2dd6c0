"""Multiplying where a quantize divides by a constant scale, once that is proved to give the same codes.

    x / scale    ->    fma(x, high, x * low)        where high + low is 1 / scale to 48 bits

Both sides, and so their codes, never fall as `x` rises. So they agree on every float32 if they agree round
each step from one code to the next, which takes a few thousand evaluations to check.
"""

from __future__ import annotations

import functools

import numpy as np

from quantir.loops.expr import F32, F64, I32, Const, Expr, Op, apply, const
from quantir.loops.index import ONE
from quantir.loops.tensors import Constant, Load

_WIDEST = 256
"""How far from the zero point the codes are checked."""

_NEIGHBOURS = np.arange(-3, 4, dtype=I32)


def without_division(scaled: Expr, reach: int) -> Expr:
    """An expression that rounds as `scaled` does, wherever that is within `reach` of zero."""
    match scaled:
        case Op(name="arith.divf", operands=(x, Const(value=scale))) if reach < _WIDEST:
            if parts := _reciprocal(float(scale)):
                return _multiply(x, [const(part, F32) for part in parts])
        case Op(name="arith.divf", operands=(x, Load(tensor=Constant() as table))) if reach < _WIDEST:
            # The parts stay in memory, so that layers that differ only in their scales share a kernel.
            if table.size is ONE and (parts := _reciprocal(table.data.item())):
                stored = Constant(np.array(parts, F32))
                return _multiply(x, [stored[(number,)] for number in range(len(parts))])
    return scaled


def _multiply(x: Expr, parts: list[Expr]) -> Expr:
    return x * parts[0] if len(parts) == 1 else apply("math.fma", x, parts[0], x * parts[1])


@functools.lru_cache(maxsize=1024)
def _reciprocal(scale: float) -> tuple[float, ...]:
    """One positive part or two, or none if no proof is found."""
    if not 2.0**-60 < scale < 2.0**60:
        return ()
    high = np.float32(1 / scale)
    if float(high) * scale == 1:
        return (float(high),)
    high = np.nextafter(high, np.float32(0)) if float(high) > 1 / scale else high
    low = np.float32(1 / scale - float(high))
    steps = ((np.arange(-_WIDEST, _WIDEST) + 0.5) * scale).astype(F32)
    x = (steps.view(I32)[:, None] + _NEIGHBOURS).view(F32)
    codes = np.rint(x / np.float32(scale))
    # The product is exact in float64 but the sum is rounded, so the true one lies between its neighbours.
    fused = x.astype(F64) * float(high) + x * low
    agree = (
        np.array_equal(np.rint(np.nextafter(fused, end).astype(F32)), codes) for end in (-np.inf, np.inf)
    )
    return (float(high), float(low)) if low > 0 and all(agree) and (codes[:, 0] != codes[:, -1]).all() else ()
