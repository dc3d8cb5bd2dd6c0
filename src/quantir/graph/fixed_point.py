"""The ops of fixed-point arithmetic: requantizing, tables, and the place of an integer's top bit."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from quantir.arithmetic import Array, fixed_point
from quantir.arithmetic.fixed_point import Rounding
from quantir.errors import ShapeError, UnsupportedError
from quantir.graph.builder import Builder
from quantir.graph.casts import cast
from quantir.graph.composites import Composite
from quantir.graph.movement import broadcast_onto, take, unsqueeze
from quantir.graph.op import SMALL, DType, Op, Type, Value
from quantir.graph.reductions import reduce
from quantir.shape_library.shapes import rescale_shape

_OPERANDS = {
    "twice": ["int32, int32, int32"],
    "single": ["int32, int32, int32"],
    "once": ["int64, int32, int32"],
    "float64": ["int32, float64", "int64, float64"],
}
_MAX_SHIFT_ONCE = 14

TABLE_POINTS = 513
"""The entries of a table for `i16`."""


@dataclass(frozen=True)
class Requantize(Op):
    """Scale integers by a real number, add `zero_point`, and clamp to [low, high], as TFLite and TOSA do.

    The number is `multiplier * 2**(shift - 31)`. Both are `i32` and broadcast to the input. By `rounding`:

    - `twice`, for `i32` and a shift from -31 to 30. The input is shifted left by a positive shift, and wraps.
      Its product with the multiplier is divided by 2^31, with ties up. That is shifted right by a negative
      shift, with ties away from zero.
    - `single`, for the same. The product is taken in 64 bits and shifted right once, with ties up. As
      in TOSA, a result of a constant multiplier must be below 2^29 before it is clamped.
    - `once`, for `i64` and a shift from -31 to 14. The multiplier is first rounded to its high 16 bits, at
      most 32767. The product is then shifted right, with ties up.
    - `float64`, for either. The multiplier is the number itself as an `f64`, and there is no shift. The
      product is taken in `f64`, and ties go away from zero.

    The bounds say whether the result is signed.
    """

    dtype: DType
    rounding: str
    zero_point: int
    low: int
    high: int

    name = "requantize"
    fold_limit = SMALL
    axis_fields = ()

    def infer(self, input: Value, multiplier: Value, shift: Value | None = None) -> Type:
        operands = [x for x in (input, multiplier, shift) if x is not None]
        dtypes = ", ".join(x.dtype.name for x in operands)
        if dtypes not in _OPERANDS.get(self.rounding, ()):
            raise ShapeError(f"there is no rounding {self.rounding!r} of {dtypes}")
        if self.dtype.kind not in "iu" or self.dtype.itemsize > 4:
            raise ShapeError(f"its result is {self.dtype.name}, but must be an integer of at most 32 bits")
        span = 2 ** (8 * self.dtype.itemsize)
        least = -span // 2 if self.low < 0 or self.dtype.itemsize == 4 else 0
        if not least <= self.low <= self.high < least + span:
            raise ShapeError(f"the clamp [{self.low}, {self.high}] is empty, or does not fit its result")
        if not -(2**31) <= self.low - self.zero_point <= self.high - self.zero_point < 2**31:
            raise ShapeError(f"the zero point {self.zero_point} is too far from the clamp")
        return rescale_shape(*(x.shape for x in operands)), self.dtype

    def evaluate(self, x: Array, multiplier: Array, shift: Array | None = None) -> Any:
        scaled = fixed_point.scale(x, multiplier, shift, self.rounding)
        return np.clip(scaled + self.zero_point, self.low, self.high).astype(np.int64)


class Table(Composite):
    """A function of an integer, by its values, as TOSA defines it.

    For `i8`, the table has 256 entries of `i8`, from that of -128 on. For `i16` it has 513 of `i16`, one for
    every 128th input. The result is then an `i32`: 128 times the straight line between two entries.
    """

    name = "table"
    fold_limit = SMALL

    def infer(self, input: Value, table: Value) -> Type:
        entries = {"int8": 256, "int16": TABLE_POINTS}.get(input.dtype.name)
        if table.shape != (entries,) or table.dtype.itemsize != input.dtype.itemsize or table.is_float:
            raise ShapeError("it takes int8 with a table of 256 bytes, or int16 with one of 513 int16")
        return input.shape, table.dtype if entries == 256 else np.dtype(np.int32)

    def decompose(self, g: Builder, x: Value, table: Value) -> Value:
        wide = cast(g, x, np.int32)
        if x.dtype.itemsize == 1:
            return take(g, table, wide + 128, 0)
        place = g.map("shift_right", wide, 7) + 256
        first, second = (cast(g, take(g, table, at, 0), np.int32) for at in (place, place + 1))
        return first * 128 + (second - first) * (wide & 127)


class TopBit(Composite):
    """The floor of the base-2 logarithm of each positive integer, and 0 for any other."""

    name = "top_bit"
    fold_limit = SMALL
    axis_fields = ()

    def infer(self, input: Value) -> Type:
        if input.dtype.name not in ("int32", "int64"):
            raise ShapeError(f"it is not defined on {input.dtype.name}")
        return input.shape, input.dtype

    def decompose(self, g: Builder, x: Value) -> Value:
        powers = g.constant(2 ** np.arange(1, 8 * x.dtype.itemsize - 1), x.dtype)
        return reduce(g, "add", cast(g, unsqueeze(g, x, [-1]) >= powers, x.dtype), [-1], keep=False)


def look_up(g: Builder, x: Value, table: Array) -> Value:
    """An unsigned byte is read as the signed one that has its bits."""
    return g.apply(Table(), cast(g, x, f"i{x.dtype.itemsize}"), g.constant(table))


def top_bit(g: Builder, x: Value) -> Value:
    return g.apply(TopBit(), x)


def requantize(
    g: Builder,
    x: Value,
    real: ArrayLike | tuple[Value, Value],
    dtype: DTypeLike = np.int32,
    zero_point: int = 0,
    bounds: tuple[int, int] | None = None,
    rounding: Rounding | None = None,
) -> Value:
    """`real` is numbers, or a multiplier and a shift. Unless given, the rounding is that for `x`'s dtype."""
    dtype, rounding = np.dtype(dtype), rounding or ("once" if x.dtype == np.int64 else "twice")
    if isinstance(real, tuple):
        factors = list(real)
    elif not np.isfinite(real).all():
        raise ShapeError("the ratio of its scales is not finite")
    elif rounding == "float64":
        factors = [g.constant(real, np.float64)]
    else:
        factors = list(map(g.constant, fixed_point.quantize_multiplier(real)))
        if rounding == "once" and factors[1].contents().max() > _MAX_SHIFT_ONCE:
            raise UnsupportedError(f"it scales 64-bit sums by 2^{_MAX_SHIFT_ONCE} or more")
    limits = np.iinfo(dtype.name)
    op = Requantize(dtype, rounding, zero_point, *(bounds or (limits.min, limits.max)))
    return g.apply(op, x, *(g.at_rank(broadcast_onto(g, each, x.shape), x.rank) for each in factors))
