"""A transposed convolution as a plain one, with no zeros inserted between the inputs.

Tap `k` carries input `i` to output `i * stride + k * dilation`. So the outputs fall into `stride` phases, and
each phase gets every `stride`th tap. Written as [row, phase], they are

    y[j, r] = sum over t of x[j - t] * w[t * stride + r]

The *polyphase* form is that sum: a convolution with the phases among its output channels. The *overlap-add*
form multiplies each input by all taps in one pointwise convolution, and then adds the products that meet. It
passes more through memory, and is for the layers on which polyphase would multiply by zeros or idle lanes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from quantir.graph.builder import Builder
from quantir.graph.casts import cast
from quantir.graph.contractions import Conv, IntConv, sum_dtype
from quantir.graph.movement import extend, narrow, overwrite, reverse, transpose
from quantir.graph.op import Value
from quantir.graph.pooling import Axis, pool
from quantir.shape_library import Window
from quantir.shape_library.symbolic import Extent, product

_MOST_WASTE = 1.15
"""How many times the useful multiplications polyphase may make, by sliding over the padding."""

_FEWEST_COLUMNS = 8
"""To fill a vector."""


@dataclass(frozen=True)
class _Phases:
    """One spatial axis. The result is `length` of the outputs, from `start` on."""

    size: Extent
    kernel: int
    stride: int
    dilation: int
    start: int
    excess: int

    @staticmethod
    def of(window: Window, axis: int, size: Extent, kernel: Extent) -> _Phases:
        assert isinstance(kernel, int)
        stride, excess, _ = window.extent(axis, kernel)
        return _Phases(size, kernel, stride, window.dilations[axis], window.pad_low[axis], excess)

    @property
    def length(self) -> Extent:
        return self.size * self.stride + self.excess

    @property
    def spacing(self) -> int:
        """How far apart the kernel's elements lie among the phases."""
        return self.dilation if self.stride > 1 else 1

    @property
    def rows(self) -> Axis:
        """The window over the inputs that gives one row of phases, padded to reach the rows in the result."""
        taps = (self.kernel - 1) * self.spacing // self.stride + 1
        dilation = self.dilation // self.spacing
        low = (taps - 1) * dilation - self.start // self.stride
        high = -(-(self.start + self.excess) // self.stride)
        return Axis(self.size, taps, 1, dilation, max(low, 0), max(high, 0))

    @property
    def is_dense(self) -> bool:
        """Whether every phase has an element of the kernel at each of its taps."""
        return self.rows.kernel * self.stride == self.kernel

    def cropped(self, g: Builder, outputs: Value, axis: int) -> Value:
        first_row = self.rows.span - 1 - self.rows.low
        return narrow(g, outputs, axis, self.start - first_row * self.stride, self.length)

    def split(self, g: Builder, x: Value, axis: int) -> Value:
        """An axis along the kernel as [taps, phases], with the last tap first and zeros for those missing."""
        zero, taps = g.constant(0, x.dtype), self.rows.kernel
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        if self.spacing > 1:
            zeros = g.broadcast(zero, (*before, taps * self.stride, *after))
            x = overwrite(g, zeros, x, axis, 0, self.spacing)
        missing = [taps * self.stride - size if i == axis else 0 for i, size in enumerate(x.shape)]
        x = extend(g, x, [0] * x.rank, missing, zero)
        return reverse(g, g.reshape(x, (*before, taps, self.stride, *after)), [axis])


def _suits_polyphase(axes: Sequence[_Phases], outputs: Extent, inputs: Extent) -> bool:
    """`outputs` and `inputs` count the channels of one group."""
    fixed = [(axis.rows.steps, axis.size) for axis in axes]
    waste = math.prod(a / max(b, 1) for a, b in fixed if isinstance(a, int) and isinstance(b, int))
    columns = outputs * math.prod(axis.stride for axis in axes)
    is_thin = isinstance(columns, int) and isinstance(inputs, int) and columns < _FEWEST_COLUMNS <= inputs
    return all(axis.is_dense for axis in axes) and waste <= _MOST_WASTE and not is_thin


def _polyphase_filters(g: Builder, weight: Value, axes: Sequence[_Phases]) -> Value:
    """[groups, outputs, kernel..., inputs] as [groups * phases * outputs, taps..., inputs]."""
    for i, axis in enumerate(axes):
        weight = axis.split(g, weight, 2 + 2 * i)
    last, rank = weight.rank - 1, len(axes)
    weight = transpose(g, weight, [0, *range(3, last, 2), 1, *range(2, last, 2), last])
    return g.reshape(weight, (product(weight.shape[: rank + 2]), *weight.shape[rank + 2 :]))


def _pointwise_filters(g: Builder, weight: Value, axes: Sequence[_Phases]) -> Value:
    """[groups, outputs, kernel..., inputs] as [groups * kernel * outputs, 1..., inputs]."""
    last = weight.rank - 1
    weight = transpose(g, weight, [0, *range(2, last), 1, last])
    return g.reshape(weight, (product(weight.shape[:last]), *[1] * len(axes), weight.shape[last]))


def _overlap_add(g: Builder, products: Value, axes: Sequence[_Phases]) -> Value:
    """From [batch, (input, kernel)..., channels] to [batch, (row, phase)..., channels].

    Each row sums a diagonal of [input, tap]. With those two axes flattened, that is a dilated window.
    """
    windows = []
    for i, axis in enumerate(axes):
        products, at = axis.split(g, products, 2 + 2 * i), 1 + 2 * i
        rows, shape = axis.rows, products.shape
        size, taps = rows.size * rows.kernel, rows.kernel
        products = g.reshape(products, (*shape[:at], size, *shape[at + 2 :]))
        diagonal = Axis(size, taps, taps, rows.dilation * taps + 1, rows.low * taps, rows.high * taps)
        windows += [diagonal, Axis(axis.stride, 1)]
    return pool(g, "add", products, [*windows, Axis(products.shape[-1], 1)])


def convolve_transposed(
    g: Builder, op: Conv | IntConv, x: Value, weight: Value, *zero_points: Value
) -> Value:
    """The result of `op`, whose window is transposed, for a kernel of fixed size."""
    (batch, *sizes, _), (channels, *kernel, inputs) = x.shape, weight.shape
    rank, groups = len(sizes), op.window.groups
    axes = [_Phases.of(op.window, i, *pair) for i, pair in enumerate(zip(sizes, kernel, strict=True))]
    outputs = channels // groups
    is_polyphase = _suits_polyphase(axes, outputs, inputs)

    def filters(like_weight: Value) -> Value:
        grouped = g.reshape(g.broadcast(like_weight, weight.shape), (groups, outputs, *kernel, inputs))
        return (_polyphase_filters if is_polyphase else _pointwise_filters)(g, grouped, axes)

    rows = [axis.rows if is_polyphase else Axis(axis.size, 1) for axis in axes]
    dilations, low, high = zip(*((row.dilation, row.low, row.high) for row in rows), strict=True)
    window = Window((), dilations, low, high, groups).completed(rank)
    plain = replace(op, window=window, dtype=sum_dtype(Value(op.dtype, ())))
    y = g.apply(plain, x, filters(weight), *(filters(zero) if zero.rank else zero for zero in zero_points))

    within = [axis.stride if is_polyphase else axis.kernel for axis in axes]
    y = g.reshape(y, (*y.shape[:-1], groups, *within, outputs))
    pairs = [position for i in range(1, rank + 1) for position in (i, i + rank + 1)]
    y = transpose(g, y, [0, *pairs, rank + 1, y.rank - 1])
    y = g.reshape(y, (*y.shape[:-2], groups * outputs))
    y = y if is_polyphase else _overlap_add(g, y, axes)
    y = g.reshape(y, (batch, *(axis.rows.steps * axis.stride for axis in axes), groups * outputs))
    for i, axis in enumerate(axes, 1):
        y = axis.cropped(g, y, i)
    return cast(g, y, op.dtype)
