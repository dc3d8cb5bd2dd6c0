"""Looking up what is a long function of one byte, such as a quantized SiLU, in a table of its 256 values."""

from __future__ import annotations

import numpy as np
from torch_mlir import ir

from quantir.backends.cpu.builder import Builder, width_of
from quantir.ir.scalar_ops import TRANSCENDENTAL
from quantir.loops.evaluate import evaluate, is_evaluable
from quantir.loops.expr import I8, I64, Expr, Op, apply, value_of
from quantir.loops.index import Var
from quantir.loops.node import Node, find, rewrite
from quantir.loops.tensors import Constant
from quantir.runtime.targets import Target

LOOK_UP = "table.look_up"
"""The entry for an unsigned byte, in the table whose first element is the second operand."""

_FEWEST_OPS = 18
"""Fewer than this, as in a plain requantize, take no longer than a lookup."""

_SHUFFLED = 32
"""The bytes that one `vpshufb` looks up, in 16 entries."""

Sources = dict[Expr, frozenset[Expr] | None]


def tabulate(expr: Expr, sources: Sources | None = None) -> Expr:
    """`expr` with a lookup for each of its bytes that another byte alone decides."""
    known: Sources = {} if sources is None else sources

    def replace(node: Node) -> Expr | None:
        if (
            not isinstance(node, Op)
            or node.dtype != I8
            or not (found := _sources(node, known))
            or node in found
        ):
            return None
        (code,), byte = found, Var(256)
        function = rewrite(node, lambda part: value_of(byte).to(I8) if part is code else None)
        ops = [op.name for op in find(Op, function) if op.vars]
        if (len(ops) < _FEWEST_OPS and TRANSCENDENTAL.keys().isdisjoint(ops)) or not is_evaluable(function):
            return None
        return apply(LOOK_UP, tabulate(code, known), _table(evaluate([byte], function))[(0,)])

    return rewrite(expr, replace)


def _sources(expr: Expr, known: Sources) -> frozenset[Expr] | None:
    """The earliest byte that decides `expr`, none if it is a constant, or None if no one byte does."""
    if expr not in known:
        found: frozenset[Expr] | None = None
        if isinstance(expr, Op):
            parts = [_sources(operand, known) for operand in expr.operands]
            found = None if None in parts else frozenset[Expr]().union(*filter(None, parts))
        elif not expr.vars and is_evaluable(expr):
            found = frozenset()
        if found is None or len(found) > 1:
            found = frozenset([expr]) if expr.dtype == I8 else None
        known[expr] = found
    return known[expr]


def _table(values: np.ndarray) -> Constant:
    """The values, and then each 16 of them XORed with the 16 before in the same half."""
    blocks = values.reshape(2, 8, 16)
    differences = blocks ^ np.pad(blocks, [(0, 0), (1, 0), (0, 0)])[:, :-1]
    return Constant(np.concatenate([values, differences.reshape(-1)]))


def emit_look_up(build: Builder, target: Target, codes: ir.Value, table: ir.Value) -> ir.Value:
    width = width_of(codes)
    if width and width % (_SHUFFLED // 2) == 0 and target.has("avx2"):
        starts = range(0, width, _SHUFFLED)
        parts = [build.shuffle(codes, (lane % width for lane in range(at, at + _SHUFFLED))) for at in starts]
        return build.shuffle(build.join([_by_shuffles(build, part, table) for part in parts]), range(width))
    places = (
        build.op("arith.extui", build.lane(codes, lane), result=build.type(I64)) for lane in range(width or 1)
    )
    entries = [build.load(build.offset(table, place), build.type(I8), invariant=True) for place in places]
    return build.gather_lanes(entries) if width else entries[0]


def _by_shuffles(build: Builder, codes: ir.Value, table: ir.Value) -> ir.Value:
    """`vpshufb` gives zero for a negative place. So a code collects the differences up to its own block."""
    result = build.splat(build.constant(0, I8), _SHUFFLED)
    for half in (0, 1):
        places = build.elementwise("arith.xori", codes, build.constant(-128 * half, I8))
        for start in range(256 + 128 * half, 384 + 128 * half, 16):
            block = build.load(build.offset(table, start), build.type(I8, 16), invariant=True)
            found = build.intrinsic(
                "x86.avx2.pshuf.b", codes.type, build.shuffle(block, [*range(16)] * 2), places
            )
            result = build.op("arith.xori", result, found)
            places = build.elementwise("llvm.intr.ssub.sat", places, build.constant(16, I8))
    return result
