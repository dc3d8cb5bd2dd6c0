"""Guarded 16-bit accumulation: summing in int16 wherever the activations prove that to be exact.

`pmaddubsw` gives each column two 16-bit lanes. Over a *run* of four steps, a lane meets eight activations `a`
and eight weights `w`, and no part of its sum can pass `|a| * |w|`, the product of their Euclidean norms. The
largest `|w|` is known. Outliers set the range of a layer's codes, so most `|a|` are small enough for 16 bits.

The kernel tests the activations of each tile, and takes each step in the cheapest way that is exact:

    narrow   a run that fits 16 bits is widened once             2.25 instructions for each step
    plain    a step in which no pair can saturate                3
    wide     any other step, with both sides widened to 16 bits  4.4

So the sums are exact for any input, and only the time depends on it. A long sum tries double runs first.

The instruction takes one side unsigned. Behind a ReLU that is the activations, as they are. Others cluster
round their zero point, so they are *centered*: stored as `code - zero_point` modulo 256, against weights that
are made unsigned. Those lie round some `c`, and the bound becomes `|a| * |w - c| + c * abs(sum(a))`.

Large centered codes make every step wide. So a tile with many wide steps is *uncentered*: its codes `u` are
copied without the zero point `z` taken off, and the weights' top bits are flipped to make them signed. Only a
step with an outlier weight is then wide, and

    sum((u - z) * w) = sum(u * (w - 128)) - z * sum(w - 128) + 128 * sum(u - z)
"""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from quantir.backends.cpu.contractions.microkernels import MicroKernel
from quantir.backends.cpu.contractions.outliers import could_saturate
from quantir.loops.contractions import Contraction
from quantir.loops.evaluate import Array, is_evaluable
from quantir.loops.expr import F32, I8, I16, I32, I64, Expr, Reduce
from quantir.loops.graph import Compound, Graph, Stage
from quantir.loops.index import extent
from quantir.loops.node import find
from quantir.loops.ranges import Range, value_range
from quantir.loops.tensors import Constant, Tensor, tensors_read

STEPS_PER_RUN, STEPS_PER_MASK = 4, 64

VECTORS = 2
"""The width of a tile, and of a strip of weights."""

_SMALL_ZERO_POINTS = Range(0, 24)
"""Those that ReLU, GELU and SiLU give. Eight such codes take a third of the norm that a run may have."""

_FEWEST_FOR_DOUBLES = 64

_STRIPS_AT_ONCE = 16
"""Bounds the temporaries of `guard_for`."""

_SHORTEST_CENTERED = 32
"""Below this K, centering and its correction cost more than 16-bit sums save."""

_WIDE_STEPS_TO_SAVE = 0.2
"""The share of a tile's steps that must turn from wide to plain for uncentering to pay."""

_FEWEST_COLUMNS = {False: 48, True: 96}
"""Testing the activations costs about as much as 7 columns, or 14 if they are centered."""


class Limit(IntEnum):
    """`c`, the largest safe total of a pair, the most wide steps of a centered tile, and `|w - c|`.

    The last is the largest of any run, and there is one for each length of run.
    """

    CENTER, PAIR, WIDE_STEPS, NORM = range(4)


@dataclass(frozen=True)
class WeightBounds:
    """What the kernel needs to know of the weights.

    `limits` is indexed by `Limit`. `risky` has a mask for each strip, with a bit for each step whose signed
    weights could saturate at all. A centered kernel has the `totals` of each column's signed weights.
    """

    limits: Constant
    risky: Constant
    totals: Constant | None = None


def suits_guard(
    contraction: Contraction, weights: Expr, zero_point: Expr | None, kernel: MicroKernel, summed: Set[Tensor]
) -> bool:
    """Whether `contraction` can be cut into runs, and most of them can be expected to fit 16 bits.

    The number of rows has no say, since the answer changes how the weights are stored.
    """
    channels, centered = contraction.k[-1].size.static, kernel.lhs.centered
    if kernel.accumulator != contraction.lhs.dtype or contraction.batch or not is_evaluable(weights):
        return False
    return (
        channels is not None
        and channels % (STEPS_PER_RUN * kernel.group) == 0
        and extent(contraction.columns).estimate() >= _FEWEST_COLUMNS[centered]
        and (
            extent(contraction.k).estimate() >= _SHORTEST_CENTERED
            and _comes_from_a_sum(contraction.lhs, summed)
            if centered
            else zero_point is None or _SMALL_ZERO_POINTS.covers(value_range(zero_point))
        )
        and not _fits_nibbles(weights)  # Last, since it reads every weight.
    )


