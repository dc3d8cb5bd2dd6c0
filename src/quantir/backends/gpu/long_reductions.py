"""Cutting a long reduction into slices, each of which starts from the result of the one before.

Mesa's software device ends a thread's loops after 65,535 iterations in all, and says nothing. A slice is a
kernel of its own, so the count starts again. The order of the reduction is unchanged if it has one loop.
"""

from __future__ import annotations

import math

from torch_mlir import ir

from quantir.ir import builders
from quantir.ir.traversal import name_of, walk
from quantir.passes.analysis.structured import Structured, loops_in

_LONGEST = 16384
"""Iterations of one slice. It leaves room for the loops that IREE puts round a reduction."""


def cut_long_reductions(function: ir.OpView) -> None:
    pending = [op for op in function.regions[0].blocks[0].operations if name_of(op) == "linalg.generic"]
    while pending:
        kernel = Structured.of(pending.pop())
        if kernel is None or walk(kernel.op, "linalg.index"):
            continue
        extents = {loop: kernel.extents[loop] or 1 for loop in kernel.reductions}
        length = math.prod(extents.values())
        loop = next(
            (loop for loop, extent in extents.items() if extent > 1 and _is_plain(kernel, loop)), None
        )
        if length > _LONGEST and loop is not None:
            pending += _cut(kernel, loop, extents[loop], max(_LONGEST * extents[loop] // length, 1))


def _is_plain(kernel: Structured, loop: int) -> bool:
    indices = (index for operand in kernel.indices for index in operand if loop in loops_in(index))
    return all(isinstance(index, ir.AffineDimExpr) for index in indices)


def _cut(kernel: Structured, loop: int, extent: int, step: int) -> list[ir.OpView]:
    slices, results = [], kernel.inits
    with ir.InsertionPoint(kernel.op), kernel.op.location:
        for start in range(0, extent, step):
            inputs = [
                _slice(
                    operand, [loop in loops_in(index) for index in indices], start, min(step, extent - start)
                )
                for operand, indices in zip(kernel.inputs, kernel.indices, strict=False)
            ]
            slices.append(piece := kernel.op.operation.clone())
            for position, operand in enumerate([*inputs, *results]):
                piece.operands[position] = operand
            results = list(piece.results)
    for old, new in zip(kernel.op.results, results, strict=True):
        old.replace_all_uses_with(new)
    kernel.op.operation.erase()
    return slices


def _slice(operand: ir.Value, cut_axes: list[bool], start: int, length: int) -> ir.Value:
    if not any(cut_axes):
        return operand
    sizes = [length if cut else size for cut, size in zip(cut_axes, builders.sizes(operand), strict=True)]
    return builders.extract_slice(operand, [start * cut for cut in cut_axes], sizes)
