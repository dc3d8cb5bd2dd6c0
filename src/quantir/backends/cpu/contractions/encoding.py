"""Choosing a micro-kernel, and fitting a contraction's operands to the ranges for which it is exact."""

from __future__ import annotations

import math
from collections.abc import Set
from dataclasses import dataclass

from quantir.backends.cpu.contractions.guarded import suits_guard
from quantir.backends.cpu.contractions.microkernels import MicroKernel, Operand, microkernels
from quantir.backends.cpu.contractions.outliers import extra_steps
from quantir.loops.contractions import Contraction, shift_into, split_zero_point
from quantir.loops.evaluate import is_evaluable
from quantir.loops.expr import I8, I32, I64, Expr, is_float
from quantir.loops.index import Var, extent
from quantir.loops.ranges import Range, value_range
from quantir.loops.tensors import Tensor
from quantir.runtime.targets import Target

_SHORTEST_CHUNK = 32
"""Widening sums more often than every so many steps costs more than a 32-bit kernel saves."""

_FLOAT_CHUNK, _LONGEST_WHOLE = 256, 1024
"""The least steps of a float sum in a chunk, which is about a BLAS's block, and the most without chunks."""

_MOST_EXTRA_STEPS, _STEPS_TO_START = 1 / 3, 6
"""Byte pairs take three instructions where word pairs take four, so a third more steps is a draw.

The loop over the extra steps has a length that no predictor learns, which costs about as much as six more.
"""


@dataclass(frozen=True)
class Encoding:
    """An operand as `stored - offset`, where the offset, if any, is the same all along the summed axes.

    No stored integer has a magnitude above `largest`. With a `zero_point`, `stored` may have wrapped, but
    `stored + zero_point` is an unsigned byte.
    """

    stored: Expr
    offset: Expr | None = None
    largest: int = 0
    zero_point: Expr | None = None


@dataclass(frozen=True)
class Choice:
    """With a `chunk`, the kernel sums that many steps at a time.

    They are too few to overflow 32 bits on the way to a 64-bit sum, or for a float sum's error to pile up.
    """

    kernel: MicroKernel
    lhs: Encoding
    rhs: Encoding
    chunk: int | None = None


def choose_kernel(contraction: Contraction, target: Target, summed: Set[Tensor]) -> Choice | None:
    """The fastest kernel that is exact for `contraction`. `summed` has the tensors that depend on a sum."""
    dtype = contraction.lhs.dtype
    for kernel in [*(microkernels(target, I32) if dtype == I64 else ()), *microkernels(target, dtype)]:
        lhs = encode(contraction.lhs, contraction.k, kernel.lhs)
        rhs = encode(contraction.rhs, contraction.k, kernel.rhs)
        if not lhs or not rhs:
            continue
        if kernel.rhs.small_pairs and not _worth_splitting(contraction, rhs.stored, kernel):
            continue
        if kernel.lhs.guarded and not suits_guard(contraction, rhs.stored, lhs.offset, kernel, summed):
            continue
        if kernel.accumulator == dtype:
            chunk = _float_chunk(contraction.k) if is_float(dtype) else None
            return Choice(kernel, lhs, rhs, chunk)
        safe_steps = Range.of(I32).high // (kernel.group * max(lhs.largest * rhs.largest, 1))
        if safe_steps >= _SHORTEST_CHUNK:
            return Choice(kernel, lhs, rhs, chunk=1 << safe_steps.bit_length() - 1)
    return None


def _float_chunk(k: tuple[Var, ...]) -> int | None:
    """Rounding error grows with a chunk's length plus the number of chunks, which a square root balances.

    A chunk ends with the innermost loop at the latest, so a short one waits for a much longer sum.
    """
    steps, run = extent(k).static, k[-1].size.static or _FLOAT_CHUNK
    if steps is not None and steps <= _LONGEST_WHOLE * (1 if run >= _SHORTEST_CHUNK else 16):
        return None
    return max(_FLOAT_CHUNK, 1 << math.isqrt(steps or 1).bit_length() - 1)


def _worth_splitting(contraction: Contraction, weights: Expr, kernel: MicroKernel) -> bool:
    """The weights alone decide, since this changes how they are stored."""
    if kernel.accumulator != contraction.lhs.dtype or not is_evaluable(weights):
        return False
    extra, steps = extra_steps(contraction, weights, kernel), extent(contraction.k).estimate() / kernel.group
    return extra + min(extra, _STEPS_TO_START / steps) <= _MOST_EXTRA_STEPS


def encode(value: Expr, k: tuple[Var, ...], operand: Operand) -> Encoding | None:
    if operand.exact is None:
        return Encoding(value)
    if operand.centered:
        return _center(value, k)
    if not (shifted := shift_into(value, k, operand.exact)):
        return None
    stored, offset, values = shifted
    return Encoding(stored.to(operand.dtype), offset, values.magnitude)


def _center(value: Expr, k: tuple[Var, ...]) -> Encoding | None:
    codes, zero_point = split_zero_point(value, k)
    ends = [*value_range(codes), *value_range(zero_point)]
    if max(ends) - min(ends) > 255:
        return None
    return Encoding(codes.to(I8) - zero_point.to(I8), zero_point=zero_point - min(ends))
