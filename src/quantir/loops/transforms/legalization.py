"""Rewriting the ops that no target has, or that trap, in terms of ones that all have.

Half precision is computed in float32 and rounded after each op. A back end's subclass adds its own rewrites.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

from quantir.loops.expr import BF16, F16, F32, Const, DType, Expr, Op, Reduce, apply, const, select
from quantir.loops.node import Node, rewrite

E = TypeVar("E", bound=Expr)

_HALVES = (F16, BF16)
_SIGNED_DIVISIONS = ("arith.divsi", "arith.floordivsi", "arith.ceildivsi")
_OTHER_DIVISIONS = ("arith.divui", "arith.ceildivui", "arith.remsi", "arith.remui")


class Legalizer:
    def simplify(self, op: Op) -> Expr | None:
        """A cheaper spelling of an op whose operands are not yet rewritten."""
        return None

    def widen(self, value: Expr) -> Expr:
        return value.to(F32)

    def narrow(self, value: Expr, dtype: DType) -> Expr:
        return value.to(dtype)

    def approximate(self, op: Op) -> Expr:
        """The target's way to compute an op that is otherwise legal."""
        return op

    def legalize(self, expr: E, done: dict[Node, Node] | None = None) -> E:
        done = {} if done is None else done
        return rewrite(expr, functools.partial(self._legalize_node, done), done)

    def _legalize_node(self, done: dict[Node, Node], node: Node) -> Expr | None:
        if not isinstance(node, Op | Reduce):
            return None
        if isinstance(node, Op) and (simpler := self.simplify(node)):
            return self.legalize(simpler, done)
        parts = [self.legalize(part, done) for part in node.parts if isinstance(part, Expr)]
        if isinstance(node, Op) and node.name in ("arith.select", "arith.bitcast"):
            return apply(node.name, *parts, dtype=node.dtype)
        wide = [self.widen(part) if part.dtype in _HALVES else part for part in parts]
        dtype = F32 if node.dtype in _HALVES else node.dtype
        result: Expr
        if isinstance(node, Reduce):
            result = Reduce(node.combiner, node.over, *wide)
        elif node.name in ("arith.extf", "arith.truncf"):
            result = wide[0].to(dtype)
        else:
            result = self._expand(apply(node.name, *wide, dtype=dtype, predicate=node.predicate))
        return self.narrow(result, node.dtype) if node.dtype in _HALVES else result

    def _expand(self, op: Expr) -> Expr:
        if isinstance(op, Op) and op.name in _SIGNED_DIVISIONS + _OTHER_DIVISIONS:
            return _divide_without_trapping(op)
        if isinstance(op, Op) and op.name in _EXPANSIONS:
            op = _EXPANSIONS[op.name](*op.operands)
        return self.approximate(op) if isinstance(op, Op) else op


def _divide_without_trapping(op: Op) -> Expr:
    """A masked-off lane may divide by zero, and the least integer divided by -1 overflows."""
    dividend, divisor = op.operands
    minus_one = divisor.compare("eq", -1) if op.name.endswith("si") else divisor.compare("eq", 0)
    result = apply(op.name, dividend, select(minus_one | divisor.compare("eq", 0), divisor.like(1), divisor))
    return select(minus_one, dividend * -1, result) if op.name in _SIGNED_DIVISIONS else result


def _multiply_out(base: Expr, exponent: int) -> Expr:
    if exponent < 0:
        return base.like(1) / _multiply_out(base, -exponent)
    if exponent < 2:
        return base if exponent else base.like(1)
    root = _multiply_out(base, exponent // 2)
    return root * root * base if exponent % 2 else root * root


def _float_power(base: Expr, exponent: Expr) -> Expr:
    if isinstance(exponent, Const) and exponent.value in range(-2, 5):
        return _multiply_out(base, int(exponent.value))
    if isinstance(exponent, Const) and abs(exponent.value) == 0.5:
        return apply("math.sqrt", base) if exponent.value > 0 else base.like(1) / apply("math.sqrt", base)
    return apply("math.powf", base, exponent)


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    """By squaring. A negative power is zero, unless the base is 1 or -1."""
    result, square = base.like(1), base
    for bit in range(8 * exponent.dtype.itemsize - 1):
        result, square = (
            select((exponent >> bit & 1).compare("ne", 0), result * square, result),
            square * square,
        )
    vanishes = exponent.compare("slt", 0) & base.compare("ne", 1) & base.compare("ne", -1)
    return select(vanishes, const(0, base.dtype), result)


_EXPANSIONS: dict[str, Callable[..., Expr]] = {
    "math.rsqrt": lambda x: x.like(1) / apply("math.sqrt", x),
    "math.powf": _float_power,
    "math.fpowi": lambda x, n: _float_power(x, n.cast("sitofp", x.dtype)),
    "math.ipowi": _integer_power,
    "math.isnan": lambda x: x.compare("uno", x),
    "math.isinf": lambda x: apply("math.absf", x).compare("oeq", float("inf")),
    "math.isfinite": lambda x: apply("math.absf", x).compare("olt", float("inf")),
    "math.clampf": lambda x, low, high: apply("arith.minimumf", apply("arith.maximumf", x, low), high),
}
