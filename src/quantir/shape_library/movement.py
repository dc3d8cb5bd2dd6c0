"""Shape rules for ops that only move data, on symbolic sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from quantir.errors import ShapeError
from quantir.shape_library.dims import differ, show
from quantir.shape_library.symbolic import (
    Apply,
    Extent,
    Extents,
    Size,
    at_most,
    maximum,
    minimum,
    product,
    symbols_in,
)

T = TypeVar("T")

TO_THE_END = 2**31 - 1
"""Exporters spell an open slice bound as some huge number. On a symbolic axis, this much counts as one."""


def axis_in(axis: int, rank: int) -> int:
    """`axis` counted from the front."""
    if not -rank <= axis < rank:
        raise ShapeError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def axes_in(axes: Sequence[int], rank: int) -> list[int]:
    result = [axis_in(axis, rank) for axis in axes]
    if len(set(result)) < len(result):
        raise ShapeError(f"the axes {show(axes)} name one axis twice")
    return result


def placed(items: Sequence[T], order: Sequence[int]) -> tuple[T, ...]:
    """Something that has an item for each axis, with item `i` at `order[i]`."""
    return tuple(items[list(order).index(axis)] for axis in range(len(items)))


def broadcast_extent(a: Extent, b: Extent) -> Extent:
    """NumPy broadcasting, where any symbolic size may turn out to be 1."""
    if a == 1 or b == 1 or a == b:
        return b if a == 1 else a
    if differ(a, b):
        raise ShapeError(f"the sizes {a} and {b} do not broadcast")
    if isinstance(a, int) or isinstance(b, int):
        return a if isinstance(a, int) else b
    return maximum(a, b)


def may_stretch(size: Extent, target: Extent) -> bool:
    """Whether a symbolic `size` may be 1 while `target` is not.

    `min(n, 512)`, the length of a slice of a position table, is 1 only where `n` is.
    """
    if not isinstance(size, Size) or size == target or at_most(2, size):
        return False
    atom = size.atom
    if isinstance(atom, Apply) and atom.function == "min":
        return any(may_stretch(argument, target) or argument == 1 for argument in atom.arguments)
    return True


def reshape_shape(x: Extents, target: Sequence[Extent], zero_copies: bool = True) -> Extents:
    """ONNX's Reshape: -1 stands for what is left, and 0 for the input's size on that axis."""
    known = [size for size in target if isinstance(size, int)]
    if known.count(-1) > 1 or min(known, default=0) < -1 or (zero_copies and 0 in target[len(x) :]):
        raise ShapeError(f"{show(target)} is not a shape that {show(x)} can take")
    sizes = list(target)
    for axis, size in enumerate(sizes[: len(x)] if zero_copies else ()):
        if size == 0:
            sizes[axis] = x[axis]
        elif size != -1 and _may_be_negative(size):
            sizes[axis] = size + x[axis] * (1 - minimum(maximum(size, -size), 1))
    fixed = [maximum(size, -size) if _may_be_negative(size) else size for size in sizes]
    total, taken = product(x), product(fixed)
    if -1 in sizes:
        if taken == 0 or (isinstance(total, int) and isinstance(taken, int) and total % taken):
            raise ShapeError(f"{show(x)} cannot be reshaped to {show(target)}")
        fixed[sizes.index(-1)] = total // taken
        return tuple(fixed)
    if differ(total, taken):
        raise ShapeError(f"{show(x)} has {total} elements, but {show(fixed)} has {taken}")
    # A size that is only read at run time may be the -1.
    return tuple(
        size + _is_negative(given) * (total // taken - size) if _may_be_negative(given) else size
        for given, size in zip(sizes, fixed, strict=True)
    )


def reshape_groups(x: Extents, y: Extents) -> list[tuple[range, range]]:
    """Pair the shortest runs of axes of `x` and `y` that provably hold equally many elements."""
    groups = []
    i = j = 0
    while i < len(x) and j < len(y):
        ends = ((m, n) for m in range(i + 1, len(x) + 1) for n in range(j + 1, len(y) + 1))
        m, n = next(((m, n) for m, n in ends if product(x[i:m]) == product(y[j:n]) != 0), (len(x), len(y)))
        if m == len(x) or n == len(y):
            m, n = len(x), len(y)
        groups.append((range(i, m), range(j, n)))
        i, j = m, n
    return groups


def slice_range(size: Extent, start: Extent, end: Extent, step: int) -> tuple[Extent, Extent, bool]:
    """The first index and the length of Python's `[start:end:step]`, and whether they assume `size >= 1`.

    That assumption is what makes `[:1]` and `[-1:]` of a symbolic axis one long, and not `min(size, 1)`.
    """
    if step == 0:
        raise ShapeError("a slice's step cannot be 0")
    assumes = isinstance(size, Size) and not at_most(1, size) and (start in (1, -1) or end in (1, -1))
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def position(bound: Extent) -> Extent:
        if isinstance(size, Size) and isinstance(bound, int):
            if abs(bound) >= TO_THE_END:
                return high if bound > 0 else low
            if bound == -1 or (bound == 1 and step > 0):
                return bound if bound > 0 else size - 1
        return minimum(maximum(bound + size * _is_negative(bound), low), high)

    first, last = position(start), position(end)
    span = last - first if step > 0 else first - last
    ordered = step > 0 and (first, last) in ((1, size), (0, size - 1))
    return first, ((span if ordered else maximum(span, 0)) + abs(step) - 1) // abs(step), assumes


def _is_negative(size: Extent) -> Extent:
    """1 or 0."""
    return minimum(maximum(-size, 0), 1)


def _may_be_negative(size: Extent) -> bool:
    """Sizes computed from other sizes are trusted. Those read from a tensor's contents are not."""
    return size == -1 or any(symbol.signed for symbol in symbols_in(size))
