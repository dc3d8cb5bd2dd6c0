"""Float arithmetic that rounds as IEEE 754 says, on devices and compilers that are allowed not to.

Each builder here replaces one scalar op with integer operations, which every target computes exactly.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

from torch_mlir import ir
from torch_mlir.dialects import arith, math

from quantir.ir.scalars import (
    add,
    compare,
    convert,
    like,
    mask,
    multiply,
    select,
    shift_left,
    shift_right,
    subtract,
)

_MANTISSA_BITS, _BIAS = 23, 127
_HIDDEN_BIT = 1 << _MANTISSA_BITS
_SIGN_BIT = -(1 << 31)

ESTIMATE_ERROR = 32
"""How far, in units of 2^-24, the device's quotient of two mantissas may be off. Vulkan allows it 5."""


def _bits(value: ir.Value) -> ir.Value:
    return arith.bitcast(ir.IntegerType.get_signless(value.type.width), value)


def fence(value: ir.Value, zero: ir.Value) -> ir.Value:
    """`value`, hidden from the compiler, which cannot know that the `i32` `zero` is 0.

    So it cannot fuse the op that made `value` with the next one, regroup the two, or skip the rounding.
    """
    bits = _bits(value)
    return arith.bitcast(value.type, arith.xori(bits, convert(zero, bits.type)))


def divide(a: ir.Value, b: ir.Value, estimate: Callable[..., ir.Value] = arith.divf) -> ir.Value:
    """The correctly rounded float32 quotient, from the device's own `estimate` of a division.

    Where an operand or the result is zero, subnormal, infinite or NaN, the estimate is the answer.
    """
    bits = _bits(a), _bits(b)
    exponents = [mask(shift_right(each, _MANTISSA_BITS), 0xFF) for each in bits]
    top, bottom = (arith.ori(mask(each, _HIDDEN_BIT - 1), like(_HIDDEN_BIT, each)) for each in bits)
    smaller = convert(compare("ult", top, bottom), top.type)
    top = shift_left(top, smaller)  # Now 1 <= top / bottom < 2.

    # The guess is at most the true floor(top * 2^24 / bottom), and short of it by under 2^7. So the remainder
    # is below 2^31, and is exact although the products wrap.
    ratio = estimate(convert(top, a.type), convert(bottom, a.type))
    guess = subtract(convert(multiply(ratio, 2.0**24), top.type), ESTIMATE_ERROR)
    remainder = subtract(shift_left(top, 24), multiply(guess, bottom))
    quotient = add(guess, arith.divsi(remainder, bottom))

    # The quotient has one bit to round by. It is never a tie, which would take a `top` of over 24 bits.
    exponent = subtract(add(subtract(*exponents), _BIAS), smaller)
    magnitude = add(shift_left(subtract(exponent, 1), _MANTISSA_BITS), shift_right(add(quotient, 1), 1))
    result = arith.bitcast(a.type, arith.ori(magnitude, mask(arith.xori(*bits), _SIGN_BIT)))
    normal = reduce(arith.andi, (compare("ult", subtract(each, 1), 254) for each in (*exponents, exponent)))
    return select(normal, result, estimate(a, b))


def is_nan(value: ir.Value) -> ir.Value:
    """For a float32. Shader compilers may assume that a float comparison meets no NaN."""
    return compare("ugt", mask(_bits(value), ~_SIGN_BIT), 0xFF << _MANTISSA_BITS)


def is_finite(value: ir.Value) -> ir.Value:
    """For a float32 or a float64, from its bits."""
    exponent = 0xFF << _MANTISSA_BITS if value.type.width == 32 else 0x7FF << 52
    return compare("ne", mask(_bits(value), exponent), exponent)


def round_half_away(value: ir.Value) -> ir.Value:
    """Adding a half and flooring would be wrong just below a half, and for large odd numbers."""
    size = math.absf(value)
    whole = math.floor(size)
    return math.copysign(select(compare("oge", subtract(size, whole), 0.5), add(whole, 1), whole), value)


def widen_bfloat16(value: ir.Value) -> ir.Value:
    wide = convert(_bits(value), ir.IntegerType.get_signless(32), signed=False)
    return arith.bitcast(ir.F32Type.get(), shift_left(wide, 16))


def round_to_bfloat16(value: ir.Value) -> ir.Value:
    bits = _bits(value)
    rounded = shift_right(add(add(bits, 0x7FFF), mask(shift_right(bits, 16), 1)), 16)
    code = convert(select(is_nan(value), 0x7FC0, rounded), ir.IntegerType.get_signless(16))
    return arith.bitcast(ir.BF16Type.get(), code)


def sign_extend(value: ir.Value, to: ir.Type) -> ir.Value:
    """IREE's SPIR-V code generator turns some vectorized `extsi` of bytes into zero extensions."""
    wide = convert(value, to, signed=False)
    return subtract(arith.xori(wide, like(0x80, wide)), 0x80)
