"""float8 and float4 codes to and from float32, in integer operations that every target has.

A code is a sign bit, an exponent and `mantissa_bits` of mantissa. Above the subnormals, its magnitude is the
top bits of the float32 with the exponent's bias changed. Below them, it is a count of the smallest step.
Neither direction makes a float32 subnormal, which some devices flush and some CPUs take slowly.
"""

from __future__ import annotations

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import arith, math

from quantir.arithmetic import Storage, numpy_dtype
from quantir.ir.scalars import add, compare, convert, is_nan, mask, multiply, select, shift_left, shift_right

_MANTISSA_BITS, _BIAS, _INFINITY, _NAN = 23, 127, 0x7F800000, 0x7FC00000


def encode(value: ir.Value, storage: Storage, *, in_range: bool) -> ir.Value:
    """The `i32` code nearest to a float32, ties to even. `in_range` promises that it does not overflow."""
    format_, i32 = storage.format, ir.IntegerType.get_signless(32)
    assert format_ is not None
    dropped = _MANTISSA_BITS - format_.mantissa_bits
    bits = arith.bitcast(i32, value)
    magnitude = mask(bits, 0x7FFFFFFF)

    # Adding just under half a step, and one more if the kept part is odd, rounds to nearest even.
    odd = mask(shift_right(magnitude, dropped), 1)
    rounded = shift_right(add(add(magnitude, (1 << (dropped - 1)) - 1), odd), dropped)
    normal = add(rounded, (format_.bias - _BIAS) << format_.mantissa_bits)
    absolute, smallest_normal = math.absf(value), 2.0 ** (1 - format_.bias)
    steps = math.roundeven(multiply(absolute, 2.0**format_.mantissa_bits / smallest_normal))
    code = select(compare("olt", absolute, smallest_normal), convert(steps, i32), normal)

    if format_.nan is not None:
        if not in_range:
            largest = int(np.array(format_.largest, numpy_dtype(storage.dtype)).view(np.uint8))
            code = select(compare("ugt", code, largest), format_.infinity or format_.nan, code)
        code = select(is_nan(value), format_.nan, code)
    signed = arith.ori(code, shift_left(shift_right(bits, 31), storage.bits - 1))
    return signed if format_.has_negative_zero else select(compare("eq", code, 0), code, signed)


def decode(code: ir.Value, storage: Storage) -> ir.Value:
    """The float32 that a code of any integer type stands for."""
    format_, i32, f32 = storage.format, ir.IntegerType.get_signless(32), ir.F32Type.get()
    assert format_ is not None
    code = convert(code, i32, signed=False)
    sign_bit = 1 << (storage.bits - 1)
    magnitude = mask(code, sign_bit - 1)

    shifted = shift_left(magnitude, _MANTISSA_BITS - format_.mantissa_bits)
    normal = add(shifted, (_BIAS - format_.bias) << _MANTISSA_BITS)
    subnormal = multiply(convert(magnitude, f32), 2.0 ** (1 - format_.bias - format_.mantissa_bits))
    bits = select(
        compare("slt", magnitude, 1 << format_.mantissa_bits), arith.bitcast(i32, subnormal), normal
    )

    if format_.infinity is not None:
        bits = select(compare("eq", magnitude, format_.infinity), _INFINITY, bits)
        bits = select(compare("sgt", magnitude, format_.infinity), _NAN, bits)
    elif format_.nan is not None:
        bits = select(
            compare("eq", magnitude if format_.has_negative_zero else code, format_.nan), _NAN, bits
        )
    return arith.bitcast(f32, arith.ori(bits, shift_left(mask(code, sign_bit), 32 - storage.bits)))
