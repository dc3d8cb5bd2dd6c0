"""Exact integer Winograd convolution, for 3x3 windows with unit strides.

F(m, 3) computes m x m outputs from an (m + 2) x (m + 2) patch `d` and a filter `g` as

    Y = A [ (G g G') * (B d B') ] A'

with (m + 2)**2 multiplications in place of 9 * m**2. Summed over channels, the middle is a batch of matmuls.
`G` is scaled here to hold integers, so nothing is rounded, and `Y` comes out multiplied by `scale**2`. The
operands must fit 16 bits. All else is computed modulo 2**32, where dividing by the scale's odd part is a
multiplication. Its factors of two shift bits out, so the true sums must leave that many bits spare. The known
weights show whether they do.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantir.backends.cpu.contractions.microkernels import MicroKernel, microkernels
from quantir.loops.contractions import Contraction
from quantir.loops.evaluate import Array, evaluate, is_evaluable
from quantir.loops.expr import I16, I32, Expr, Reduce, at_least, const, guard
from quantir.loops.graph import Stage, UnrolledStage
from quantir.loops.index import Var, extent, flatten, index, substitute, unflatten
from quantir.loops.ranges import Range, value_range
from quantir.loops.tensors import Constant
from quantir.runtime.targets import Target

Matrix = tuple[tuple[int, ...], ...]

_WEIGHT_BYTES_PER_CYCLE, _BUFFER_BYTES_PER_CYCLE = 6, 32
"""What one core draws from memory, and from its caches. Transformed weights are 4 to 8 times larger."""

_LEAST_GAIN = 1.15


@dataclass(frozen=True)
class Transform:
    outputs: int
    scale: int
    b: Matrix
    g: Matrix
    a: Matrix

    @property
    def inputs(self) -> int:
        return self.outputs + 2

    @property
    def shift(self) -> int:
        return 2 * ((self.scale & -self.scale).bit_length() - 1)


# fmt: off
_TRANSFORMS = (
    Transform(
        outputs=2, scale=2,
        b=((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1)),
        g=((2, 0, 0), (1, 1, 1), (1, -1, 1), (0, 0, 2)),
        a=((1, 1, 1, 0), (0, 1, -1, -1)),
    ),
    Transform(  # G's last row would be 24, too much for 16 bits, so a factor of 2 is in A's last column.
        outputs=4, scale=24,
        b=((4, 0, -5, 0, 1, 0), (0, -4, -4, 1, 1, 0), (0, 4, -4, -1, 1, 0),
           (0, -2, -1, 2, 1, 0), (0, 2, -1, -2, 1, 0), (0, 4, 0, -5, 0, 1)),
        g=((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 12)),
        a=((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 2)),
    ),
)
# fmt: on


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

    @functools.cached_property
    def weights(self) -> Array:
        """As [tap row, tap column, channel, filter]."""
        column = Var(extent(self.contraction.columns))
        side = substitute(self.contraction.rhs, unflatten(column, self.contraction.columns))
        return evaluate([*self.taps, self.channel, column], side)


def choose_winograd(contraction: Contraction, direct: MicroKernel, target: Target) -> Winograd | None:
    """The fastest exact transform for `contraction`, if it is a 3x3 convolution, that beats `direct`."""
    *taps, _ = contraction.k
    if contraction.batch or contraction.lhs.dtype != I32 or [tap.size.static for tap in taps] != [3, 3]:
        return None
    height, width = (_slides_with(contraction, tap) for tap in taps)
    if height is None or width is None or height is width or not is_evaluable(contraction.rhs):
        return None
    images = tuple(var for var in contraction.rows if var not in (height, width))
    wide = next(kernel for kernel in microkernels(target, I32) if kernel.lhs.dtype == I16)
    filters = extent([*contraction.k, *contraction.columns]).estimate()
    limit = filters * (extent(contraction.rows).estimate() / direct.rate + 1 / _WEIGHT_BYTES_PER_CYCLE)
    plans = [Winograd(contraction, images, height, width, (taps[0], taps[1]), each) for each in _TRANSFORMS]
    plans = [plan for plan in plans if _cycles(plan, wide) * _LEAST_GAIN < limit]
    return next(filter(_is_exact, sorted(plans, key=lambda plan: _cycles(plan, wide))), None)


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
    products = points * channels * filters * (tiles / kernel.rate + 2 / _WEIGHT_BYTES_PER_CYCLE)
    written_and_read = 2 * tiles * (points + size**2) * (2 * channels + 4 * filters)
    return products + written_and_read / _BUFFER_BYTES_PER_CYCLE


def _is_exact(plan: Winograd) -> bool:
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
    size, channel, column = transform.outputs, plan.channel, Var(extent(contraction.columns))
    down, across = Var(plan.height.size.ceil_div(size)), Var(plan.width.size.ceil_div(size))
    tile, point = (*plan.images, down, across), (Var(transform.inputs), Var(transform.inputs))

    y, x = Var(down.size * size + 2), Var(across.size * size + 2)
    value = substitute(contraction.lhs, {plan.height: y, plan.width: x, **dict.fromkeys(plan.taps, 0)}).to(
        I16
    )
    inside = at_least(plan.height.size + 1, y) & at_least(plan.width.size + 1, x)
    padded = Stage.of([*plan.images, y, x, channel], guard(inside, value, const(0, I16)), node, stored=True)

    span = range(transform.inputs)
    patch = [
        [padded[*plan.images, index(down) * size + i, index(across) * size + j, channel] for j in span]
        for i in span
    ]
    transformed = _element(_sandwich(transform.b, patch), point)
    inputs = UnrolledStage.of([*tile, *point, channel], transformed, node, stored=True, unrolled=point)

    filters = Constant(np.array(_sandwich(transform.g, plan.weights.astype(np.int16))))
    term = inputs[inputs.vars].to(I32) * filters[*point, channel, column].to(I32)
    sums = Stage.of(
        [*tile, *point, column], Reduce("arith.addi", (channel,), term, const(0, I32)), node, stored=True
    )

    place = Var(size), Var(size)
    products = [[sums[*tile, i, j, column] for j in span] for i in span]
    scaled = _element(_sandwich(transform.a, products), place)
    inverse = pow(transform.scale**2 >> transform.shift, -1, 2**32)
    exact = scaled * inverse >> transform.shift
    axes = [*plan.images, down, place[0], across, place[1], column]
    outputs = UnrolledStage.of(axes, exact, node, stored=True, unrolled=place)

    h, w = index(plan.height), index(plan.width)
    total = outputs[*plan.images, h // size, h % size, w // size, w % size, flatten(contraction.columns)]
    return (padded, inputs, sums, outputs), total


def _sandwich(matrix: Matrix, block: Iterable[Sequence[Any]]) -> list[list[Any]]:
    """`matrix @ block @ matrix.T`, for a block of expressions or of arrays."""
    half = [[_combine(row, line) for row in matrix] for line in block]
    return [[_combine(row, line) for line in zip(*half, strict=True)] for row in matrix]


def _element(block: Sequence[Sequence[Expr]], at: tuple[Var, Var]) -> Expr:
    return _pick(at[0], [_pick(at[1], line) for line in block])


def _pick(var: Var, cases: Sequence[Expr]) -> Expr:
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        result = guard(at_least(var, number), case, result)
    return result


def _combine(coefficients: Sequence[int], values: Sequence[Any]) -> Any:
    """A linear combination, grouped by coefficient so that rows share their sums and differences."""
    terms = sorted(
        ((c, x) for c, x in zip(coefficients, values, strict=True) if c), key=lambda term: abs(term[0])
    )
    groups = []
    for _, members in itertools.groupby(terms, key=lambda term: abs(term[0])):
        (lead, total), *others = members
        for coefficient, value in others:
            total = total + value if coefficient == lead else total - value
        groups.append(total * lead)
    return functools.reduce(operator.add, groups)
