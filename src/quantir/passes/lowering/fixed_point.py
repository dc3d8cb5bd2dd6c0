"""`requantize` as one `linalg.generic`, which must equal `arithmetic.fixed_point`.

For 32-bit sums only the product is 64 bits wide, so the rest fills whole vectors of 32-bit lanes.
"""

from __future__ import annotations

from torch_mlir import ir
from torch_mlir.dialects import arith, math

from quantir.graph.fixed_point import Requantize
from quantir.ir import builders
from quantir.ir.constants import value_of
from quantir.ir.scalars import add, clamp, convert, like, multiply, shift_left, shift_right, subtract
from quantir.ir.types import element_of, element_type


def _half(count: ir.Value) -> ir.Value:
    """Half of `2**count`, which is 0 for a count of 0."""
    return shift_right(shift_left(like(1, count), count), 1)


def _round_twice(x: ir.Value, multiplier: ir.Value, shift: ir.Value, may_shift_left: bool) -> ir.Value:
    i64, zero = element_type("int64"), like(0, shift)
    count = subtract(zero, shift)
    if may_shift_left:
        x, count = shift_left(x, arith.maxsi(shift, zero)), arith.maxsi(count, zero)
    product = multiply(convert(x, i64), convert(multiplier, i64))
    high = convert(shift_right(add(product, 1 << 30), 31), x.type)
    # The magnitude is rounded as an unsigned number, so adding the half cannot overflow.
    sign = arith.shrsi(high, like(31, high))
    magnitude = shift_right(add(subtract(arith.xori(high, sign), sign), _half(count)), count)
    return subtract(arith.xori(magnitude, sign), sign)


def _round_single(x: ir.Value, multiplier: ir.Value, shift: ir.Value, may_shift_left: bool) -> ir.Value:
    """If every shift is to the right, the product's high word is rounded, which gives the same."""
    i64 = element_type("int64")
    product = multiply(convert(x, i64), convert(multiplier, i64))
    if may_shift_left:
        count = convert(subtract(like(31, shift), shift), i64)
        return arith.shrsi(add(product, _half(count)), count)
    halves = arith.shrsi(convert(shift_right(product, 31), x.type), subtract(like(-1, shift), shift))
    return add(arith.shrsi(halves, like(1, x)), arith.andi(halves, like(1, x)))


def _round_once(x: ir.Value, multiplier: ir.Value, shift: ir.Value) -> ir.Value:
    count = subtract(like(15, x), convert(shift, x.type))
    reduced = arith.shrsi(add(convert(multiplier, x.type), 1 << 15), like(16, x))
    return arith.shrsi(add(multiply(x, arith.minsi(reduced, like(2**15 - 1, x))), _half(count)), count)


def lower_requantize(op: Requantize, result: ir.Value, *operands: ir.Value) -> ir.Value:
    i32, low, high = element_type("int32"), op.low - op.zero_point, op.high - op.zero_point
    shifts = value_of(operands[-1])
    may_shift_left = shifts is None or bool((shifts > (-1 if op.rounding == "single" else 0)).any())

    def body(x: ir.Value, multiplier: ir.Value, shift: ir.Value) -> ir.Value:
        if op.rounding == "float64":
            scaled = math.round(clamp(multiply(convert(x, multiplier.type), multiplier), low, high))
        else:
            if op.rounding == "once":
                scaled = _round_once(x, multiplier, shift)
            else:
                scaled = (_round_single if op.rounding == "single" else _round_twice)(
                    x, multiplier, shift, may_shift_left
                )
            if scaled.type != i32 or high - low < 2**32 - 1:
                scaled = arith.minsi(arith.maxsi(scaled, like(low, scaled)), like(high, scaled))
        code = convert(scaled, i32)
        return convert(add(code, op.zero_point) if op.zero_point else code, element_of(result))

    return builders.elementwise(operands, element_of(result), lambda *scalars: body(*[*scalars, None][:3]))


LOWERINGS = {Requantize: lower_requantize}
