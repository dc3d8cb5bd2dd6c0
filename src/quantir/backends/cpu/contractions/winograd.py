"""Winograd convolution, for 3x3 windows with unit strides.

F(m, 3) computes m x m outputs from an (m + 2) x (m + 2) patch `d` and a filter `g` as

    Y = A [ (G g G') * (B d B') ] A'

with (m + 2)**2 multiplications in place of 9 * m**2. Summed over channels, the middle is a batch of matmuls.

Integer sums are exact. `G` is scaled to hold integers, so nothing is rounded, and `Y` comes out multiplied by
`scale**2`. The operands must fit 16 bits. All else is computed modulo 2**32, where dividing by the scale's
odd part is a multiplication. Its factors of two shift bits out, so the true sums must leave that many bits
spare. The known weights show whether they do.

In floats, an infinity or a NaN would spread over its whole patch. So an output that is not finite is computed
again, as a plain sum.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quantir.backends.cpu.contractions.microkernels import MicroKernel, microkernels
from quantir.backends.cpu.contractions.winograd_transforms import TRANSFORMS, Matrix, Transform, sandwich
from quantir.loops.contractions import Contraction
from quantir.loops.evaluate import Array, evaluate, is_evaluable
from quantir.loops.expr import BOOL, F32, I16, I32, DType, Expr, Reduce, apply, at_least, const, guard
from quantir.loops.graph import Stage, UnrolledStage
from quantir.loops.index import Var, extent, flatten, index, substitute, unflatten
from quantir.loops.ranges import Range, value_range
from quantir.loops.tensors import Constant, tensors_read
from quantir.runtime.targets import Target

_WEIGHT_BYTES_PER_CYCLE, _BUFFER_BYTES_PER_CYCLE = 6, 32
"""What one core draws from memory, and from its caches. Transformed weights are 4 to 8 times larger."""

_LEAST_GAIN = 1.15


@dataclass(frozen=True)
class Winograd:
    """A convolution, over `images` of `height` by `width` outputs, and the transform that it will use."""

    contraction: Contraction
    images: tuple[Var, ...]
    height: Var
    width: Var
    taps: tuple[Var, Var]
    transform: Transform

    @property
    def channel(self) -> Var:
        return self.contraction.k[-1]

    @property
    def operand_type(self) -> DType:
        return I16 if self.contraction.lhs.dtype == I32 else F32

    @functools.cached_property
    def weights(self) -> Array:
        """As [tap row, tap column, channel, filter]."""
        column = Var(extent(self.contraction.columns))
        side = substitute(self.contraction.rhs, unflatten(column, self.contraction.columns))
        return evaluate([*self.taps, self.channel, column], side)


def choose_winograd(contraction: Contraction, direct: MicroKernel, target: Target) -> Winograd | None:
    """The fastest valid transform for `contraction`, if it is a 3x3 convolution, that beats `direct`."""
    *taps, _ = contraction.k
    dtype = contraction.lhs.dtype
    if dtype == F32 and any(tensor.dtype != F32 for tensor in tensors_read(contraction.rhs)):
        return None  # The weights are stored narrower, and are to stay so.
    if contraction.batch or contraction.stack.axes:
        return None
    if dtype not in TRANSFORMS or [tap.size.static for tap in taps] != [3, 3]:
        return None
    height, width = (_slides_with(contraction, tap) for tap in taps)
    if height is None or width is None or height is width or not is_evaluable(contraction.rhs):
        return None
    images = tuple(var for var in contraction.rows if var not in (height, width))
    wide = next(kernel for kernel in microkernels(target, dtype) if kernel.lhs.dtype in (I16, F32))
    filters = extent([*contraction.k, *contraction.columns]).estimate()
    limit = filters * (
        extent(contraction.rows).estimate() / direct.rate
        + direct.rhs.dtype.itemsize / _WEIGHT_BYTES_PER_CYCLE
    )
    plans = [
        Winograd(contraction, images, height, width, (taps[0], taps[1]), each) for each in TRANSFORMS[dtype]
    ]
    plans = [plan for plan in plans if _cycles(plan, wide) * _LEAST_GAIN < limit]
    return next(filter(_is_valid, sorted(plans, key=lambda plan: _cycles(plan, wide))), None)


def _slides_with(contraction: Contraction, tap: Var) -> Var | None:
    """The row loop such that the left side depends on it and `tap` only through their sum."""
    lhs = contraction.lhs
    return next(
        (row for row in contraction.rows if substitute(lhs, {row: index(row) + tap, tap: 0}) is lhs), None
    )


def _cycles(plan: Winograd, kernel: MicroKernel) -> float:
    size, points = plan.transform.outputs, plan.transform.inputs**2
    tiles = (
        extent(plan.images) * plan.height.size.ceil_div(size) * plan.width.size.ceil_div(size)
    ).estimate()
    channels, filters = plan.channel.size.estimate(), extent(plan.contraction.columns).estimate()
    itemsize = plan.operand_type.itemsize
    products = points * channels * filters * (tiles / kernel.rate + itemsize / _WEIGHT_BYTES_PER_CYCLE)
    written_and_read = 2 * tiles * (points + size**2) * (itemsize * channels + 4 * filters)
    return products + written_and_read / _BUFFER_BYTES_PER_CYCLE


def _is_valid(plan: Winograd) -> bool:
    if plan.operand_type == F32:
        return bool(np.isfinite(plan.weights).all())
    transform, weights, inputs = plan.transform, plan.weights, value_range(plan.contraction.lhs)

    def fits_16_bits(largest: int, matrix: Matrix) -> bool:
        return largest * max(sum(map(abs, row)) for row in matrix) ** 2 <= Range.of(I16).high

    positive, negative = (part(weights, 0).sum((0, 1, 2), np.int64) for part in (np.maximum, np.minimum))
    highest, lowest = (positive * a + negative * b for a, b in (inputs[::-1], inputs))
    largest_sum = max(highest.max(), -lowest.min())
    return (
        fits_16_bits(inputs.magnitude, transform.b)
        and fits_16_bits(max(int(weights.max()), -int(weights.min())), transform.g)
        and bool(largest_sum < 2 ** (31 - transform.shift))
    )


def winograd_stages(plan: Winograd) -> tuple[tuple[Stage, Stage, Stage, Stage], Expr]:
    """The padded input, its transform, the matmuls and the output tiles; and the sum, read from those."""
    contraction, transform, node = plan.contraction, plan.transform, plan.contraction.node
    dtype, narrow = contraction.lhs.dtype, plan.operand_type
    size, channel, column = transform.outputs, plan.channel, Var(extent(contraction.columns))
    down, across = Var(plan.height.size.ceil_div(size)), Var(plan.width.size.ceil_div(size))
    tile, point = (*plan.images, down, across), (Var(transform.inputs), Var(transform.inputs))

    y, x = Var(down.size * size + 2), Var(across.size * size + 2)
    value = substitute(contraction.lhs, {plan.height: y, plan.width: x, **dict.fromkeys(plan.taps, 0)})
    inside = at_least(plan.height.size + 1, y) & at_least(plan.width.size + 1, x)
    padded = Stage.of(
        [*plan.images, y, x, channel], guard(inside, value.to(narrow), const(0, narrow)), node, stored=True
    )

    span = range(transform.inputs)
    patch = [
        [padded[*plan.images, index(down) * size + i, index(across) * size + j, channel] for j in span]
        for i in span
    ]
    transformed = _element(sandwich(transform.b, patch), point)
    inputs = UnrolledStage.of([*tile, *point, channel], transformed, node, stored=True, unrolled=point)

    filters = Constant(_filters(plan))
    term = inputs[inputs.vars].to(dtype) * filters[*point, channel, column].to(dtype)
    sums = Stage.of([*tile, *point, column], _sum((channel,), term), node, stored=True)

    place = Var(size), Var(size)
    products = [[sums[*tile, i, j, column] for j in span] for i in span]
    result = _element(sandwich(transform.a, products), place)
    if dtype == I32:
        result = result * pow(transform.scale**2 >> transform.shift, -1, 2**32) >> transform.shift
    axes = [*plan.images, down, place[0], across, place[1], column]
    outputs = UnrolledStage.of(axes, result, node, stored=True, unrolled=place)

    h, w = index(plan.height), index(plan.width)
    total: Expr = outputs[
        *plan.images, h // size, h % size, w // size, w % size, flatten(contraction.columns)
    ]
    if dtype == F32:
        pixel = padded[*plan.images, h + plan.taps[0], w + plan.taps[1], channel]
        weight = Constant(plan.weights)[*plan.taps, channel, flatten(contraction.columns)]
        total = guard(apply("math.isfinite", total, dtype=BOOL), total, _sum(contraction.k, pixel * weight))
    return (padded, inputs, sums, outputs), total


def _filters(plan: Winograd) -> Array:
    g = plan.transform.g
    if plan.operand_type == I16:
        return np.array(sandwich(g, plan.weights.astype(I16)))
    both = np.kron(g, g) / plan.transform.scale**2
    return (both @ plan.weights.reshape(9, -1)).astype(F32).reshape(len(g), len(g), *plan.weights.shape[2:])


def _sum(over: tuple[Var, ...], term: Expr) -> Expr:
    return Reduce("arith.addi" if term.dtype == I32 else "arith.addf", over, term, term.like(0))


def _element(block: Sequence[Sequence[Expr]], at: tuple[Var, Var]) -> Expr:
    return _pick(at[0], [_pick(at[1], line) for line in block])


def _pick(var: Var, cases: Sequence[Expr]) -> Expr:
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        result = guard(at_least(var, number), case, result)
    return result
