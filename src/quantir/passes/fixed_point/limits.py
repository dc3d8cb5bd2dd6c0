"""How large each float tensor can be before its size stops mattering to the ops that read it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch_mlir import ir

from quantir import arithmetic
from quantir.dialects import definition_of
from quantir.graph.composites import Softmax
from quantir.graph.elementwise import Cast, Elementwise, Select
from quantir.graph.quantization import Quantize
from quantir.ir.traversal import name_of
from quantir.ir.types import dtype_of
from quantir.passes.analysis.movement import MOVEMENTS, contents
from quantir.passes.analysis.quantized import Quantized

MOST_SCORE = 2.0**15
"""Where the scores of a softmax saturate. float32 itself resolves one so large only to 1/256."""


class Limit(NamedTuple):
    """A limit `of_scores` also holds for each term of a sum."""

    size: float = math.inf
    of_scores: bool = False


def range_of(quantize: ir.OpView) -> float:
    """The largest magnitude that a quantize does not saturate."""
    quantized = Quantized.under(quantize, quantize.output, dtype_of(quantize.input))
    if quantized.known is None:
        return math.inf
    (scale, zero_point), scheme = quantized.known, quantized.scheme
    steps = max(float(zero_point.max()) - scheme.quant_min, scheme.quant_max - float(zero_point.min())) + 1
    return steps * float(np.abs(arithmetic.step_size(scale, scheme)).max())


def find_limits(ops: Sequence[ir.OpView]) -> dict[ir.Value, Limit]:
    """For the operands of `ops`, which are in order."""
    limits: dict[ir.Value, Limit] = {}
    for op in reversed(ops):
        own = _passed_on(op, limits.get(op.results[0], Limit()) if op.results else Limit())
        for operand in op.operands:
            other = limits.get(operand, own)
            limits[operand] = Limit(max(own.size, other.size), own.of_scores and other.of_scores)
    return limits


def _passed_on(op: ir.OpView, limit: Limit) -> Limit:
    definition = definition_of(op)
    if isinstance(definition, Quantize):
        return Limit(range_of(op))
    if isinstance(definition, Softmax):
        return Limit(MOST_SCORE, of_scores=True)
    if name_of(op) in (*MOVEMENTS, "tensor.concat") or isinstance(definition, Select | Cast):
        return limit
    if not isinstance(definition, Elementwise) or len(op.operands) != 2 or math.isinf(limit.size):
        return Limit()
    first, second = map(contents, op.operands)
    constant = first if second is None else second
    if definition.function in ("maximum", "minimum") or (limit.of_scores and definition.function == "add"):
        return limit
    if constant is None:
        return Limit()
    sizes = np.abs(constant.astype(np.float64))
    if definition.function in ("add", "subtract"):
        return limit._replace(size=limit.size + float(sizes.max()))
    if definition.function == "multiply" and sizes.any():
        return limit._replace(size=limit.size / float(sizes[sizes > 0].min()))
    if definition.function == "divide" and second is not None:
        return limit._replace(size=limit.size * float(sizes.max()))
    return Limit()
