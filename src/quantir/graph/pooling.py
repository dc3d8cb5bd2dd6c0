"""Pooling, and the geometry of a window that slides over an axis."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from quantir.arithmetic import Array
from quantir.arithmetic.functions import identity_of
from quantir.errors import ShapeError
from quantir.graph.builder import Builder
from quantir.graph.casts import cast, widened
from quantir.graph.composites import mean
from quantir.graph.elementwise import operand_of
from quantir.graph.movement import along, extend, take, unsqueeze
from quantir.graph.numerics import is_nan
from quantir.graph.op import Op, Type, Value
from quantir.graph.reductions import Reduce, check_combiner, reduce
from quantir.shape_library.dims import affine
from quantir.shape_library.movement import placed
from quantir.shape_library.symbolic import Extent, maximum, minimum, product

_PER_AXIS = ("kernel", "strides", "dilations", "pad_low", "pad_high")


@dataclass(frozen=True)
class Pool(Op):
    """Combine the elements of each window by `add`, `maximum` or `minimum`. Padding is the identity of that.

    Each list has an entry for every axis, so that a batch or channel axis has a kernel of 1.
    """

    function: str
    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pad_low: tuple[int, ...]
    pad_high: tuple[int, ...]
    unsigned: bool = False

    name = "pool"

    def axes(self, sizes: Sequence[Extent]) -> list[Axis]:
        return [Axis(*row) for row in zip(sizes, *(getattr(self, name) for name in _PER_AXIS), strict=True)]

    def infer(self, input: Value) -> Type:
        check_combiner(self.function, input)
        if {len(getattr(self, name)) for name in _PER_AXIS} != {input.rank}:
            raise ShapeError(f"its window needs an entry for each of {input.rank} axes")
        if min(*self.kernel, *self.strides, *self.dilations) < 1 or min(*self.pad_low, *self.pad_high) < 0:
            raise ShapeError("its kernel, strides and dilations must be positive, and its pads not negative")
        return tuple(affine(a.size, 1, a.slack, a.stride) for a in self.axes(input.shape)), input.dtype

    def evaluate(self, x: Array) -> Array:
        x, axes = operand_of(x, self.unsigned), self.axes(x.shape)
        filler = identity_of(self.function, x.dtype)
        x = np.pad(x, np.transpose([self.pad_low, self.pad_high]), constant_values=filler)
        windows = np.lib.stride_tricks.sliding_window_view(x, tuple(axis.span for axis in axes))
        taps = windows[tuple(slice(None, None, step) for step in (*self.strides, *self.dilations))]
        total: Array = Reduce(self.function, tuple(range(x.ndim, 2 * x.ndim))).evaluate(taps)
        return total.reshape(taps.shape[: x.ndim])

    def relaid(self, order: Sequence[int]) -> Self:
        moved: dict[str, Any] = {name: placed(getattr(self, name), order) for name in _PER_AXIS}
        return replace(self, **moved)


@dataclass(frozen=True)
class Axis:
    """One spatial axis. SAME padding with a stride depends on the size, and so may be symbolic."""

    size: Extent
    kernel: int
    stride: int = 1
    dilation: int = 1
    low: Extent = 0
    high: Extent = 0

    @property
    def span(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    @property
    def slack(self) -> Any:
        """What is added to the size before it is divided by the stride, to give the number of windows."""
        return self.low + self.high - self.span + self.stride

    @property
    def steps(self) -> Extent:
        steps: Extent = (self.size + self.slack) // self.stride
        return steps

    def starts(self, g: Builder) -> Value:
        """The position at which each window begins, which is negative in the padding."""
        return g.iota(self.steps) * self.stride - self.low

    def taps(self, g: Builder) -> Value:
        """The [windows, kernel] positions that are read."""
        return along(g, self.starts(g), 0, 2) + g.iota(self.kernel) * self.dilation

    def rounded_up(self) -> Axis:
        """With the padding that `ceil_mode` adds: a partial window counts if it starts within the input."""
        axis = replace(self, high=minimum(self.high + self.stride - 1, maximum(self.span - 1, self.high)))
        reach = (axis.steps - 1) * self.stride + self.span - self.size - self.low
        return replace(self, high=maximum(reach, self.high)) if isinstance(reach, int) else axis


def torch_axes(
    sizes: Sequence[Extent], kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> list[list[Axis]]:
    """PyTorch's options as axes: as given, and with the padding of `ceil_mode`. One number serves all."""
    columns = (
        np.broadcast_to(column, len(sizes)).tolist()
        for column in (kernel, stride or kernel, dilation, padding, padding)
    )
    given = [Axis(*row) for row in zip(sizes, *columns, strict=True)]
    return [given, [axis.rounded_up() for axis in given] if ceil_mode else given]


