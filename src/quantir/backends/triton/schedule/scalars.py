"""Sizes and conditions. The host computes those that need only other sizes, and a kernel the rest."""

from __future__ import annotations

from dataclasses import replace

from quantir.backends.triton.schedule.grouping import lone_kernel
from quantir.loops.expr import BOOL, I64, Computed, Const, Guard, IndexValue, NonNegative, Op
from quantir.loops.graph import Scalar, Statement
from quantir.loops.index import ONE, Index, Quotient, Symbol
from quantir.loops.nests import Nest
from quantir.loops.node import Node, walk
from quantir.loops.tensors import Tensor

_RELATIONS = {"eq": "==", "ne": "!=", "slt": "<", "sle": "<=", "sgt": ">", "sge": ">="}
_OPS = {
    "arith.addi": "({} + {})",
    "arith.subi": "({} - {})",
    "arith.muli": "({} * {})",
    "arith.andi": "({} & {})",
    "arith.ori": "({} | {})",
    "arith.xori": "({} ^ {})",
    "arith.maxsi": "max({}, {})",
    "arith.minsi": "min({}, {})",
    "arith.select": "({1} if {0} else {2})",
    "arith.extui": "int({})",
}
_ON_BOOLS = ("arith.andi", "arith.ori", "arith.xori", "arith.select", "arith.extui")


def in_python(op: Op) -> str | None:
    """The format of an op on sizes or on truth values."""
    types = {each.dtype for each in (op, *op.operands)}
    if not types <= {BOOL, I64} or (op.operands[-1].dtype == BOOL and op.name not in _ON_BOOLS):
        return None
    return f"({{}} {_RELATIONS[op.predicate]} {{}})" if op.predicate in _RELATIONS else _OPS.get(op.name)


def _suits_host(node: Node) -> bool:
    if isinstance(node, Op):
        return in_python(node) is not None
    if isinstance(node, Const):
        return node.dtype in (BOOL, I64)
    return isinstance(node, Index | Symbol | Quotient | Computed | IndexValue | NonNegative | Guard)


def on_host(statement: Scalar) -> list[Statement]:
    """`statement`, or a kernel that stores its value and then a statement that waits for that."""
    if all(map(_suits_host, walk(statement.expr))):
        return [statement]
    place = Tensor((ONE,), statement.expr.dtype)[(0,)]
    return [lone_kernel(Nest((), place, statement.expr)), replace(statement, expr=place)]
