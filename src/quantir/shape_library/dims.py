"""Sizes that may be known, symbolic or unknown. A rule refuses only what it can prove wrong."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from quantir.errors import ShapeError

Dim = Any
"""An int; None if unknown; a name; or a symbolic expression with Python's operators, such as SymPy's."""

Shape = tuple[Dim, ...]


def show(shape: Sequence[Dim]) -> str:
    return "[" + ", ".join("?" if dim is None else str(dim) for dim in shape) + "]"


def differ(a: Dim, b: Dim) -> bool:
    """Whether two sizes are known to be unequal."""
    return isinstance(a, int) and isinstance(b, int) and a != b


def meet(a: Dim, b: Dim) -> Dim:
    """The more informative of two descriptions of one size."""
    return b if a is None or isinstance(b, int) else a


def compatible(a: Sequence[Dim], b: Sequence[Dim]) -> bool:
    """Whether two shapes may be the same."""
    return len(a) == len(b) and not any(map(differ, a, b))


def affine(dim: Dim, factor: int = 1, offset: int = 0, divisor: int = 1) -> Dim:
    """`(dim * factor + offset) // divisor`. A bare name survives only the identity."""
    if (factor, offset, divisor) == (1, 0, 1):
        return dim
    if dim is None or isinstance(dim, str):
        return None
    scaled = dim * factor + offset
    return scaled if divisor == 1 else scaled // divisor


def broadcast_shape(*shapes: Sequence[Dim]) -> Shape:
    """NumPy broadcasting. Only a size that is known to be 1 stretches."""
    rank = max(map(len, shapes), default=0)
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, dim in enumerate(shape, rank - len(shape)):
            if dim == 1:
                continue
            if result[axis] != 1 and differ(result[axis], dim):
                raise ShapeError(f"the shapes {' and '.join(map(show, shapes))} do not broadcast")
            result[axis] = dim if result[axis] == 1 else meet(result[axis], dim)
    return tuple(result)


def check_broadcasts_to(what: str, shape: Sequence[Dim], target: Sequence[Dim]) -> None:
    """Refuse a `shape` that would have to make `target` larger."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or any(dim != 1 and differ(dim, wanted) for dim, wanted in pairs):
        raise ShapeError(f"the {what} has shape {show(shape)}, which does not broadcast to {show(target)}")
