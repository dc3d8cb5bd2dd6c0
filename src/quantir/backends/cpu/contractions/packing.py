"""Packing a contraction's right side into strips: `[batch, strip, step, column, member of the group]`.

A weight is packed now, and stays as narrow as its values allow; the kernel widens it. Its strips have a width
that the CPU level sets, so kernels with any tile can share it. A tile's panel of columns is a view of one
strip or several. An activation is packed by a stage of its own at run time, with a strip for each panel.
The slices of a stack of weights are packed as further batches.
"""

from __future__ import annotations

from collections.abc import Sequence

from quantir.backends.cpu.contractions.block_scaled import LONGEST_BLOCK, BlockScaled
from quantir.backends.cpu.contractions.codes import in_groups
from quantir.backends.cpu.contractions.guarded import VECTORS, guard_for
from quantir.backends.cpu.contractions.microkernels import MicroKernel
from quantir.backends.cpu.contractions.outliers import split_pairs
from quantir.backends.cpu.contractions.packed import Panels
from quantir.backends.cpu.contractions.widening import Scaled, keeps_formula, repack_formula, steps_per_block
from quantir.loops.bit_fields import BitFields
from quantir.loops.contractions import Contraction
from quantir.loops.evaluate import Array, evaluate, is_evaluable
from quantir.loops.expr import (
    I8,
    Expr,
    IndexValue,
    at_least,
    const,
    guard,
    is_float,
    least,
)
from quantir.loops.graph import Stage
from quantir.loops.index import Index, Var, extent, flatten, index, substitute, unflatten
from quantir.loops.node import find
from quantir.loops.ranges import Range
from quantir.loops.tensors import Constant
from quantir.runtime.targets import Target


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
    stack, batches = contraction.stack, [*contraction.stack.axes, *contraction.batch]
    picked = stack.number * batch.size + batch
    batch = Var(extent(batches)) if stack.axes else batch
    element = substitute(side, {**unflatten(batch, batches), **unflatten(n, contraction.columns), inner: k})
    padded = guard(at_least(width - 1, n) & at_least(inner.size - 1, k), element, const(0, side.dtype))
    element, padded = (substitute(expr, unflatten(step, steps)) for expr in (element, padded))
    lane, grid = Var(column.size * group), (batch, strip, step, column, member)

    if not is_weight:
        packed = Stage.of(
            [*grid[:3], lane], substitute(padded, unflatten(lane, grid[3:])), contraction.node, stored=True
        )
        whole = packed[batch, strip, step, lane]
        return Panels(strip, step, lane, whole, lane.size.estimate(), picked), [packed]
    outliers = bounds = None
    if keeps_formula(element, grid):
        expr, lane = repack_formula(element, batch, strip, step, column, target), column
    else:
        data = evaluate(grid, padded).reshape(*(var.size.estimate() for var in (batch, strip, step, lane)))
        if not is_float(side.dtype) and Range.of(I8).covers(_range(data)):
            data = data.astype(I8)
        data, outliers = split_pairs(data, kernel) if kernel.rhs.small_pairs else (data, None)
        bounds = guard_for(data, width.estimate(), kernel) if kernel.lhs.guarded else None
        nibbles = None if bounds else BitFields.of(data, 2, I8, widths=[4])
        expr = (nibbles or Constant(data))[batch, strip, step, lane]
        expr = expr if bounds else expr.to(side.dtype)

    panel, across = Var(width.ceil_div(columns)), Var(columns * group)
    number, within = _in_strips(flatten([panel, across]), strip, lane.size)
    view = {batch: picked, strip: number, lane: within}
    viewed, lanes = substitute(expr, view), lane.size.estimate()
    unroll, block = _steps_per_word(expr, step), steps_per_block(expr, step)
    return Panels(panel, step, across, viewed, lanes, picked, stack.size, unroll, outliers, bounds, block), []


def pack_blocks(
    contraction: Contraction, blocks: BlockScaled, batch: Var, block: Var, columns: int, target: Target
) -> tuple[Panels, Var, Scaled]:
    """A block-scaled weight's panels, a panel's column, and the parameters of that column in a `block`."""
    width, (k,), stack = extent(contraction.columns), contraction.k, contraction.stack
    weight, group = blocks.weight, blocks.kernel.group
    batches, picked = [*stack.axes, *contraction.batch], stack.number * batch.size + batch
    matrix, column = Var(extent(batches)), Var(_strip_columns(width.estimate(), blocks.kernel, target))
    strip, panel, across = Var(width.ceil_div(column.size)), Var(width.ceil_div(columns)), Var(columns)
    grid = {
        **unflatten(matrix, batches),
        **unflatten(least(flatten([strip, column]), width - 1), contraction.columns),
    }

    def parameter(expr: Expr) -> Expr:
        number, within = _in_strips(flatten([panel, across]), strip, column.size)
        at = {matrix: picked, strip: number, k: index(block) * blocks.length, column: within}
        return substitute(repack_formula(substitute(expr, grid), matrix, strip, k, column, target), at)

    step, lane, lanes = Var(k.size // group), Var(columns * group), column.size * group
    number, within = _in_strips(flatten([panel, lane]), strip, lanes)
    codes = in_groups(substitute(weight.codes, grid), (matrix, strip, column, k), blocks.bits)
    expr = codes[picked, number, step, within]
    zero_point, offset = (each and parameter(each) for each in (weight.zero_point, weight.offset))
    panels = Panels(panel, step, lane, expr, lanes.estimate(), picked, stack.size, LONGEST_BLOCK // group)
    return panels, across, Scaled(expr, parameter(weight.scale), zero_point, offset)


def _in_strips(place: Index, strip: Var, lanes: Index) -> tuple[Index, Index]:
    """A panel that overhangs the last strip reads that one again, for sums that nothing uses."""
    return least(place // lanes, strip.size - 1), place % lanes


def _strip_columns(columns: int, kernel: MicroKernel, target: Target) -> int:
    """Two vectors are the usual tile's width, and fill a cache line on AVX2. On AVX-512 one does."""
    if kernel.lhs.guarded:
        return kernel.lanes * VECTORS
    return kernel.lanes * (2 if target.vector_bytes < 64 and columns > kernel.lanes else 1)


def _range(data: Array) -> Range:
    return Range(int(data.min(initial=0)), int(data.max(initial=0)))


def _steps_per_word(expr: Expr, step: Var) -> int:
    """The least unrolling that makes each step's shifts constant. 32 codes of any width fill whole words."""
    for unroll in (1, 2, 8, 16, 32):
        first = substitute(expr, {step: index(Var(step.size // unroll)) * unroll})
        if step.size.estimate() % unroll == 0 and not find(IndexValue, first):
            return unroll
    return 1
