"""Finding the integer sums in a float contraction whose two sides have a scale for each block of K.

    sum(a * a_scale * ((w - zero_point) * scale + offset))
        = sum over blocks of ((sum(a * w) - zero_point * sum(a)) * scale + offset * sum(a)) * a_scale

A block's `sum(a * w)` is exact, and so is the term of the zero point. The rest is computed in float32, block
after block, so a row's result does not depend on the tile that computes it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from quantir.backends.cpu.contractions.codes import bits_for
from quantir.backends.cpu.contractions.microkernels import BytePairs, MicroKernel, block_kernels
from quantir.backends.cpu.contractions.widening import Scaled, shared_by
from quantir.loops.contractions import Contraction
from quantir.loops.evaluate import is_evaluable
from quantir.loops.expr import F32, I8, I16, I32, Const, Expr, Op
from quantir.loops.graph import Stages, through_stages
from quantir.loops.ranges import Range, value_range
from quantir.loops.tensors import Load
from quantir.loops.transforms.quantizes import match_quantize
from quantir.runtime.targets import Target

LONGEST_BLOCK = 32
"""A longer block is cut into ones of this length. So many codes of any width fill whole bytes in a lane."""

_SHORTEST_BLOCK = 16


@dataclass(frozen=True)
class BlockScaled:
    """A contraction as blocks of `length` terms, for `kernel`.

    The activations are the bytes `codes` times `scale`. The weight's codes are bytes that fit `bits`
    bits, and each stands for itself less `bias`. No product is larger than `largest`.

    The codes are stored for `kernel`, which suits a lone row. Many rows may have a `matrix_kernel`.
    """

    kernel: MicroKernel
    length: int
    codes: Expr
    scale: Expr
    weight: Scaled
    bias: int
    bits: int
    largest: int
    matrix_kernel: MicroKernel | None

    @property
    def narrow_steps(self) -> int:
        """How many steps add up before they are widened. A step adds two products to each 16-bit sum."""
        if not isinstance(self.kernel.step, BytePairs):
            return self.length // self.kernel.group
        fitting = Range.of(I16).high // max(2 * self.largest, 1)
        return min(1 << fitting.bit_length() - 1, self.length // self.kernel.group)


def match_block_scaled(contraction: Contraction, stages: Stages, target: Target) -> BlockScaled | None:
    k, *others = contraction.k
    if others or contraction.lhs.dtype != F32 or (k.size.static or 1) % LONGEST_BLOCK:
        return None
    match through_stages(contraction.lhs, stages):
        case Op(name="arith.mulf", operands=(Op(name="arith.sitofp", operands=(codes,)), scale)):
            weight = Scaled.of(contraction.rhs) if is_evaluable(contraction.rhs) else None
        case _:
            return None
    if codes.dtype != I8 or k not in scale.vars or not weight or not (found := _on_integers(weight)):
        return None
    weight, zero_point = found
    length = math.gcd(LONGEST_BLOCK, *(shared_by(each, k) for each in (scale, *weight.parameters)))
    if length < _SHORTEST_BLOCK:
        return None

    inputs, values = _code_range(codes, stages), value_range(weight.codes)
    bits = bits_for(values)
    unsigned = 1 << bits - 1 if values.low < 0 else 0
    kernels = block_kernels(target)
    for kernel in kernels:
        assert kernel.lhs.exact and kernel.rhs.exact
        bias = unsigned if bits < 8 or kernel.rhs.exact.low == 0 else unsigned - 128
        stored = Range(values.low + bias, values.high + bias)
        if kernel.lhs.exact.covers(inputs) and kernel.rhs.exact.covers(stored):
            biased = replace(weight, codes=weight.codes.to(I8) + bias)
            largest = inputs.magnitude * stored.magnitude
            alike = (each for each in kernels if (each.lhs, each.rhs) == (kernel.lhs, kernel.rhs))
            matrix = next((each for each in alike if each.rows > 1), None)
            return BlockScaled(kernel, length, codes, scale, biased, bias + zero_point, bits, largest, matrix)
    return None


def _on_integers(weight: Scaled) -> tuple[Scaled, int] | None:
    """`weight` with i32 codes, if they are bytes. A zero point that is one number is given apart."""
    match weight.codes:
        case Op(name="arith.uitofp", operands=(byte,)) if byte.dtype == I8:
            codes, zero_point = byte.cast("extui", I32), weight.zero_point
        case Op(name="arith.sitofp", operands=(Op(name="arith.subi", operands=(codes, subtracted)),)) if (
            codes.dtype == I32
        ):
            zero_point = subtracted.cast("sitofp", F32)
        case Op(name="arith.sitofp", operands=(codes,)):
            zero_point = weight.zero_point
        case _:
            return None
    if not isinstance(codes.to(I8), Load):
        return None
    found = Scaled(codes.to(I32), weight.scale, offset=weight.offset)
    if isinstance(zero_point, Const) and abs(zero_point.value) <= 256:
        return found, int(zero_point.value)
    return replace(found, zero_point=zero_point), 0


def _code_range(codes: Expr, stages: Stages) -> Range:
    match through_stages(codes, stages):
        case Op(name="arith.trunci", operands=(wide,)):
            if (quantize := match_quantize(wide)) and Range.of(I8).covers(quantize.codes):
                return quantize.codes
    return Range.of(I8)
