"""Long float sums whose error does not grow with their length.

One accumulator loses up to half a unit in its last place at every addition, so millions of terms leave it
several percent off. A long sum is therefore cut into short blocks, each of which is added plainly, and the
blocks' sums are added with Kahan's compensation. The cuts depend only on the sizes.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch_mlir import ir

from quantir.backends.cpu.builder import Builder
from quantir.loops.expr import F32, F64, Reduce
from quantir.loops.index import Index, Var, extent

_BLOCK = 16
"""Terms in a block, as in the first level of eager PyTorch's cascade."""

_LONGEST_PLAIN = 64


def choose_blocks(reduce: Reduce, loops: Sequence[Var], terms: Index) -> tuple[int, int] | None:
    """Which of `loops` to cut into blocks, and their length. Each innermost iteration adds `terms` terms."""

    def count(start: int) -> float:
        static = (extent(loops[start:]) * terms).static
        return float("inf") if static is None else static

    if reduce.combiner != "arith.addf" or reduce.dtype not in (F32, F64):
        return None
    if not loops or count(0) <= _LONGEST_PLAIN:
        return None
    cut = max(start for start in range(len(loops)) if count(start) > _BLOCK)
    return cut, max(int(_BLOCK // max(count(cut + 1), 1)), 1)


def add_block(
    build: Builder, total: ir.Value, lost: ir.Value, block: ir.Value, zero: ir.Value
) -> list[ir.Value]:
    """The new total, and what rounding has left out of it. An infinite total has nothing left out."""
    term = build.op("arith.addf", block, lost)
    updated = build.op("arith.addf", total, term)
    lost = build.op("arith.addf", build.op("arith.subf", total, updated), term)
    probe = build.op("arith.subf", lost, lost)
    finite = build.compare("ord", probe, probe)
    return [updated, build.op("arith.select", finite, lost, zero)]
