"""Rewriting the ops that a CPU lacks, does slowly or traps on, in terms of ones that it has."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

from quantir.backends.cpu.legalize import approximations, half_precision, rounding, via_double
from quantir.loops.expr import BF16, F16, F32, Const, Expr, Op, Reduce, apply, const, select
from quantir.loops.node import Node, rewrite
from quantir.runtime.targets import Target

E = TypeVar("E", bound=Expr)

_HALVES = (F16, BF16)
_FLOAT32 = approximations.FLOAT32 | via_double.FLOAT32
_SIGNED_DIVISIONS = ("arith.divsi", "arith.floordivsi", "arith.ceildivsi")
_OTHER_DIVISIONS = ("arith.divui", "arith.ceildivui", "arith.remsi", "arith.remui")


def legalize(expr: E, target: Target, done: dict[Node, Node] | None = None) -> E:
    done = {} if done is None else done
    return rewrite(expr, functools.partial(_legalize_node, target, done), done)


def _legalize_node(target: Target, done: dict[Node, Node], node: Node) -> Expr | None:
    if not isinstance(node, Op | Reduce):
        return None
    if isinstance(node, Op) and (simpler := rounding.simplify_quantize(node, target)):
        return legalize(simpler, target, done)
    parts = [legalize(part, target, done) for part in node.parts if isinstance(part, Expr)]
    if isinstance(node, Reduce):
        wide = [_widen(part, target) for part in parts]
        return _narrow(Reduce(node.combiner, node.over, *wide), node, target)
    if node.name in ("arith.select", "arith.bitcast"):
        return apply(node.name, *parts, dtype=node.dtype)
    wide, dtype = [_widen(part, target) for part in parts], F32 if node.dtype in _HALVES else node.dtype
    if node.name in ("arith.extf", "arith.truncf"):
        return _narrow(wide[0].to(dtype), node, target)
    return _narrow(_expand(apply(node.name, *wide, dtype=dtype, predicate=node.predicate)), node, target)


def _widen(value: Expr, target: Target) -> Expr:
    return half_precision.widen(value, target) if value.dtype in _HALVES else value


def _narrow(value: Expr, original: Expr, target: Target) -> Expr:
    return half_precision.narrow(value, original.dtype, target) if original.dtype in _HALVES else value


def _expand(op: Expr) -> Expr:
    if not isinstance(op, Op):
        return op
    if op.name in _SIGNED_DIVISIONS + _OTHER_DIVISIONS:
        return _divide_without_trapping(op)
    if op.dtype == F32 and op.name in _FLOAT32:
        return _FLOAT32[op.name](*op.operands)
    return _EXPANSIONS[op.name](*op.operands) if op.name in _EXPANSIONS else op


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
    return via_double.power(base, exponent) if base.dtype == F32 else apply("math.powf", base, exponent)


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
