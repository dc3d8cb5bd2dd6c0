"""Putting a weight's codes in strip order, as the `BitFields` that a kernel reads.

A language model has a billion codes. So they go a slab at a time, which stays in the cache, and are never
transposed as single bytes: a float kernel's are packed along K first, and an integer kernel's move in fours.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial

import numpy as np

from quantir.loops.bit_fields import WIDTHS, BitFields
from quantir.loops.evaluate import Array, evaluate
from quantir.loops.expr import I8, I32, Expr
from quantir.loops.index import Var, index, substitute
from quantir.loops.ranges import Range, value_range
from quantir.loops.tensors import Constant
from quantir.runtime.side_by_side import map_side_by_side

Grid = tuple[Var, Var, Var, Var]
"""The loops over a weight: its batch, its strip, the column in the strip, and K."""

_SLAB = 1 << 19


def bits_for(values: Range, count: int = 32) -> int:
    """The narrowest field that holds `values`, and of which `count` fill 32-bit words. Otherwise 8."""
    needed = max(values.high, ~values.low).bit_length() + (values.low < 0)
    return next((bits for bits in WIDTHS if bits >= needed and count * bits % 32 == 0), 8)


def in_words(codes: Expr, grid: Grid) -> BitFields | None:
    """`[batch, strip, k, column]` in 32-bit words along K, if the codes are narrower than bytes."""
    if codes.dtype != I8:
        return None
    values = value_range(codes)
    bits = bits_for(values, grid[3].size.estimate())
    if bits == 8:
        return None
    words = _by_slabs(codes, grid, lambda slab: _bit_stream(slab, bits).view(I32).swapaxes(1, 2))
    return BitFields(words, 2, bits, values.low < 0)


def in_groups(codes: Expr, grid: Grid, bits: int) -> BitFields | Constant:
    """`[batch, strip, step, lane]`, with four codes of a column in a step. Narrow ones must be unsigned."""
    words = _by_slabs(codes, grid, partial(_groups, bits=bits))
    return BitFields(words, 2, bits, signed=False) if bits < 8 else words


def _by_slabs(codes: Expr, grid: Grid, pack: Callable[[Array], Array]) -> Constant:
    """`pack` takes some strips as `[strip, column, k]`, and keeps their first axis."""
    batch, strip, column, k = grid
    batches, strips, columns, length = (var.size.estimate() for var in grid)
    sample, count = pack(np.zeros((1, columns, length), I8)), max(_SLAB // (columns * length), 1)
    packed = np.empty((batches, strips, *sample.shape[1:]), sample.dtype)

    def fill(place: tuple[int, int]) -> None:
        number, first = place
        part = Var(min(count, strips - first))
        slab = evaluate([part, column, k], substitute(codes, {batch: number, strip: index(part) + first}))
        packed[number, first : first + count] = pack(slab)

    map_side_by_side(fill, list(itertools.product(range(batches), range(0, strips, count))))
    return Constant(packed)


def _bit_stream(codes: Array, bits: int) -> Array:
    """The low `bits` of each byte, one after another along the last axis.

    Neighbours are joined in ever wider integers, until each holds whole bytes.
    """
    fields, size = codes.view(np.uint8) & np.uint8(2**bits - 1), 1
    while bits % 8:
        pairs = fields.view(f"<u{2 * size}")
        fields = pairs & 2**bits - 1 | pairs >> 8 * size << bits
        bits, size = 2 * bits, 2 * size
    if bits == 8:
        return fields.astype(np.uint8)
    runs = fields.view(np.dtype({"names": ["low"], "formats": [f"V{bits // 8}"], "itemsize": size}))
    return np.ascontiguousarray(runs["low"]).view(np.uint8)


def _groups(codes: Array, bits: int) -> Array:
    """The steps that share bytes are first set far apart, so that NumPy joins them in long runs."""
    strips, columns, _ = codes.shape
    period = 8 // np.gcd(8, bits)
    groups = codes.view(I32).reshape(strips, columns, -1, period)
    planes = np.ascontiguousarray(groups.transpose(3, 0, 2, 1)).view(I8)
    if fields := BitFields.of(planes, 0, I8, widths=[bits]) if bits < 8 else None:
        planes = fields.words.data
    return planes.transpose(1, 2, 0, 3).reshape(strips, -1, 4 * columns)
