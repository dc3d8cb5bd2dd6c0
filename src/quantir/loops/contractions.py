"""Reading a contraction for every back end: its batch, rows, columns and K, and its zero points."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from quantir.loops.expr import BF16, F16, F32, Computed, Expr, Op, Reduce, is_float
from quantir.loops.graph import Stage, Stages
from quantir.loops.index import ONE, Var, extent
from quantir.loops.node import Node, find
from quantir.loops.ranges import Range, value_range
from quantir.loops.tensors import Constant, Load, tensors_read
from quantir.loops.weights import Stack, spell_out_weight

_MULTIPLY = {"arith.addi": "arith.muli", "arith.addf": "arith.mulf"}


@dataclass(frozen=True)
class Contraction:
    """The sum over `k` of `lhs * rhs`. Only `lhs` varies along `rows`, and only `rhs` along `columns`.

    If one side is a weight it is `rhs`, spelled out down to its constants, and over the axes of its `stack`.
    Half precision is widened to float32.
    """

    node: str
    batch: tuple[Var, ...]
    rows: tuple[Var, ...]
    columns: tuple[Var, ...]
    k: tuple[Var, ...]
    lhs: Expr
    rhs: Expr
    stack: Stack = field(default_factory=Stack)


def match_contraction(stage: Stage, stages: Stages) -> Contraction | None:
    total = stage.expr
    if not isinstance(total, Reduce) or not isinstance(total.body, Op) or not total.over:
        return None
    if total.body.name != _MULTIPLY.get(total.combiner):
        return None
    loops = [var for var in stage.vars if var.size is not ONE]
    lhs, rhs = (side.to(F32) if side.dtype in (F16, BF16) else side for side in total.body.operands)
    if not lhs.vars & rhs.vars >= set(total.over):
        return None
    stack = Stack()
    if weight := spell_out_weight(rhs, stages):
        rhs, stack = weight
    elif (weight := spell_out_weight(lhs, stages)) and not _has_window(lhs):
        lhs, (rhs, stack) = rhs, weight
    return Contraction(
        stage.tensor.node,
        batch=tuple(var for var in loops if var in rhs.vars and var in lhs.vars),
        rows=tuple(var for var in loops if var not in rhs.vars),
        columns=tuple(var for var in loops if var in rhs.vars and var not in lhs.vars),
        k=total.over,
        lhs=lhs,
        rhs=rhs,
        stack=stack,
    )


def sum_over(k: Sequence[Var], term: Expr) -> Expr:
    return Reduce("arith.addf" if is_float(term.dtype) else "arith.addi", tuple(k), term, term.like(0))


def is_compressed(weight: Expr, grid: Sequence[Var]) -> bool:
    """Whether the constants behind a float weight, such as codes and scales, take less room than it does."""
    largest = max(tensors_read(weight), key=lambda tensor: tensor.bytes.estimate(), default=None)
    narrow = largest is not None and largest.dtype.itemsize < weight.dtype.itemsize
    stored = sum(tensor.bytes.estimate() for tensor in tensors_read(weight))
    return narrow or stored * 2 <= extent(grid).estimate() * weight.dtype.itemsize


def is_table_entry(node: Node) -> bool:
    """Whether this reads a format's table of values at a code."""
    if not isinstance(node, Load) or not isinstance(node.tensor, Constant) or len(node.indices) != 1:
        return False
    return isinstance(code := node.indices[0].atom, Computed) and code.bounds() is not None


def split_zero_point(side: Expr, k: Sequence[Var]) -> tuple[Expr, Expr]:
    """An integer `side` as `codes - zero_point`, for a zero point that is the same all along `k`, or is 0."""
    match side:
        case Op(name="arith.subi", operands=(codes, zero_point)) if zero_point.vars.isdisjoint(k):
            return codes, zero_point
    return side, side.like(0)


def shift_into(side: Expr, k: Sequence[Var], exact: Range) -> tuple[Expr, Expr | None, Range] | None:
    """An integer `side` as `stored - offset`, with `stored` in the range `exact`; and the values it takes."""
    if exact.covers(values := value_range(side)):
        return side, None, values
    codes, zero_point = split_zero_point(side, k)
    low, high = value_range(codes)
    shift = max(exact.low - low, 0) + min(exact.high - high, 0)
    shifted = Range(low + shift, high + shift)
    return (codes + shift, zero_point + shift, shifted) if exact.covers(shifted) else None


def _has_window(side: Expr) -> bool:
    return any(len(position.vars) > 1 for load in find(Load, side) for position in load.indices)
