"""A depthwise convolution of bytes: in 16-bit words on Arm, and two taps at a time on x86.

Interleaving the bytes of two taps lets one `vpmaddubsw` multiply and add both. Each weight is cut into two
small digits, `w = high * base + low`, so that a 3x3 window's sum for either digit fits 16 bits. One
`vpmaddwd` then joins the two sums.

x86 interleaves within each half of a register, so 32 channels come out in another order. The digits are
stored in that order, and the sums are put right once, at the end. A table of whole weights serves any other
vector.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import vector

from quantir.backends.cpu.builder import Builder, width_of
from quantir.loops.contractions import Contraction, split_zero_point, sum_over
from quantir.loops.evaluate import Array, evaluate, is_evaluable
from quantir.loops.expr import I8, I16, I32, Expr, Op, Reduce, apply
from quantir.loops.index import Var, each_value, extent, substitute
from quantir.loops.ranges import Range, value_range
from quantir.loops.tensors import Constant, Load
from quantir.runtime.targets import Target

DOT_PAIRS = "x86.dot_pairs"
"""Of 2n unsigned bytes, n words of two weights, and n words of `_digits`: the sum of the 2n products."""

MULTIPLY_WORDS = "neon.multiply_words"
"""The i32 product of two i16."""

_BASE, _PAIRS_PER_SUM = 25, 5
"""No digit passes 12, so ten products add up to at most 10 * 255 * 12 = 30600."""

_WEIGHTS = Range(-(_BASE**2 // 2), _BASE**2 // 2)

_MOST_TAPS = 25
"""That are written out. The rows of a larger window stay a loop."""

_ORDER = [16 * half + 4 * quad + lane for quad in range(4) for half in range(2) for lane in range(4)]
"""The channels in the lanes of four vectors of sums."""

_BLOCK = len(_ORDER)


def suits_pairs(contraction: Contraction, target: Target) -> bool:
    """Whether it has a filter of 9-bit weights for each channel, and its channels fill whole vectors."""
    if (
        not target.has("avx2")
        or contraction.columns
        or contraction.stack.axes
        or len(contraction.batch) != 1
        or contraction.rhs.dtype != I32
    ):
        return False
    channels = contraction.batch[0].size.static or 0
    return (
        channels >= _BLOCK
        and (channels % _BLOCK).bit_count() <= 1
        and is_evaluable(contraction.rhs)
        and 1 < contraction.k[-1].size.estimate() <= _MOST_TAPS
        and _WEIGHTS.covers(value_range(contraction.rhs))
    )


def suits_words(contraction: Contraction, target: Target) -> bool:
    """Whether `smlal` can take its sides as 16-bit words. NEON multiplies 32-bit ones at half that rate."""
    sides = (contraction.lhs, contraction.rhs)
    return (
        target.has("neon")
        and bool(contraction.batch)
        and is_evaluable(contraction.rhs)
        and all(side.dtype == I32 and Range.of(I16).covers(value_range(side)) for side in sides)
    )


def dot_in_words(contraction: Contraction, weights: Expr) -> Expr:
    """The sum, with `weights` as i16 in place of its right side."""
    codes, zero_point = (each.to(I16) for each in split_zero_point(contraction.lhs, contraction.k))
    return sum_over(contraction.k, apply(MULTIPLY_WORDS, codes - zero_point, weights, dtype=I32))


def emit_multiply_words(build: Builder, a: ir.Value, b: ir.Value) -> ir.Value:
    """Given plain ops, LLVM finds that it need not narrow the activations, and multiplies in 32 bits."""
    width = width_of(a)
    if not width or width % 4:
        return build.op(
            "arith.muli", *(build.op("arith.extsi", x, result=build.type(I32, width)) for x in (a, b))
        )
    parts = zip(build.split(a, width // 4), build.split(b, width // 4), strict=True)
    return build.join([build.intrinsic("aarch64.neon.smull", build.type(I32, 4), *part) for part in parts])


def dot_in_pairs(contraction: Contraction, codes: Expr) -> Expr:
    """The sum of the unsigned `codes` times the weights."""
    k, (channel,) = contraction.k, contraction.batch
    outer, taps = ((), k) if extent(k).estimate() <= _MOST_TAPS else (k[:-1], k[-1:])
    count, channels = extent(taps).estimate(), channel.size.estimate()
    weights = evaluate([*k, channel], contraction.rhs).astype(I16).reshape(-1, count, channels)
    weights = np.pad(weights, [(0, 0), (0, count % 2), (0, -channels % (4 * _BLOCK))])
    pairs = np.stack([weights[:, ::2], weights[:, 1::2]], -1)
    shape = (*(var.size.estimate() for var in outer), *pairs.shape[1:3])
    tables = (Constant(each.reshape(-1).view(I32).reshape(shape)) for each in (pairs, _digits(pairs)))
    right = [table[*outer, pair, channel] for table in tables for pair in range(shape[-2])]
    left = [*(substitute(codes, at) for at in each_value(taps)), *[codes.like(0)] * (count % 2)]
    total = apply(DOT_PAIRS, *left, *right, dtype=I32)
    return Reduce("arith.addi", outer, total, total.like(0)) if outer else total


def _digits(pairs: Array) -> Array:
    """Four vectors for each block: the low digits of what each `_unpack` gives, and then the high ones."""
    blocks = pairs.reshape(-1, 2, 2, 8, 2).swapaxes(1, 2)
    high = (blocks + _BASE // 2) // _BASE
    return np.stack([blocks - high * _BASE, high], 1).astype(I8)


def emit_dot_pairs(build: Builder, op: Op, values: Sequence[ir.Value], lane: Var | None) -> ir.Value:
    """The second table serves only if `lane` runs through whole blocks of channels."""
    pairs, table = len(values) // 4, op.operands[-1]
    width = width_of(values[-1]) or 0
    whole = (
        width > 0
        and width % _BLOCK == 0
        and isinstance(table, Load)
        and (table.indices[0] % width).atom is lane
    )
    values, _ = build.align(*values)
    words, codes = values[pairs * (2 + whole) :][:pairs], values[: 2 * pairs]
    add = functools.partial(build.op, "arith.addi")
    if not whole:
        return functools.reduce(add, map(functools.partial(_by_lanes, build), words, codes[::2], codes[1::2]))
    blocks = []
    for first in range(0, width, _BLOCK):
        block = [build.shuffle(value, range(first, first + _BLOCK)) for value in (*words, *codes)]
        taps = list(zip(block[:pairs], block[pairs::2], block[pairs + 1 :: 2], strict=True))
        terms = (_by_digits(build, taps[at : at + _PAIRS_PER_SUM]) for at in range(0, pairs, _PAIRS_PER_SUM))
        blocks.append(build.shuffle(functools.reduce(add, terms), map(_ORDER.index, range(_BLOCK))))
    return build.join(blocks)


def _by_digits(build: Builder, taps: Sequence[tuple[ir.Value, ir.Value, ir.Value]]) -> ir.Value:
    """The sums of a block, in `_ORDER`, from the digits and the two codes of each pair of taps."""
    words, sums = build.type(I16, _BLOCK // 2), list[ir.Value]()
    for digits, a, b in taps:
        for part, codes in enumerate(_unpack(a, b) * 2):
            weights = build.bitcast(build.shuffle(digits, range(8 * part, 8 * part + 8)), codes.type)
            sums.append(build.intrinsic("x86.avx2.pmadd.ub.sw", words, codes, weights))
    totals = [functools.reduce(functools.partial(build.op, "arith.addi"), sums[at::4]) for at in range(4)]
    places = build.bitcast(build.splat(build.constant(_BASE << 16 | 1, I32), 8), words)
    both = (each for low, high in zip(totals[:2], totals[2:], strict=True) for each in _unpack(low, high))
    return build.join([build.intrinsic("x86.avx2.pmadd.wd", build.type(I32, 8), x, places) for x in both])


def _unpack(a: ir.Value, b: ir.Value) -> list[ir.Value]:
    """`vpunpckl` and `vpunpckh`."""
    half = a.type.shape[0] // 2
    places = [first + at + other for first in (0, half) for at in range(half // 2) for other in (0, 2 * half)]
    return [vector.shuffle(a, b, [place + upper for place in places]) for upper in (0, half // 2)]


def _by_lanes(build: Builder, words: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    sixteen = build.constant(16, I32)
    halves = (build.elementwise("arith.shli", words, sixteen), words)
    products = (
        build.op(
            "arith.muli",
            build.op("arith.extui", x, result=words.type),
            build.elementwise("arith.shrsi", w, sixteen),
        )
        for x, w in zip((a, b), halves, strict=True)
    )
    return build.op("arith.addi", *products)
