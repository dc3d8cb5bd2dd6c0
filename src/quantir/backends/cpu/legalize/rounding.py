"""A cheaper spelling of the last steps of a quantize, which ends nearly every integer kernel.

    fptosi(clamp(roundeven(x) + zero_point, low, high))
    ->  round_to_integer(clamp(x, low - zero_point, high - zero_point)) + zero_point

Rounding is monotonic and the bounds are whole numbers, so clamping first gives the same code, and one
instruction can then both round and convert. NaN gives `low` either way. A dequantize that follows in the same
kernel cancels the zero point. On x86, the instructions that pack integers into bytes do the lower clamp of a
uint8 for free, and the upper one too if the value is known to fit an i32.
"""

from __future__ import annotations

import numpy as np
from torch_mlir import ir

from quantir.backends.cpu.builder import Builder, width_of
from quantir.loops.expr import F32, I8, I16, I32, Expr, Op, apply, const, select
from quantir.loops.ranges import Range, float_magnitude, value_range
from quantir.loops.transforms.quantizes import Quantize, match_quantize
from quantir.runtime.targets import Target

ROUND = "llvm.intr.lrint"
"""To the nearest i32, ties to even. On x86, NaN and whatever is too large give the least i32."""

CLAMP_AND_ROUND = "neon.clamp_and_round"
"""A float, held between two bounds, to the nearest i32. It takes three instructions, where LLVM finds six."""

PACK = "x86.pack"
"""An i32 saturated to uint8."""

_PACKS = {16: "x86.avx512.pack{}.512", 8: "x86.avx2.pack{}"}


def _round(quantize: Quantize, target: Target, *, packed: bool = False) -> Expr:
    """If the result is to be `packed`, it is clamped only as far as needed for that not to overflow."""
    scaled, zero_point, codes = quantize
    x = quantize.without_division() if target.has("fma") or target.has("neon") else scaled
    if packed and float_magnitude(scaled) < 2**30:
        return apply(ROUND, x, dtype=I32) + zero_point
    # The quarter changes no result. It keeps the bound from being zero, against which LLVM needs two ops.
    low, high = (const(end, F32) - zero_point.cast("sitofp", F32) for end in (codes.low - 0.25, codes.high))
    if target.has("neon"):
        return apply(CLAMP_AND_ROUND, x, low, high, dtype=I32) + zero_point
    x = x if packed else select(x.compare("ogt", low), x, low)
    return apply(ROUND, select(high.compare("olt", x), high, x), dtype=I32) + zero_point


def simplify_quantize(op: Op, target: Target) -> Expr | None:
    """A replacement for `op`, if it is the conversion that ends a quantize, or a cast of that."""
    match op:
        case Op(
            name="arith.extui" | "arith.extsi", operands=(Op(name="arith.trunci", operands=(x,)) as codes,)
        ):
            kept = Range.of(np.dtype(f"{'u' if op.name == 'arith.extui' else 'i'}{codes.dtype.itemsize}"))
            if (found := match_quantize(x)) and kept.covers(found.codes):
                return _round(found, target).to(op.dtype)
        case Op(name="arith.trunci", operands=(x,)) if op.dtype == I8 and target.has("avx2"):
            if (
                (found := match_quantize(x))
                and found.codes == (0, 255)
                and value_range(found.zero_point).low >= 0
            ):
                return apply(PACK, _round(found, target, packed=True), dtype=I8)
        case Op(name="arith.trunci", operands=(Op(name="arith.extui", operands=(Op() as codes,)),)):
            if op.dtype == I16 and codes.dtype == I8 and (packed := simplify_quantize(codes, target)):
                return packed.cast("extui", I16)
    found = match_quantize(op)
    return _round(found, target) if found else None


def emit_clamp_and_round(build: Builder, x: ir.Value, low: ir.Value, high: ir.Value) -> ir.Value:
    """Unlike `maxnum`, `maximumnum` gives `low` for a signalling NaN too."""
    width = width_of(x)
    clamped = build.op("llvm.intr.minnum", build.intrinsic("maximumnum", x.type, x, low), high)
    if not width or width % 4:
        return build.op(ROUND, clamped, result=build.type(I32, width))
    parts = build.split(clamped, width // 4)
    return build.join([build.intrinsic("aarch64.neon.fcvtns", build.type(I32, 4), part) for part in parts])


def emit_pack(build: Builder, target: Target, value: ir.Value) -> ir.Value:
    width, lanes = width_of(value), target.vector_bytes // 4
    if width is None or width < 2 * lanes or width & (width - 1) or width > 4 * lanes:
        clamped = build.elementwise(
            "arith.minsi",
            build.elementwise("arith.maxsi", value, build.constant(0, I32)),
            build.constant(255, I32),
        )
        return build.op("arith.trunci", clamped, result=build.type(I8, width))
    parts = [build.shuffle(value, range(first, first + lanes)) for first in range(0, width, lanes)]
    pairs = zip(parts[::2], parts[1::2], strict=True)
    words = [
        build.intrinsic(_PACKS[lanes].format("ssdw"), build.type(I16, 2 * lanes), *pair) for pair in pairs
    ]
    packed = build.intrinsic(_PACKS[lanes].format("uswb"), build.type(I8, 4 * lanes), words[0], words[-1])
    # Each 16 bytes now hold four lanes of each part in turn.
    order = (4 * quad + part for part in range(len(parts)) for quad in range(lanes // 4))
    return build.bitcast(
        build.shuffle(build.bitcast(packed, build.type(I32, lanes)), order), build.type(I8, width)
    )
