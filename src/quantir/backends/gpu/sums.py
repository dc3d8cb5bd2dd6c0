"""Compensating long float sums, which a SPIR-V kernel adds up in order on one thread.

The error of such a sum grows with its length. Kahan's summation carries what each addition lost into the
next, which keeps the error near one rounding:

    total = total + x    becomes    y = x + lost;  new = total + y;  lost = y - (new - total);  total = new
"""

from __future__ import annotations

import math

from torch_mlir import ir

from quantir.backends.gpu.exact import fence, is_finite
from quantir.backends.gpu.structured import Structured, host_ops
from quantir.ir import builders
from quantir.ir.rewriting import replace_op
from quantir.ir.scalars import add, select, subtract
from quantir.ir.traversal import has_uses, name_of, producer, terminator
from quantir.passes.lowering import CONTRACTION

_LONGEST_PLAIN_SUM = 128
_LONGEST_PLAIN_CONTRACTION = 16384
"""IREE does not tile a compensated contraction, so those of a usual length stay as they are."""


def _term(kernel: Structured) -> ir.Value | None:
    """What each step adds, if the kernel is a long float sum."""
    step = producer(terminator(kernel.op).operands[0], "arith.addf")
    if step is None or len(kernel.inits) != 1 or step.result.type.width < 32:
        return None
    reads_two = len(kernel.inputs) > 1 and has_uses(kernel.body.arguments[1])  # A pool's window is not read.
    is_contraction = CONTRACTION in kernel.op.attributes or reads_two
    longest = _LONGEST_PLAIN_CONTRACTION if is_contraction else _LONGEST_PLAIN_SUM
    extents = [kernel.extents[loop] for loop in kernel.reductions]
    if math.prod(math.inf if extent is None else extent for extent in extents) <= longest:
        return None
    terms = [operand for operand in step.operands if operand != kernel.body.arguments[len(kernel.inputs)]]
    return terms[0] if len(terms) == 1 else None


def _compensated(op: ir.OpView, zero: ir.Value) -> list[ir.Value] | None:
    if (kernel := Structured.of(op)) is None or (term := _term(kernel)) is None:
        return None
    kept = [loop for loop in range(kernel.loop_count) if loop not in kernel.reductions]
    order = [*kept, *kernel.reductions]
    *inputs, (init, indices) = (kernel.renumbered(each, order) for each in range(len(kernel.operands)))

    def body(*arguments: ir.Value) -> list[ir.Value]:
        *_, total, lost = arguments
        values = dict(zip(kernel.body.arguments, arguments, strict=False))
        for inner in list(kernel.body.operations)[:-1]:
            if name_of(inner) == "linalg.index":
                values[inner.result] = builders.loop_index(order.index(inner.attributes["dim"].value))
            else:
                builders.copy_op(inner, values)
        y = fence(add(values.get(term, term), lost), zero)
        new = fence(add(total, y), zero)
        lost = fence(subtract(y, fence(subtract(new, total), zero)), zero)
        return [new, select(is_finite(new), lost, 0)]

    nothing = builders.filled(builders.sizes(init), builders.scalar(0, term.type))
    outputs = [(init, indices), (nothing, indices)]
    sums = builders.generic(inputs, outputs, body, parallel=len(kept), reductions=len(kernel.reductions))
    return [sums.results[0]]


def compensate_sums(function: ir.OpView, zero: ir.Value) -> None:
    """`zero` is the argument that fences need."""
    for op in host_ops(function):
        replace_op(op, lambda op: _compensated(op, zero))
