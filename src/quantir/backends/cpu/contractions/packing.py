"""Packing a contraction's right side into strips: `[batch, strip, step, column, member of the group]`.

A weight is packed now, and stays as narrow as its values allow; the kernel widens it. Its strips have a width
that the CPU level sets, so kernels with any tile can share it. A tile's panel of columns is a view of one
strip or several. An activation is packed by a stage of its own at run time, with a strip for each panel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from quantir.backends.cpu.contractions.guarded import VECTORS, guard_for
from quantir.backends.cpu.contractions.microkernels import MicroKernel
from quantir.backends.cpu.contractions.outliers import split_pairs
from quantir.backends.cpu.contractions.packed import Panels
from quantir.loops.contractions import Contraction, is_compressed
from quantir.loops.evaluate import Array, evaluate, is_evaluable
from quantir.loops.expr import (
    BF16,
    F32,
    I8,
    I32,
    Computed,
    DType,
    Expr,
    IndexValue,
    at_least,
    const,
    guard,
    is_float,
    least,
    value_of,
)
from quantir.loops.graph import Stage
from quantir.loops.index import Index, Quotient, Var, extent, flatten, index, substitute, unflatten
from quantir.loops.node import Node, find, rewrite
from quantir.loops.ranges import Range
from quantir.loops.tensors import Constant, Load
from quantir.runtime.targets import Target

_SIGNED_NIBBLE, _UNSIGNED_NIBBLE = Range(-8, 7), Range(0, 15)


def pack_rhs(
    contraction: Contraction,
    side: Expr,
    batch: Var,
    steps: Sequence[Var],
    columns: int,
    kernel: MicroKernel,
    target: Target,
) -> tuple[Panels, list[Stage]]:
    """The panels of `side`, each `columns` wide, and the stages that must run to fill them."""
    width, inner, group = extent(contraction.columns), contraction.k[-1], kernel.group
    is_weight = is_evaluable(side) and None not in (width.static, extent([batch, *steps]).static)
    column = Var(_strip_columns(width.estimate(), kernel, target) if is_weight else columns)
    strip, step, member = Var(width.ceil_div(column.size)), Var(extent(steps)), Var(group)
    n, k = flatten([strip, column]), index(steps[-1]) * group + member
    element = substitute(
        side, {**unflatten(batch, contraction.batch), **unflatten(n, contraction.columns), inner: k}
    )
    padded = guard(at_least(width - 1, n) & at_least(inner.size - 1, k), element, const(0, side.dtype))
    element, padded = (substitute(expr, unflatten(step, steps)) for expr in (element, padded))
    lane, grid = Var(column.size * group), (batch, strip, step, column, member)

    if not is_weight:
        packed = Stage.of(
            [*grid[:3], lane], substitute(padded, unflatten(lane, grid[3:])), contraction.node, stored=True
        )
        return Panels(strip, step, lane, packed[batch, strip, step, lane], lane.size.estimate()), [packed]
    outliers = bounds = None
    if is_float(side.dtype) and is_compressed(element, grid) and not find(Computed, element):
        expr, lane = _repack_each_constant(element, batch, strip, step, column), column
    else:
        data = evaluate(grid, padded).reshape(*(var.size.estimate() for var in (batch, strip, step, lane)))
        if not is_float(side.dtype) and Range.of(I8).covers(_range(data)):
            data = data.astype(I8)
        data, outliers = split_pairs(data, kernel) if kernel.rhs.small_pairs else (data, None)
        bounds = guard_for(data, width.estimate(), kernel) if kernel.lhs.guarded else None
        at = [index(var) for var in (batch, strip, step, lane)]
        expr = Constant(data)[at] if bounds else _narrowly_stored(data, at, I8).to(side.dtype)

    # A panel that overhangs the last strip reads that one again, for sums that nothing uses.
    panel, across = Var(width.ceil_div(columns)), Var(columns * group)
    place = flatten([panel, across])
    viewed = substitute(expr, {strip: least(place // lane.size, strip.size - 1), lane: place % lane.size})
    unroll = _steps_per_word(expr, step)
    return Panels(panel, step, across, viewed, lane.size.estimate(), unroll, outliers, bounds), []


def _strip_columns(columns: int, kernel: MicroKernel, target: Target) -> int:
    """Two vectors are the usual tile's width, and fill a cache line on AVX2. On AVX-512 one does."""
    if kernel.lhs.guarded:
        return kernel.lanes * VECTORS
    return kernel.lanes * (2 if target.vector_bytes < 64 and columns > kernel.lanes else 1)


def _range(data: Array) -> Range:
    return Range(int(data.min(initial=0)), int(data.max(initial=0)))


def _repack_each_constant(element: Expr, batch: Var, strip: Var, step: Var, column: Var) -> Expr:
    """Keep the formula that widens the weight, and put each constant that it reads in strip order."""

    def repack(load: Node) -> Expr | None:
        if not isinstance(load, Load) or not load.vars:
            return None
        run, runs, shared = _longest_run(load, step)
        data = evaluate([batch, strip, runs, column], shared)
        at = [index(batch), index(strip), index(step) // run, index(column)]
        if data.dtype == F32 and not (data.view(I32) & 0xFFFF).any():  # Scales often come from bfloat16.
            return Constant(data.astype(BF16))[at].to(F32)
        return _narrowly_stored(data, at, I32) if run == 1 else Constant(data)[at]

    return rewrite(element, repack)


def _longest_run(load: Load, step: Var) -> tuple[int, Var, Load]:
    """How many steps in a row read the same element, as in a scale's group; and `load` for each such run."""
    count = step.size.estimate()
    divisors = {math.gcd(count, quotient.divisor.estimate()) for quotient in find(Quotient, load)}
    for run in sorted({count, *divisors} - {1}, reverse=True):
        runs, within = Var(count // run), Var(run)
        if within not in (shared := substitute(load, {step: index(runs) * run + within})).vars:
            return run, runs, shared
    return 1, step, load


def _narrowly_stored(data: Array, at: Sequence[Index], word: DType) -> Expr:
    """`data[at]`. Bytes that fit in four bits are stored so, with consecutive steps in one `word`."""
    batch, strip, step, lane = at
    bits, per_word = 8 * word.itemsize, 2 * word.itemsize
    if data.dtype != I8 or data.shape[2] % per_word:
        return Constant(data)[at]
    signed = _SIGNED_NIBBLE.covers(_range(data))
    if not signed and not _UNSIGNED_NIBBLE.covers(_range(data)):
        return Constant(data)[at]
    words = np.zeros_like(data[:, :, ::per_word], word)
    for place in range(per_word):
        words |= (data[:, :, place::per_word] & 15).astype(word) << 4 * place
    loaded, shift = Constant(words)[batch, strip, step // per_word, lane], step % per_word * 4
    if signed:
        return (loaded << value_of(index(bits - 4) - shift).to(word) >> bits - 4).to(I8)
    return (loaded >> value_of(shift).to(word) & 15).to(I8)


def _steps_per_word(expr: Expr, step: Var) -> int:
    """The least unrolling, up to a word of nibbles, that makes each step's shifts constant."""
    for unroll in (1, 2, 8):
        first = substitute(expr, {step: index(Var(step.size // unroll)) * unroll})
        if step.size.estimate() % unroll == 0 and not find(IndexValue, first):
            return unroll
    return 1
