"""C's `fmod`, exactly. A GPU's own instruction is `a - b * trunc(a / b)`, with each step rounded."""

from __future__ import annotations

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import arith, scf

from quantir.ir.scalars import (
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
from quantir.ir.serial_loops import MOST_TRIPS
from quantir.ir.types import dtype_of


def remainder(a: ir.Value, b: ir.Value) -> ir.Value:
    """Long division of the mantissas, which brings down as many bits at a step as an integer has room for."""
    info, integer = np.finfo(dtype_of(a)), ir.IntegerType.get_signless(a.type.width)
    sign, infinity = -(1 << info.bits - 1), (1 << info.nexp) - 1 << info.nmant
    bits = arith.bitcast(integer, a)
    top, bottom = mask(bits, ~sign), mask(arith.bitcast(integer, b), ~sign)

    def split(magnitude: ir.Value) -> tuple[ir.Value, ir.Value]:
        exponent = arith.maxsi(shift_right(magnitude, info.nmant), like(1, magnitude))
        return subtract(magnitude, shift_left(subtract(exponent, 1), info.nmant)), exponent

    (dividend, high), (divisor, low) = split(top), split(bottom)
    divisor, gap, room = arith.maxsi(divisor, like(1, top)), subtract(high, low), like(info.nexp - 1, top)
    loop = scf.ForOp(like(0, gap), gap, room, [arith.remsi(dividend, divisor)])
    loop.attributes[MOST_TRIPS] = ir.IntegerAttr.get(integer, (1 << info.nexp) // (info.nexp - 1) + 1)
    with ir.InsertionPoint(loop.body):
        count = arith.minsi(room, subtract(gap, loop.induction_variable))
        scf.YieldOp([arith.remsi(shift_left(loop.inner_iter_args[0], count), divisor)])

    power = arith.bitcast(a.type, shift_left(low, info.nmant))
    rest = arith.bitcast(integer, multiply(multiply(convert(loop.result, a.type), float(info.eps)), power))
    result = select(compare("slt", top, bottom), bits, arith.ori(rest, mask(bits, sign)))
    defined = arith.andi(compare("slt", top, infinity), compare("ult", subtract(bottom, 1), infinity))
    return arith.bitcast(a.type, select(defined, result, ~sign))
