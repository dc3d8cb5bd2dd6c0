"""Looking up what is a long function of one byte, such as a quantized SiLU, in a table of its 256 values.

A weight's 4-bit code is looked up in 16 entries, which registers hold.
"""

from __future__ import annotations

import numpy as np
from torch_mlir import ir

from quantir.backends.cpu.builder import Builder, width_of
from quantir.ir.scalar_ops import TRANSCENDENTAL
from quantir.loops.evaluate import evaluate, is_evaluable
from quantir.loops.expr import F32, I8, I32, I64, DType, Expr, Op, apply, value_of
from quantir.loops.index import Var
from quantir.loops.node import Node, find, rewrite
from quantir.loops.tensors import Constant
from quantir.runtime.targets import Target

LOOK_UP = "table.look_up"
"""The entry for an unsigned byte, in the table whose first element is the second operand."""

LOOK_UP_FLOAT = "table.look_up_float"
"""The same for an i32 below 16, in a table of float32."""

LOOK_UP_BYTES = "table.look_up_bytes"
"""The same for each byte of an i32, all below 16, in a table of bytes."""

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
    if target.has("neon") and (parts := _parts(build, codes, 16) or _parts(build, codes, 8)):
        return build.join([_by_tbl(build, part, table) for part in parts])
    return _by_lanes(build, codes, table, I8)


def emit_look_up_float(build: Builder, target: Target, codes: ir.Value, table: ir.Value) -> ir.Value:
    def permuted(name: str, part: ir.Value, first: int = 0) -> ir.Value:
        type_ = build.type(F32, width_of(part))
        entries = build.load(build.offset(table, first, F32), type_, invariant=True)
        return build.intrinsic(name, type_, entries, part)

    def in_halves(part: ir.Value) -> ir.Value:
        low, high = (permuted("x86.avx2.permps", part, first) for first in (0, 8))
        is_high = build.bitcast(build.elementwise("arith.shli", part, build.constant(28, I32)), low.type)
        return build.intrinsic("x86.avx.blendv.ps.256", low.type, low, high, is_high)

    if target.has("avx512bw") and (parts := _parts(build, codes, 16)):
        return build.join([permuted("x86.avx512.permvar.sf.512", part) for part in parts])
    if target.has("avx2") and (parts := _parts(build, codes, 8)):
        return build.join([in_halves(part) for part in parts])
    if target.has("neon") and (parts := _parts(build, codes, 4)):
        return build.join([_floats_by_tbl(build, part, table) for part in parts])
    return _by_lanes(build, codes, table, F32)


def emit_look_up_bytes(build: Builder, target: Target, words: ir.Value, table: ir.Value) -> ir.Value:
    codes = build.bitcast(words, build.type(I8, I32.itemsize * (width_of(words) or 1)))
    if not target.has("avx2") or not (parts := _parts(build, codes, _SHUFFLED)):
        return build.bitcast(_by_lanes(build, codes, table, I8), words.type)
    return build.bitcast(build.join([_shuffled(build, part, table) for part in parts]), words.type)


def _parts(build: Builder, vector: ir.Value, lanes: int) -> list[ir.Value]:
    """`vector` cut into those of one register, or nothing if it does not divide so."""
    width = width_of(vector) or 1
    return [
        build.shuffle(vector, range(at, at + lanes)) for at in range(0, 0 if width % lanes else width, lanes)
    ]


def _shuffled(build: Builder, places: ir.Value, table: ir.Value) -> ir.Value:
    entries = build.load(table, build.type(I8, 16), invariant=True)
    return build.intrinsic("x86.avx2.pshuf.b", places.type, build.shuffle(entries, [*range(16)] * 2), places)


def _by_lanes(build: Builder, codes: ir.Value, table: ir.Value, dtype: DType) -> ir.Value:
    width = width_of(codes)
    places = (
        build.op("arith.extui", build.lane(codes, lane), result=build.type(I64)) for lane in range(width or 1)
    )
    found = [build.load(build.offset(table, at, dtype), build.type(dtype), invariant=True) for at in places]
    return build.gather_lanes(found) if width else found[0]


def _by_shuffles(build: Builder, codes: ir.Value, table: ir.Value) -> ir.Value:
    """`vpshufb` gives zero for a negative place. So a code collects the differences up to its own block."""
    result = build.splat(build.constant(0, I8), _SHUFFLED)
    for half in (0, 1):
        places = build.elementwise("arith.xori", codes, build.constant(-128 * half, I8))
        for start in range(256 + 128 * half, 384 + 128 * half, 16):
            result = build.op("arith.xori", result, _shuffled(build, places, build.offset(table, start)))
            places = build.elementwise("llvm.intr.ssub.sat", places, build.constant(16, I8))
    return result


def _registers(build: Builder, table: ir.Value, first: int) -> list[ir.Value]:
    """The 64 bytes of `table` from `first` on, which is the most that one `tbl` or `tbx` looks up in."""
    places = (build.offset(table, start) for start in range(first, first + 64, 16))
    return [build.load(place, build.type(I8, 16), invariant=True) for place in places]


def _by_tbl(build: Builder, codes: ir.Value, table: ir.Value) -> ir.Value:
    """`tbx` leaves a lane as it is if its place is out of range."""
    result = build.intrinsic("aarch64.neon.tbl4", codes.type, *_registers(build, table, 0), codes)
    for first in (64, 128, 192):
        places = build.elementwise("arith.xori", codes, build.constant(np.uint8(first).view(I8), I8))
        result = build.intrinsic(
            "aarch64.neon.tbx4", codes.type, result, *_registers(build, table, first), places
        )
    return result


def _floats_by_tbl(build: Builder, codes: ir.Value, table: ir.Value) -> ir.Value:
    """The entry for a code `c` is the bytes from `4 * c` to `4 * c + 3`."""
    firsts = build.elementwise("arith.muli", codes, build.constant(0x04040404, I32))
    places = build.bitcast(
        build.elementwise("arith.addi", firsts, build.constant(0x03020100, I32)), build.type(I8, 16)
    )
    found = build.intrinsic("aarch64.neon.tbl4", places.type, *_registers(build, table, 0), places)
    return build.bitcast(found, build.type(F32, 4))


EMITTERS = {LOOK_UP: emit_look_up, LOOK_UP_FLOAT: emit_look_up_float, LOOK_UP_BYTES: emit_look_up_bytes}
