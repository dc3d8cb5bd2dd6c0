"""Guarded 16-bit accumulation: summing in int16 wherever the activations are small enough to be exact.

A weight is at most 128 in magnitude, so a sum of products fits 16 bits if its activations add up to at most
256. After a ReLU most activations are small, so the eight that meet in one 16-bit lane over a *run* of four
steps usually do. Such a run is widened to 32 bits once, and not at every step.

The kernel tests the activations of each run. A run that fails the test takes its steps one by one. If a
single pair of activations passes 256, that step is taken twice, with one weight of each pair at a time. So
the sums are exact for any input, and only the time depends on it.
"""

from __future__ import annotations

from dataclasses import replace

from quantir.backends.cpu.contractions.microkernels import MicroKernel, PairsInTurn
from quantir.loops.contractions import Contraction
from quantir.loops.expr import Expr, Reduce
from quantir.loops.graph import Stages, TiledStage
from quantir.loops.index import extent
from quantir.loops.node import find
from quantir.loops.ranges import Range, value_range
from quantir.loops.tensors import tensors_read

STEPS_PER_RUN = 4
LARGEST_TOTAL = 256

_ZERO_POINTS = Range(0, 16)
"""Those that ReLU, GELU and SiLU give. Codes cluster round them, and eight make half the largest total."""

_FEWEST_ROWS, _FEWEST_COLUMNS = 8, 64
"""With fewer rows the time is in reading the weights, and with fewer columns in looking at the codes."""


def suits_16_bits(
    contraction: Contraction, zero_point: Expr | None, kernel: MicroKernel, stages: Stages
) -> bool:
    """Whether `contraction` can be cut into runs, and most of them can be expected to fit 16 bits.

    A convolution with a window is left out: it would look at each code once for every window that holds it.
    """
    k = extent(contraction.k).static
    return (
        kernel.accumulator == contraction.lhs.dtype
        and not contraction.batch
        and len(contraction.k) == 1
        and k is not None
        and k % (STEPS_PER_RUN * kernel.group) == 0
        and extent(contraction.columns).estimate() >= _FEWEST_COLUMNS
        and (zero_point is None or _ZERO_POINTS.covers(value_range(zero_point)))
        and _follows_a_contraction(contraction.lhs, stages)
    )


def for_rows(kernel: MicroKernel, contraction: Contraction) -> MicroKernel:
    """`kernel`, or for a few rows one that tests nothing and reads the same packed weights."""
    if not kernel.lhs.guarded or extent(contraction.rows).estimate() >= _FEWEST_ROWS:
        return kernel
    name, lhs = kernel.name.replace("guarded", "twice"), replace(kernel.lhs, guarded=False)
    return replace(kernel, name=name, lhs=lhs, step=PairsInTurn(kernel.step), spare_registers=3, multiplies=4)


def _follows_a_contraction(side: Expr, stages: Stages) -> bool:
    """Long sums have long tails, which the range of the codes has to cover.

    Pixels fill that range, and so do the short sums of a depthwise convolution.
    """
    pending, seen = tensors_read(side), set()
    while pending:
        if (stage := stages.get(pending.pop())) and stage not in seen:
            if isinstance(stage, TiledStage):
                return True
            seen.add(stage)
            if not any(total.combiner in ("arith.addi", "arith.addf") for total in find(Reduce, stage.expr)):
                pending += stage.reads
    return False
