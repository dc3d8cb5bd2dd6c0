"""Max and average pooling in any number of dimensions, as reductions over a padded input.

Windows, `ceil_mode` and divisors follow eager PyTorch, and sizes may be dynamic.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import arith

from quantir.ir import builders
from quantir.ir.bridge import UNKNOWN, to_builtin, torch_constant, unpack
from quantir.ir.builders import Size, index
from quantir.ir.rewriting import Declined, replacement
from quantir.ir.scalars import add, compare, convert, multiply, select, subtract
from quantir.ir.traversal import has_uses, name_of
from quantir.ir.types import element_of, is_float, shape_of


@dataclass(frozen=True)
class _Axis:
    """How the window moves along one spatial axis of `length` elements."""

    length: Size
    kernel: int
    stride: int
    padding: int = 0
    dilation: int = 1
    ceil_mode: bool = False

    @property
    def span(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    def outputs(self) -> Size:
        """With `ceil_mode` the last window may overhang the padding, but must start before the input ends."""
        slack = 2 * self.padding - self.span + self.stride
        if self.ceil_mode:
            slack = min(slack, self.padding) + self.stride - 1
        return builders.affine_size(self.length, 1, slack, self.stride)

    def overhang(self) -> int:
        """How far the last window can reach beyond the padding."""
        if not self.ceil_mode:
            return 0
        if isinstance(self.length, int):
            return max(0, (self.outputs() - 1) * self.stride + self.span - self.length - 2 * self.padding)
        return self.stride - 1

    def count(self, output: ir.Value, include_padding: bool) -> ir.Value:
        """How many elements the window of an output averages over."""
        margin = self.padding if include_padding else 0
        start = subtract(multiply(output, self.stride), self.padding)
        end = arith.minsi(add(start, self.kernel), add(index(self.length), margin))
        return subtract(end, arith.maxsi(start, index(-margin)))


def _rank(op: ir.OpView) -> int:
    return int(name_of(op).partition("pool")[2][0])


def _axes(x: ir.Value, rank: int, *lists: Sequence[int], ceil_mode: bool) -> list[_Axis]:
    """`lists` are the kernel, stride, padding and perhaps dilation, with one entry or one an axis."""
    kernel, stride, *rest = lists
    columns = [
        list(values) * rank if len(values) == 1 else values for values in (kernel, stride or kernel, *rest)
    ]
    lengths = builders.sizes(x)[-rank:]
    return [replace(_Axis(*row), ceil_mode=ceil_mode) for row in zip(lengths, *columns, strict=True)]


def _pool(x: ir.Value, axes: Sequence[_Axis], identity: float, combine: Callable[..., ir.Value]) -> ir.Value:
    leading, element = x.type.rank - len(axes), element_of(x)
    filler = builders.scalar(identity, element)
    shape = [*builders.sizes(x)[:leading], *(axis.outputs() for axis in axes)]
    low = [0] * leading + [axis.padding for axis in axes]
    high = [0] * leading + [axis.padding + axis.overhang() for axis in axes]
    loops = builders.loops(len(shape) + len(axes))
    outer, taps = loops[: len(shape)], loops[len(shape) :]
    at = [o * axis.stride + t * axis.dilation for o, t, axis in zip(outer[leading:], taps, axes, strict=True)]
    # As in linalg's named pooling ops, an operand that is never read gives the window's loops their sizes.
    window = builders.empty([axis.kernel for axis in axes], element)
    return builders.generic(
        [(builders.pad(x, low, high, filler), [*outer[:leading], *at]), (window, taps)],
        [(builders.filled(shape, filler), outer)],
        lambda value, _, accumulator: combine(accumulator, value),
        parallel=len(shape),
        reductions=len(axes),
    ).result


def _arguments(op: ir.OpView) -> list[Any] | None:
    arguments = [torch_constant(operand) for operand in list(op.operands)[1:]]
    return None if UNKNOWN in arguments or unpack(op.operands[0].type) is None else arguments


def _divided(total: ir.Value, divisor: int | ir.Value) -> ir.Value:
    element = element_of(total)
    if isinstance(divisor, int):
        return builders.elementwise(
            [total], element, lambda x: arith.divf(x, builders.scalar(divisor, element))
        )
    return builders.elementwise([total, divisor], element, arith.divf)


@replacement(*(f"torch.aten.max_pool{n}d{suffix}" for n in (1, 2, 3) for suffix in ("", "_with_indices")))
def lower_max_pool(op: ir.OpView) -> list[ir.Value] | Declined:
    if (arguments := _arguments(op)) is None or any(map(has_uses, list(op.results)[1:])):
        return Declined("the window is not constant, or the indices are used")
    x = to_builtin(op.operands[0])
    axes = _axes(x, _rank(op), *arguments[:4], ceil_mode=arguments[4])
    if is_float(x):
        result = _pool(x, axes, -math.inf, arith.maximumf)
    elif str(op.operands[0].type).endswith("ui8>"):
        result = _pool(x, axes, 0, arith.maxui)
    else:
        result = _pool(x, axes, -(1 << (element_of(x).width - 1)), arith.maxsi)
    unused = [
        builders.empty(builders.sizes(result), ir.IntegerType.get_signless(64)) for _ in list(op.results)[1:]
    ]
    return [result, *unused]


@replacement(*(f"torch.aten.avg_pool{n}d" for n in (1, 2, 3)))
def lower_average_pool(op: ir.OpView) -> list[ir.Value] | Declined:
    if (arguments := _arguments(op)) is None or not is_float(x := to_builtin(op.operands[0])):
        return Declined("the window is not constant, or the input is not float")
    *window, ceil_mode, include_padding = arguments[:5]
    override = arguments[5] if len(arguments) > 5 else None
    axes = _axes(x, _rank(op), *window, ceil_mode=ceil_mode)
    total = _pool(x, axes, 0, arith.addf)
    if override or not any(axis.overhang() or (axis.padding and not include_padding) for axis in axes):
        return [_divided(total, override or math.prod(axis.kernel for axis in axes))]

    def divisor(*outputs: ir.Value) -> ir.Value:
        counts = [axis.count(output, include_padding) for axis, output in zip(axes, outputs, strict=True)]
        return convert(reduce(multiply, counts), element_of(x))

    return [_divided(total, builders.tabulate(builders.sizes(total)[-len(axes) :], element_of(x), divisor))]


def _bin(output: ir.Value, length: Size, bins: int) -> tuple[ir.Value, ir.Value]:
    """The first input of an adaptive pool's output, and the one after its last."""
    start = multiply(output, index(length))
    return arith.divsi(start, index(bins)), arith.divsi(add(add(start, index(length)), bins - 1), index(bins))


