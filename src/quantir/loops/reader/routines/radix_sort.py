"""A stable sort of integer keys with their positions, which does only the work that a range of ranks needs.

It is a radix sort from the most significant digit. Each step fits its digit to the keys at hand: it spreads
the range between their least and greatest over about as many buckets as there are keys. Buckets that are
short are left to one insertion sort at the end, and those that hold no wanted rank are left as they are.
A step takes at least five bits off the range, so no input makes the time more than linear.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from quantir.loops.expr import (
    BOOL,
    FALSE,
    I32,
    I64,
    DType,
    Expr,
    apply,
    guard,
    index_of,
    is_float,
    least,
    select,
    value_of,
)
from quantir.loops.index import Index, Indexable, index
from quantir.loops.reader.routines.writer import Writer, as_index, below, greatest
from quantir.loops.tensors import Load, Tensor

SHORT = 16
"""The most keys in a bucket that is left to the insertion sort."""

_DIGIT_BITS = 11
"""The counts of this many buckets fit the first-level cache, beside a line of each that is being filled."""

_BLOCK = 64


def key_type(dtype: DType) -> DType:
    return I64 if dtype.itemsize == 8 else I32


def sort_key(value: Expr, descending: bool, unsigned: bool = False) -> Expr:
    """A signed integer with the order of `value`. The two zeros are equal, and NaN is above every number."""
    dtype = key_type(value.dtype)
    bounds = np.iinfo(dtype)
    if is_float(value.dtype):
        value = value.to(np.dtype(f"f{dtype.itemsize}"))
        bits = value.cast("bitcast", dtype)
        magnitude = bits & bounds.max
        key = select(bits.compare("slt", 0), bits.like(0) - magnitude, magnitude)
        key = select(value.compare("uno", value), bits.like(bounds.max), key)
    elif unsigned or value.dtype == BOOL:
        key = value.cast("extui", dtype) + bounds.min
    else:
        key = value.to(dtype)
    return key.like(-1) - key if descending else key


def _bit_length(value: Expr) -> Expr:
    return value.like(8 * value.dtype.itemsize) - apply("math.ctlz", value)


@dataclass(frozen=True)
class Entries:
    """Scratch for keys, and for the positions that they came from."""

    r: Writer
    keys: Tensor
    positions: Tensor

    @classmethod
    def of(cls, r: Writer, size: Index, key: DType, position: DType) -> Entries:
        return cls(r, r.array(size, key), r.array(size, position))

    def put(self, at: Indexable, key: Expr, position: Expr | Indexable) -> None:
        self.r.store(self.keys[(at,)], key)
        self.r.store(self.positions[(at,)], position)

    def insert(self, hole: Indexable, floor: Indexable, key: Expr, position: Expr | Indexable) -> None:
        """Move the greater keys between `floor` and `hole` up by one, and put `key` in the gap."""
        r = self.r
        at = r.counter(hole)
        before = (at - 1,)
        with r.while_(guard(below(floor, at), key.compare("slt", self.keys[before]), FALSE)):
            self.put(at, self.keys[before], self.positions[before])
            r.store(at, at - 1)
        self.put(at, key, position)

    def sort(self, count: Index, first: Indexable, stop: Indexable) -> None:
        """Of the first `count` entries, put those in place whose ranks are from `first` up to `stop`.

        Those of lower ranks end up before them. Equal keys stay in the order that they had.
        """
        r, size = self.r, self.keys.size.static
        low, high = index(0), count
        if size is None or size > 2 * SHORT:
            self._partition(count, first, stop)
            low, high = greatest(index(first) - SHORT, 0), least(index(stop) + SHORT, count)
        with r.loop(high - low) as step:
            at = (low + step,)
            self.insert(low + step, low, r.let(self.keys[at]), r.let(self.positions[at]))

    def _partition(self, count: Index, first: Indexable, stop: Indexable) -> None:
        r, size, dtype = self.r, self.keys.size, self.positions.dtype
        starts, lengths = (r.array(size // SHORT + 1, dtype) for _ in range(2))
        spare, slots = Entries.of(r, size, self.keys.dtype, dtype), r.array(1 << _DIGIT_BITS, dtype)
        pending = r.counter(0)

        def push(start: Indexable, length: Index) -> None:
            with r.when(below(SHORT, length)), r.when(below(start, stop) & below(first, length + start)):
                r.store(starts[(pending,)], start)
                r.store(lengths[(pending,)], length)
                r.store(pending, pending + 1)

        push(0, count)
        with r.while_(below(0, pending)):
            r.store(pending, pending - 1)
            start, length = (r.counter(as_index(stack[(pending,)])) for stack in (starts, lengths))
            lowest = r.reduce("arith.minsi", length, lambda i: self.keys[(start + i,)])
            highest = r.reduce("arith.maxsi", length, lambda i: self.keys[(start + i,)])
            with r.when(lowest.compare("ne", highest)):
                bits = least(as_index(_bit_length(value_of(length))), _DIGIT_BITS)
                shift = r.let(
                    value_of(greatest(as_index(_bit_length(highest - lowest)) - bits, 0)).to(lowest.dtype)
                )

                def digit(key: Expr) -> Index:
                    return index_of(apply("arith.shrui", key - lowest, shift).cast("extui", I64))

                r.fill(digit(highest) + 1, lambda bucket: (slots[(bucket,)], 0))
                r.fill(length, lambda i: (spare.keys[(i,)], self.keys[(start + i,)]))
                r.fill(length, lambda i: (spare.positions[(i,)], self.positions[(start + i,)]))
                with r.loop(length) as i:
                    tally = slots[(digit(spare.keys[(i,)]),)]
                    r.store(tally, tally + 1)
                offset = r.counter(start)
                with r.loop(digit(highest) + 1) as bucket:
                    held = r.counter(as_index(slots[(bucket,)]))
                    r.store(slots[(bucket,)], offset)
                    push(offset, held)
                    r.store(offset, offset + held)
                with r.loop(length) as i:
                    key = r.let(spare.keys[(i,)])
                    slot = r.let(slots[(digit(key),)])
                    r.store(slots[(digit(key),)], slot + 1)
                    self.put(as_index(slot), key, spare.positions[(i,)])


@contextmanager
def keys_below(
    r: Writer, key_at: Callable[[Index], Expr], start: Indexable, stop: Index, limit: Load
) -> Iterator[tuple[Expr, Index]]:
    """A loop over the keys that are less than the variable `limit`. Gives each with its position.

    Where few are, most blocks are passed over at the speed of vector code.
    """
    block = r.array(_BLOCK, limit.dtype)
    with r.blocks(start, stop, _BLOCK) as (first, length):
        r.fill(length, lambda i: (block[(i,)], key_at(first + i)))
        lowest = r.reduce("arith.minsi", length, lambda i: block[(i,)])
        with r.when(lowest.compare("slt", limit)), r.loop(length) as i:
            key = r.let(block[(i,)])
            with r.when(key.compare("slt", limit)):
                yield key, first + i