def pool(g: Builder, function: str, x: Value, axes: Sequence[Axis]) -> Value:
    """Pool the last axes of `x`. Symbolic padding is applied first."""
    axes = [*(Axis(size, 1) for size in x.shape[: x.rank - len(axes)]), *axes]
    low, high = [axis.low for axis in axes], [axis.high for axis in axes]
    if not all(isinstance(amount, int) for amount in (*low, *high)):
        x = extend(g, x, low, high, g.constant(identity_of(function, x.dtype), x.dtype))
        low = high = [0] * x.rank
    rows = [(a.kernel, a.stride, a.dilation, *pads) for a, *pads in zip(axes, low, high, strict=True)]
    kernel, strides, dilations, before, after = zip(*rows, strict=True)
    return g.apply(Pool(function, kernel, strides, dilations, before, after, x.is_unsigned), x)


def positions_of_maxima(g: Builder, x: Value, maxima: Value, axes: Sequence[Axis], last_nan: bool) -> Value:
    """Where each window's first maximum lies in the flattened `axes`. A NaN is one: the first or the last."""
    first, positions, inside = x.rank - len(axes), g.constant(0), g.constant(True)
    for i, axis in enumerate(axes):  # Each axis becomes one of windows and one of taps.
        at = axis.taps(g)
        clipped = g.clip(at, 0, axis.size - 1)
        x = take(g, x, clipped, first + 2 * i)
        positions = unsqueeze(g, positions, [-2, -1]) * axis.size + clipped
        inside = unsqueeze(g, inside, [-2, -1]) & at.equals(clipped)
    taps, never = range(first + 1, x.rank, 2), product([axis.size for axis in axes]) - 1
    order = g.where(x.equals(unsqueeze(g, maxima, taps)), positions, never)
    order = g.where(is_nan(g, x), -positions if last_nan else positions, order)
    return abs(reduce(g, "minimum", g.where(inside, order, never), taps, keep=False))


def window_sizes(g: Builder, counted: Sequence[Axis], pooled: Sequence[Axis], with_padding: bool) -> Value:
    """How many elements each window of `pooled` holds of the input, and perhaps of `counted`'s padding."""
    counts = []
    for i, (axis, windows) in enumerate(zip(counted, pooled, strict=True)):
        if axis == windows and (with_padding or axis.low == axis.high == 0):
            counts.append(g.constant(axis.kernel))
            continue
        low, high = (-axis.low, axis.size + axis.high) if with_padding else (0, axis.size)
        if axis.dilation == 1:
            start = windows.starts(g)
            count = g.map("minimum", start + axis.kernel, high) - g.map("maximum", start, low)
        else:
            at = windows.taps(g)
            count = reduce(g, "add", cast(g, (at >= low) & (at < high), np.int64), [1])
        counts.append(along(g, count, i, len(counted)))
    return functools.reduce(operator.mul, counts)


def average_pool(g: Builder, x: Value, axes: Sequence[Axis], divisor: Value) -> Value:
    """Half floats are summed in float32, and integers in their own type."""
    total = pool(g, "add", widened(g, x), axes)
    return cast(g, total / cast(g, divisor, total.dtype), x.dtype)


def adaptive_windows(g: Builder, size: Extent, count: Extent) -> list[Value]:
    """The [count, taps] positions of windows that cover `size` elements evenly, and which of them count.

    Window i covers floor(i * size / count) up to ceil((i + 1) * size / count). Spare taps repeat its last.
    """
    scaled = along(g, g.iota(count), 0, 2) * size
    at, end = scaled / count + g.iota(size // count + 2), (scaled + (size + count - 1)) / count
    return [g.map("minimum", at, end - 1), at < end]


def adaptive_average(g: Builder, x: Value, counts: Sequence[Extent]) -> Value:
    """The mean of each of the `adaptive_windows` on the last axes."""
    first = x.rank - len(counts)
    pairs: list[Any] = list(zip(x.shape[first:], counts, strict=True))
    if all(count == 1 for count in counts):
        return mean(g, x, range(first, x.rank))
    if all(
        isinstance(size, int) and isinstance(n, int) and size and n and size % n == 0 for size, n in pairs
    ):
        axes = [Axis(size, size // n, size // n) for size, n in pairs]
        return average_pool(g, x, axes, window_sizes(g, axes, axes, True))
    result = widened(g, x)
    for axis, (size, count) in enumerate(pairs, first):
        if size != count:
            at, inside = adaptive_windows(g, size, count)
            inside = g.reshape(inside, (*inside.shape, *[1] * (x.rank - 1 - axis)))
            total = reduce(g, "add", g.where(inside, take(g, result, at, axis), 0), [axis + 1], keep=False)
            result = total / reduce(g, "add", cast(g, inside, total.dtype), [1], keep=False)
    return cast(g, result, x.dtype)
