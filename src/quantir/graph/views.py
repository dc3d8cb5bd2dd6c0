"""Ops that rearrange, cut or join tensors. Upstream MLIR has a named op for each but `Reverse`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantir.arithmetic import Array
from quantir.errors import ShapeError
from quantir.graph.op import SMALL, DType, Op, Type, Value
from quantir.shape_library.movement import axes_in


@dataclass(frozen=True)
class View(Op):
    """An op that moves the elements of its operands into a result of the given `shape`."""

    shape: tuple[Any, ...]

    fold_limit = math.inf  # Most copy nothing.
    moves_elements = True

    def infer(self, *operands: Value) -> Type:
        return self.shape, operands[0].dtype


@dataclass(frozen=True)
class Alias(View):
    """The same tensor with another description of its sizes, or a dtype that IR does not tell apart."""

    dtype: DType

    def infer(self, *operands: Value) -> Type:
        return self.shape, self.dtype


@dataclass(frozen=True)
class Reshape(View):
    def evaluate(self, x: Array) -> Array:
        return x.reshape(self.shape)


@dataclass(frozen=True)
class Transpose(View):
    order: tuple[int, ...]

    def evaluate(self, x: Array) -> Array:
        return x.transpose(self.order)


@dataclass(frozen=True)
class Broadcast(View):
    """Repeats its operand along the `added` axes of the result."""

    added: tuple[int, ...]

    fold_limit = SMALL

    def evaluate(self, x: Array) -> Array:
        return np.broadcast_to(np.expand_dims(x, self.added), self.shape)


@dataclass(frozen=True)
class Slice(View):
    starts: tuple[Any, ...]
    strides: tuple[int, ...]

    def evaluate(self, x: Array) -> Array:
        bounds = zip(self.starts, self.shape, self.strides, strict=True)
        box: Any = (*(slice(start, start + size * stride, stride) for start, size, stride in bounds), ...)
        return np.asarray(x[box])


class Insert(Slice):
    """Its first operand, with its second in the place that the slice of that size would read."""

    fold_limit = SMALL

    def evaluate(self, x: Array, part: Array) -> Array:  # type: ignore[override]
        result = x.copy()
        Slice(part.shape, self.starts, self.strides).evaluate(result)[...] = part
        return result


@dataclass(frozen=True)
class Pad(View):
    """Surrounds its first operand with its second, which has rank 0."""

    low: tuple[Any, ...]

    fold_limit = SMALL

    def evaluate(self, x: Array, filler: Array) -> Array:
        return Insert(self.shape, self.low, (1,) * x.ndim).evaluate(np.full(self.shape, filler, x.dtype), x)


@dataclass(frozen=True)
class Concat(View):
    axis: int

    fold_limit = SMALL

    def evaluate(self, *pieces: Array) -> Array:
        return np.concatenate(pieces, self.axis)


@dataclass(frozen=True)
class Reverse(Op):
    """The input with the order of each of `axes` reversed."""

    axes: tuple[int, ...]

    name = "reverse"
    fold_limit = math.inf
    moves_elements = True
    axis_fields = ("axes",)

    def infer(self, input: Value) -> Type:
        check_axes(self.axes, input)
        return input.shape, input.dtype

    def evaluate(self, x: Array) -> Array:
        return np.flip(x, self.axes)


def check_axes(axes: Sequence[int], x: Value) -> None:
    """An op's axes count from the front, and ascend."""
    if sorted(axes_in(axes, x.rank)) != list(axes):
        raise ShapeError(f"the axes {list(axes)} must ascend, and not be negative")
