"""Emitting one arith or math op, on scalars or vectors."""

from __future__ import annotations

import numpy as np
from torch_mlir import ir

from quantir.backends.cpu.builder import Builder, width_of
from quantir.backends.cpu.codegen.frame import Frame
from quantir.backends.cpu.contractions import depthwise
from quantir.backends.cpu.legalize import rounding, tables
from quantir.ir.scalar_ops import TRANSCENDENTAL
from quantir.loops.expr import F16, F32, Const, DType, Op
from quantir.loops.index import Var
from quantir.loops.tensors import tensors_read
from quantir.runtime.targets import Target


def emit_op(frame: Frame, target: Target, op: Op, values: list[ir.Value], lane: Var | None) -> ir.Value:
    """`lane` numbers the lanes of the vectors."""
    build = frame.build
    if op.name == depthwise.DOT_PAIRS:
        return depthwise.emit_dot_pairs(build, op, values, lane)
    if op.name in tables.EMITTERS:
        return tables.EMITTERS[op.name](build, target, values[0], frame.value(*tensors_read(op.operands[1])))
    operands, width = build.align(*values)
    result = build.type(op.dtype, width)
    if op.predicate is not None:
        return build.compare(op.predicate, *operands)
    if op.name == rounding.PACK:
        return rounding.emit_pack(build, target, operands[0])
    if op.name == rounding.CLAMP_AND_ROUND:
        return rounding.emit_clamp_and_round(build, *operands)
    if op.name == depthwise.MULTIPLY_WORDS:
        return depthwise.emit_multiply_words(build, *operands)
    if op.name == "arith.bitcast":
        return build.bitcast(operands[0], result)
    if op.name in ("arith.maximumf", "arith.minimumf"):
        return _extremum(build, op, operands)
    if op.name in ("arith.extf", "arith.truncf") and F16 in (op.dtype, op.operands[0].dtype):
        half = ir.VectorType.get([width], ir.F16Type.get()) if width else ir.F16Type.get()
        if op.dtype == F16:
            return build.bitcast(build.op(op.name, operands[0], result=half), result)
        return build.op(op.name, build.bitcast(operands[0], half), result=result)
    if op.name == "arith.remf":
        return _remainder(frame, op.dtype, *operands)
    if op.name in TRANSCENDENTAL:
        return _call_by_lane(frame, op.name.removeprefix("math.").replace("powf", "pow"), op.dtype, *operands)
    return build.op(op.name, *operands, result=result)


def _call_by_lane(frame: Frame, name: str, dtype: DType, *operands: ir.Value) -> ir.Value:
    """Call the C library, a lane at a time."""
    build, width = frame.build, width_of(operands[0])
    name += "f" if dtype == F32 else ""
    lanes = [frame.call_library(name, *(build.lane(x, lane) for x in operands)) for lane in range(width or 1)]
    return build.gather_lanes(lanes) if width else lanes[0]


def _remainder(frame: Frame, dtype: DType, x: ir.Value, y: ir.Value) -> ir.Value:
    """C's `fmod`, which is called only if a quotient is huge or an operand is not finite.

    A smaller quotient, rounded and then truncated, is right or one too large. What it leaves is no larger
    than the divisor, so a fused multiply-add gives that exactly.
    """
    build = frame.build
    top, bottom = build.op("math.absf", x), build.op("math.absf", y)
    quotient = build.op("math.trunc", build.op("arith.divf", top, bottom))
    rest = build.op("math.fma", build.op("arith.negf", quotient), bottom, top)
    is_negative = build.compare("olt", rest, build.constant(0, dtype))
    mended = build.op("arith.select", is_negative, build.op("arith.addf", rest, bottom), rest)
    is_huge = build.compare("oge", quotient, build.constant(1 / np.finfo(dtype).eps, dtype))
    is_hard = build.op("arith.ori", is_huge, build.compare("uno", rest, rest))
    return build.choose(
        build.any(is_hard) if width_of(x) else is_hard,
        x.type,
        lambda: _call_by_lane(frame, "fmod", dtype, x, y),
        lambda: build.op("math.copysign", mended, x),
    )


def _extremum(build: Builder, op: Op, operands: list[ir.Value]) -> ir.Value:
    """A maximum or minimum that keeps NaNs but, like the frameworks' own, does not order the two zeros.

    Against a constant that is one instruction, where LLVM's full IEEE version takes six. Otherwise a NaN
    sets every bit of the result, which takes two more and no blend or branch.
    """
    is_number = [isinstance(x, Const) and not np.isnan(x.value) for x in op.operands]
    a, b = reversed(operands) if is_number[1] else operands
    chosen = build.op(
        "arith.select", build.compare("ogt" if op.name == "arith.maximumf" else "olt", a, b), a, b
    )
    if any(is_number):
        return chosen
    all_ones = build.constant(np.array(-1, f"i{op.dtype.itemsize}").view(op.dtype), op.dtype)
    return build.elementwise("arith.select", build.compare("uno", a, a), all_ones, chosen)
