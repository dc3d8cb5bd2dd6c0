"""Rewriting the ops that Triton lacks, or that a GPU does slowly, in terms of others."""

from __future__ import annotations

from collections.abc import Callable

from quantir.loops.expr import BOOL, F32, F64, I8, I32, Expr, Op, apply, const, select
from quantir.loops.ranges import value_range
from quantir.loops.transforms.legalization import Legalizer
from quantir.loops.transforms.quantizes import match_quantize

_MAGIC = 1.5 * 2**23
"""Adding it rounds to an integer, ties to even, and leaves that integer in the low bits."""

_ON_BITS = {"addi": "xori", "subi": "xori", "muli": "andi", "maxui": "ori", "minui": "andi"}
ON_BOOLS = {f"arith.{a}": f"arith.{b}" for a, b in (_ON_BITS | {"maxsi": "andi", "minsi": "ori"}).items()}
"""What arithmetic on one bit comes to."""


class TritonLegalizer(Legalizer):
    def simplify(self, op: Op) -> Expr | None:
        """A quantize clamps first and rounds by an addition, which is faster than a conversion."""
        if not (found := match_quantize(op)):
            return None
        low, high = (const(end, F32) - found.zero_point.cast("sitofp", F32) for end in found.codes)
        clamped = apply("arith.minnumf", apply("arith.maxnumf", found.without_division(), low), high)
        return (clamped + _MAGIC).cast("bitcast", I32) + (
            found.zero_point - const(_MAGIC, F32).cast("bitcast", I32)
        )

    def widen(self, value: Expr) -> Expr:
        """A half holds a weight's code exactly, so it need not pass through one."""
        match value:
            case Op(name="arith.truncf", operands=(Op(name="arith.sitofp", operands=(x,)) as number,)):
                if number.dtype == F32 and value_range(x).magnitude <= 256:
                    return number
        return value.to(F32)

    def approximate(self, op: Op) -> Expr:
        x = op.operands[0]
        if x.dtype == BOOL and (on_bits := _on_bools(op)):
            return on_bits
        if op.dtype == BOOL and op.name in ("arith.trunci", "arith.fptosi", "arith.fptoui"):
            return ((x if op.name == "arith.trunci" else x.cast("fptosi", I32)) & 1).compare("ne", 0)
        if op.name in ("math.ctlz", "math.ctpop") and x.dtype.itemsize < 4:
            spare = 32 - 8 * x.dtype.itemsize if op.name == "math.ctlz" else 0
            return (apply(op.name, x.cast("extui", I32)) - spare).to(x.dtype)
        return self.legalize(_EXPANSIONS[op.name](*op.operands)) if op.name in _EXPANSIONS else op


def _on_bools(op: Op) -> Expr | None:
    """Triton's `int1` is unsigned, where a signed op reads a set bit as -1."""
    if op.name in ON_BOOLS:
        return apply(ON_BOOLS[op.name], *op.operands)
    if op.name in ("arith.extsi", "arith.sitofp"):
        return select(op.operands[0], const(-1, op.dtype), const(0, op.dtype))
    if op.predicate is not None:
        a, b = (select(x, const(-1, I8), const(0, I8)) for x in op.operands)
        return a.compare(op.predicate, b)
    return None


def _cube_root(x: Expr) -> Expr:
    """Not every vendor's libdevice has one."""
    root = apply("math.powf", apply("math.absf", x.to(F64)), const(1 / 3, F64))
    return apply("math.copysign", root.to(x.dtype), x)


_EXPANSIONS: dict[str, Callable[..., Expr]] = {
    "arith.negf": lambda x: x * -1,  # Some versions subtract from zero, which loses a zero's sign.
    "math.cbrt": _cube_root,
    "math.cttz": lambda x: apply("math.ctpop", (x.like(-1) - x) & (x - 1)),
}
