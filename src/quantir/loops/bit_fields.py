"""Storing codes in no more bits than their values need, and the formula that reads one back.

Along one axis, codes follow one another from the low bits of a word, and one may straddle two words. The axes
after that one stay contiguous, so a vector of words gives a vector of codes, all by the same shift.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from quantir.loops.evaluate import Array
from quantir.loops.expr import I8, DType, Expr, apply, at_least, select, value_of
from quantir.loops.index import Index, Indexable, index
from quantir.loops.tensors import Constant

WIDTHS = (2, 3, 4, 5, 6)

_LONGEST_RUN = 128

_CODES_AT_ONCE = 1 << 18
"""So many, and their temporaries, stay in the cache."""


@dataclass(frozen=True)
class BitFields:
    """`words` holds codes of `bits` bits along `axis`."""

    words: Constant
    axis: int
    bits: int
    signed: bool

    @staticmethod
    def of(codes: Array, axis: int, word: DType, widths: Sequence[int] = WIDTHS) -> BitFields | None:
        """`codes` in the first of `widths` that holds them and fills whole words, if they are bytes."""
        size = 8 * word.itemsize
        bits, signed = _narrowest(codes, size, codes.shape[axis], widths)
        if not bits:
            return None
        period = size // math.gcd(size, bits)
        runs = codes.view(np.uint8).reshape(-1, period, math.prod(codes.shape[axis + 1 :]))
        words = np.zeros((len(runs), period * bits // size, runs.shape[2]), f"u{word.itemsize}")
        count = max(_CODES_AT_ONCE // runs[0].size, 1)
        for start, place in itertools.product(range(0, len(runs), count), range(period)):
            part, (first, shift) = slice(start, start + count), divmod(place * bits, size)
            field = (runs[part, place] & (2**bits - 1)).astype(words.dtype, copy=False)
            words[part, first] |= field << shift
            if shift + bits > size:
                words[part, first + 1] |= field >> size - shift
        shape = (*codes.shape[:axis], -1, *codes.shape[axis + 1 :])
        return BitFields(Constant(words.view(word).reshape(shape)), axis, bits, signed)

    def __getitem__(self, at: Sequence[Indexable]) -> Expr:
        return self.as_word(at).to(I8)

    def as_word(self, at: Sequence[Indexable]) -> Expr:
        """The code is shifted to the top of a word, and then down, with its sign if it has one."""
        dtype, bits, place = self.words.dtype, self.bits, index(at[self.axis])
        size = 8 * dtype.itemsize
        common = math.gcd(size, bits)
        start = place * (bits // common)
        first, shift = start // (size // common), start % (size // common) * common

        def word(number: Index) -> Expr:
            return self.words[*at[: self.axis], number, *at[self.axis + 1 :]]

        def by(count: Index) -> Expr:
            return value_of(count).to(dtype)

        room = index(size - bits) - shift
        top = word(first) << by(room)
        if size % bits:
            last = word((start + bits // common - 1) // (size // common))
            joined = apply("arith.shrui", word(first), by(room * -1)) | last << by(room + size)
            top = select(at_least(room, 0), top, joined)
        return apply("arith.shrsi" if self.signed else "arith.shrui", top, top.like(size - bits))


def packed_rows(codes: Array) -> Callable[[Sequence[Indexable]], Expr] | None:
    """What reads `codes` once they are packed along their last axis, if that makes them smaller.

    A row is cut into runs, and a run into the fewest parts whose codes fill whole bytes. Each part has one
    field of those bytes, so neighbouring codes are in neighbouring bytes.
    """
    run = math.gcd(codes.shape[-1], _LONGEST_RUN)
    bits, _ = _narrowest(codes, 8, run)
    if not bits:
        return None
    parts = 8 // math.gcd(8, bits)
    lanes = run // parts
    fields = BitFields.of(codes.reshape(*codes.shape[:-1], -1, parts, lanes), codes.ndim, I8)
    assert fields is not None

    def read(at: Sequence[Indexable]) -> Expr:
        k = index(at[-1])
        return fields[*at[:-1], k // run, k // lanes % parts, k % lanes]

    return read


def _narrowest(codes: Array, size: int, count: int, widths: Sequence[int] = WIDTHS) -> tuple[int, bool]:
    """The first of `widths` at which `count` of the codes fill words of `size` bits, or 0; and their sign."""
    if codes.dtype != I8 or not codes.size:
        return 0, False
    low, high = int(codes.min()), int(codes.max())
    needed = max(high, ~low).bit_length() + (low < 0)
    return next((bits for bits in widths if bits >= needed and count * bits % size == 0), 0), low < 0
