"""Rewriting the ops that a CPU lacks or does slowly, in terms of ones that it has."""

from __future__ import annotations

from dataclasses import dataclass

from quantir.backends.cpu.legalize import approximations, half_precision, rounding, via_double
from quantir.loops.expr import F32, DType, Expr, Op
from quantir.loops.node import Node
from quantir.loops.transforms.legalization import E, Legalizer
from quantir.runtime.targets import Target

_FLOAT32 = approximations.FLOAT32 | via_double.FLOAT32


@dataclass(frozen=True)
class _ForCpu(Legalizer):
    target: Target

    def simplify(self, op: Op) -> Expr | None:
        return rounding.simplify_quantize(op, self.target)

    def widen(self, value: Expr) -> Expr:
        return half_precision.widen(value, self.target)

    def narrow(self, value: Expr, dtype: DType) -> Expr:
        return half_precision.narrow(value, dtype, self.target)

    def approximate(self, op: Op) -> Expr:
        if op.dtype == F32 and op.name == "math.powf":
            return via_double.power(*op.operands)
        return _FLOAT32[op.name](*op.operands) if op.dtype == F32 and op.name in _FLOAT32 else op


def legalize(expr: E, target: Target, done: dict[Node, Node] | None = None) -> E:
    return _ForCpu(target).legalize(expr, done)