def _fits_nibbles(weights: Expr) -> bool:
    """Those are better kept as they are."""
    low, high = value_range(weights)
    return high - low < 16


def _comes_from_a_sum(side: Expr, summed: Set[Tensor]) -> bool:
    """Sums have long tails, which the range of the codes has to cover. Pixels fill that range evenly."""
    return not summed.isdisjoint(tensors_read(side))


def after_sums(graph: Graph) -> set[Tensor]:
    """The tensors of `graph` and of its regions that depend on a sum, such as a layer's or a norm's."""
    summed: set[Tensor] = set()
    for each in graph.walk():
        totals = find(Reduce, each.expr) if isinstance(each, Stage) else ()
        sums = any(total.combiner.startswith("arith.add") for total in totals)
        if sums or isinstance(each, Compound) or not summed.isdisjoint(each.reads):
            summed.update(each.writes)
    return summed


def run_lengths(steps: int) -> tuple[int, ...]:
    """The longest first. A loop for double runs pays only in a long sum."""
    double = 2 * STEPS_PER_RUN
    return (
        (double, STEPS_PER_RUN) if steps % double == 0 and steps >= _FEWEST_FOR_DOUBLES else (STEPS_PER_RUN,)
    )


def guard_for(strips: Array, columns: int, kernel: MicroKernel) -> WeightBounds:
    """`strips` are the packed weights, as `[slice, strip, step, lane]`. Past `columns` they are padding."""
    slices = strips.view(np.uint8) if kernel.lhs.centered else strips
    weights = slices.reshape(-1, *slices.shape[2:])
    center = round(float(slices[:, 0].mean())) if kernel.lhs.centered else 0
    lengths = run_lengths(steps := weights.shape[1])
    whole, rest = divmod(columns * kernel.group, weights.shape[-1])
    firsts = range(0, whole, _STRIPS_AT_ONCE)
    parts = [each[first:whole][:_STRIPS_AT_ONCE] for each in slices for first in firsts]
    parts += [each[whole:, :, :rest] for each in slices]
    squares = [_largest_squares(part, center, lengths) for part in parts if part.size]
    magnitude = max(int(weights.max()), -int(weights.min()), 1)
    pair = min(Range.of(I16).high // magnitude, 512)
    signed = (weights ^ 128).view(I8) if kernel.lhs.centered else weights
    risky = could_saturate(signed).any(-1)
    wide_steps = (risky.mean() + _WIDE_STEPS_TO_SAVE) * steps
    limits = Constant(np.array([center, pair, wide_steps, *np.sqrt(np.max(squares, 0))], F32))
    masks = np.packbits(np.pad(risky, [(0, 0), (0, -steps % STEPS_PER_MASK)]), bitorder="little")
    if not kernel.lhs.centered:
        return WeightBounds(limits, Constant(masks.view(I64)))
    totals = signed.sum(1, dtype=I32).reshape(-1, kernel.group).sum(1, dtype=I32)
    return WeightBounds(limits, Constant(masks.view(I64)), Constant(totals))


def _largest_squares(strips: Array, center: int, lengths: Sequence[int]) -> list[int]:
    """For each length of run, the largest `|w - center|**2` of a lane."""
    squares = np.square(strips.astype(I16) - center).view(np.uint16)
    squares = squares.reshape(-1, STEPS_PER_RUN, strips.shape[-1]).sum(1, dtype=I32)
    lanes = squares[:, ::2] + squares[:, 1::2]
    runs = (lanes.reshape(-1, length // STEPS_PER_RUN, lanes.shape[-1]) for length in lengths)
    return [int(each.sum(1, dtype=I32).max()) for each in runs]
