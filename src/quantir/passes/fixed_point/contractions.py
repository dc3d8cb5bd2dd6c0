"""A float matmul or convolution between integer layers, such as those of attention, on int8 hardware.

Each row of each operand is shifted until its largest element has 15 bits. Those are cut into a high byte and
seven low bits, and the four products of those parts are integer contractions.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from quantir.graph import Builder, Value
from quantir.graph.casts import cast
from quantir.graph.contractions import Conv, IntConv, IntMatmul, Matmul
from quantir.graph.fixed_point import requantize
from quantir.graph.movement import along, move_axis
from quantir.passes.fixed_point.nonlinear import normalized, shifted
from quantir.passes.fixed_point.reals import INT32, NoFixedPoint, Real, Term, settle

_LOW_BITS, _DROPPED_BITS = 7, 16
_MOST_TERMS = 2**16
"""Two sums of so many products of bytes fit in 32 bits together."""


def _bytes(g: Builder, term: Term, axes: Sequence[int]) -> tuple[Value, Value, Value]:
    """The high and the low part of each element, and how far each row was shifted left."""
    rows, count = normalized(g, term.value, axes)
    short = requantize(g, rows, 2.0**-_DROPPED_BITS, bounds=(-(2**14), 2**14 - 1), rounding="single")
    high, low = g.map("shift_right", short, _LOW_BITS), short & (2**_LOW_BITS - 1)
    return cast(g, high, np.int8), cast(g, low, np.int8), count - _DROPPED_BITS


def contract(g: Builder, op: Matmul | Conv, lhs: Real, rhs: Real, limit: float, averages: bool) -> Real:
    """The result saturates beyond `limit`. It `averages` if each row of `lhs` holds weights that sum to 1."""
    rank = len(rhs.shape)
    if min(len(lhs.shape), rank) < 2:
        raise NoFixedPoint("it is not quantized, and an operand is a vector")
    integer: IntMatmul | IntConv
    if isinstance(op, Conv):
        integer, left_axes = IntConv(INT32, True, True, op.window), list(range(1, rank))
        right_axes = left_axes
    else:
        integer, left_axes = IntMatmul(INT32, True, True, op.transpose_rhs), [len(lhs.shape) - 1]
        right_axes = [rank - (1 if op.transpose_rhs else 2)]
    if (terms := math.prod(rhs.shape[axis] for axis in right_axes)) >= _MOST_TERMS:
        raise NoFixedPoint(
            f"it is not quantized, and sums {terms:,} terms, where the limit is {_MOST_TERMS - 1:,}"
        )

    left, right, zero = settle(g, lhs), settle(g, rhs), g.constant(0, np.int8)
    (a_high, a_low, a_count), (b_high, b_low, b_count) = (
        _bytes(g, left, left_axes),
        _bytes(g, right, right_axes),
    )
    if isinstance(op, Conv):
        b_count = along(g, b_count, -1, rank)
    elif op.transpose_rhs:
        b_count = move_axis(g, b_count, -1, -2)

    def product(a: Value, b: Value) -> Value:
        return g.apply(integer, a, b, zero, zero)

    most = terms * 2**14
    parts = (
        Term(product(a_high, b_high), np.asarray(4.0**_LOW_BITS), (-most, most)),
        Term(
            product(a_high, b_low) + product(a_low, b_high), np.asarray(2.0**_LOW_BITS), (-2 * most, 2 * most)
        ),
        Term(product(a_low, b_low), np.asarray(1.0), (0, most)),
    )
    total = settle(g, Real(Real.of(parts[0].value, 1, (0, 0)).shape, parts))
    sums = (
        terms * right.reach
        if rhs.terms
        else np.abs(np.broadcast_to(rhs.offset, rhs.shape)).sum(tuple(right_axes)).max()
    )
    reach = 2 * right.reach if averages else left.reach * float(sums)
    return shifted(g, total.value, a_count + b_count, total.step * left.step * right.step, min(reach, limit))
