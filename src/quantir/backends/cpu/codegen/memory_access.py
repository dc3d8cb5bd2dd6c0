"""Loading and storing a vector by the cheapest means that its lanes' positions allow.

No access touches an element that no active lane asked for, unless it lies between two that did.
"""

from __future__ import annotations

from dataclasses import dataclass

from torch_mlir import ir
from torch_mlir.dialects import llvm, vector

from quantir.backends.cpu.builder import Builder, width_of
from quantir.loops.expr import BOOL, DType
from quantir.runtime.targets import Target

_WIDEST_SPAN = 4
"""Lanes that lie within this many vectors are loaded together and shuffled."""


@dataclass(frozen=True)
class Lanes:
    """Where a vector's elements are: at static `offsets` from one pointer, or at a vector of pointers."""

    pointer: ir.Value
    dtype: DType
    offsets: tuple[int, ...] | None
    mask: ir.Value | None

    @property
    def width(self) -> int:
        return len(self.offsets) if self.offsets else width_of(self.pointer) or 1

    @property
    def is_contiguous(self) -> bool:
        return self.offsets == tuple(range(self.width))

    def pointers(self, build: Builder) -> ir.Value:
        return (
            build.offset(self.pointer, build.integers(self.offsets), self.dtype)
            if self.offsets
            else self.pointer
        )

    def active(self, build: Builder) -> ir.Value:
        return build.integers([1] * self.width, BOOL) if self.mask is None else self.mask


def load_lanes(build: Builder, target: Target, at: Lanes, invariant: bool) -> ir.Value:
    """Inactive lanes read as zero."""
    type_, alignment = build.type(at.dtype, at.width), at.dtype.itemsize
    if at.mask is None and at.offsets:
        first, span = min(at.offsets), max(at.offsets) - min(at.offsets) + 1
        if at.is_contiguous:
            return build.load(at.pointer, type_, invariant=invariant)
        if span <= _WIDEST_SPAN * at.width:
            return _load_span(build, at, range(first, first + span), invariant)
        places = (build.offset(at.pointer, offset, at.dtype) for offset in at.offsets)
        return build.gather_lanes(
            [build.load(place, build.type(at.dtype), invariant=invariant) for place in places]
        )
    if not at.is_contiguous and _has_masked_moves(target, at.dtype) and (run := _masked_run(build, at)):
        assert at.offsets is not None
        whole = load_lanes(build, target, run, invariant)
        return build.shuffle(whole, (offset - min(at.offsets) for offset in at.offsets))
    zeros = build.splat(build.constant(0, at.dtype), at.width)
    if not at.is_contiguous:
        return llvm.masked_gather(type_, at.pointers(build), at.active(build), [zeros], alignment).result

    def masked() -> ir.Value:
        return llvm.MaskedLoadOp(type_, at.pointer, at.mask, alignment, pass_thru=zeros).result

    if _has_masked_moves(target, at.dtype):
        return masked()
    return build.choose(build.all(at.mask), type_, lambda: build.load(at.pointer, type_), masked)


def _load_span(build: Builder, at: Lanes, span: range, invariant: bool) -> ir.Value:
    """Whole vectors cover the span, the last overlapping the one before, and a shuffle picks the lanes."""
    assert at.offsets is not None
    width = min(at.width, len(span))
    starts = [min(start, span.stop - width) for start in span[::width]]
    parts = [
        build.load(
            build.offset(at.pointer, start, at.dtype), build.type(at.dtype, width), invariant=invariant
        )
        for start in starts
    ]
    loaded = [start + lane for start in starts for lane in range(width)]
    return build.shuffle(build.join(parts), map(loaded.index, at.offsets))


def _masked_run(build: Builder, at: Lanes) -> Lanes | None:
    """A short contiguous run in which just the active lanes' elements are active."""
    if not at.offsets or at.mask is None or len(set(at.offsets)) < at.width:
        return None
    first, span = min(at.offsets), max(at.offsets) - min(at.offsets) + 1
    if span > _WIDEST_SPAN * at.width:
        return None
    run = range(1 << (span - 1).bit_length())
    lanes = [at.offsets.index(first + i) if first + i in at.offsets else at.width for i in run]
    mask = vector.shuffle(at.mask, build.integers([0] * at.width, BOOL), lanes)
    return Lanes(build.offset(at.pointer, first, at.dtype), at.dtype, tuple(run), mask)


def store_lanes(build: Builder, at: Lanes, value: ir.Value) -> None:
    if at.is_contiguous and at.mask is None:
        build.store(value, at.pointer)
    elif at.is_contiguous:
        llvm.MaskedStoreOp(value, at.pointer, at.mask, at.dtype.itemsize)
    elif at.offsets and at.mask is None:
        for lane, offset in enumerate(at.offsets):
            build.store(build.lane(value, lane), build.offset(at.pointer, offset, at.dtype))
    else:
        llvm.masked_scatter(value, at.pointers(build), at.active(build), at.dtype.itemsize)


def _has_masked_moves(target: Target, dtype: DType) -> bool:
    """Without them, LLVM tests each lane in turn."""
    return target.has("avx512bw") or (target.has("avx2") and dtype.itemsize >= 4)