def _sum_bins(x: ir.Value, axes: Sequence[int], bins: int) -> ir.Value:
    """Sum one axis into `bins` adaptive bins, or any number of axes into a single bin."""
    sizes, zero = builders.sizes(x), builders.scalar(0, element_of(x))
    loops = builders.loops(len(sizes) + len(axes))
    outer, summed = loops[: len(sizes)], dict(zip(axes, loops[len(sizes) :], strict=True))

    def body(value: ir.Value, total: ir.Value) -> ir.Value:
        if bins > 1:
            (start, end), at = (
                _bin(builders.loop_index(axes[0]), sizes[axes[0]], bins),
                builders.loop_index(len(sizes)),
            )
            value = select(arith.andi(compare("sge", at, start), compare("slt", at, end)), value, zero)
        return add(total, value)

    init = builders.filled([bins if axis in axes else size for axis, size in enumerate(sizes)], zero)
    access = (x, [summed.get(axis, loop) for axis, loop in enumerate(outer)])
    return builders.generic([access], [(init, outer)], body, parallel=len(sizes), reductions=len(axes)).result


@replacement(
    *(f"torch.aten.adaptive_avg_pool{n}d" for n in (1, 2, 3)),
    *(f"torch.aten._adaptive_avg_pool{n}d" for n in (2, 3)),
)
def lower_adaptive_average_pool(op: ir.OpView) -> list[ir.Value] | Declined:
    result, rank = unpack(op.result.type), _rank(op)
    bins = [] if result is None else [size for size in result[0][-rank:] if size]
    if (
        len(bins) != rank
        or unpack(op.operands[0].type) is None
        or not is_float(x := to_builtin(op.operands[0]))
    ):
        return Declined("the output size is not constant, or the input is not float")
    known, lengths = shape_of(x)[-rank:], builders.sizes(x)[-rank:]
    kernel = [n // count for n, count in zip(known, bins, strict=True) if n is not None and n % count == 0]
    spatial = range(x.type.rank - rank, x.type.rank)
    if max(bins) == 1:
        total = _sum_bins(x, spatial, 1)
    elif len(kernel) == rank:
        total = _pool(x, _axes(x, rank, kernel, kernel, ceil_mode=False), 0, arith.addf)
    else:
        total = reduce(lambda t, pair: _sum_bins(t, [pair[0]], pair[1]), zip(spatial, bins, strict=True), x)
    if len(kernel) == rank:
        return [_divided(total, math.prod(kernel))]

    def divisor(*outputs: ir.Value) -> ir.Value:
        ranges = map(_bin, outputs, lengths, bins)
        return convert(reduce(multiply, [subtract(end, start) for start, end in ranges]), element_of(x))

    return [_divided(total, builders.tabulate(bins, element_of(x), divisor))]


PATTERNS = (lower_max_pool, lower_average_pool, lower_adaptive_average_pool)
