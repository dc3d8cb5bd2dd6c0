"""Factorizations and solvers for stacks of matrices, [batch, rows, columns], in LAPACK's conventions.

Each is a loop whose step updates whole matrices under a mask, so no size changes from step to step, and any
size may be symbolic. They are meant for small matrices. `stacked` gives float64, in which they lose no
precision that a narrower result would show.
"""

from __future__ import annotations

import numpy as np

from quantir.graph.builder import Builder
from quantir.graph.casts import cast
from quantir.graph.control_flow import Step, repeat
from quantir.graph.movement import along, narrow, take_along, transpose
from quantir.graph.op import Value
from quantir.graph.reductions import position_of, reduce
from quantir.shape_library.symbolic import Extent, minimum, product

_ROWS, _COLUMNS = 1, 2


def stacked(g: Builder, x: Value) -> Value:
    """Matrices with any batch axes, as one stack in float64."""
    return g.reshape(cast(g, x, np.float64), [product(x.shape[:-2]), *x.shape[-2:]])


def _sweep(g: Builder, count: Extent, initial: list[Value], step: Step) -> list[Value]:
    """A step for each of `count` rows or columns. An empty matrix has none that a step could read."""
    return initial if count == 0 else repeat(g, count, initial, step)


def _numbers(g: Builder, a: Value, axis: int) -> Value:
    """The number of each row or column."""
    return along(g, g.iota(a.shape[axis]), axis, 3)


def _line(g: Builder, a: Value, axis: int, k: Extent) -> Value:
    """Row or column `k`, which keeps its axis."""
    return narrow(g, a, axis, k, 1)


def _diagonal(g: Builder, a: Value) -> Value:
    """As a column."""
    on_it = _numbers(g, a, _ROWS).equals(_numbers(g, a, _COLUMNS))
    return reduce(g, "add", g.where(on_it, a, 0), [_COLUMNS])


def _swapped(g: Builder, a: Value, k: Extent, other: Value) -> Value:
    """Row `k` changes places with the row `other`, of which each matrix has its own."""
    rows = _numbers(g, a, _ROWS)
    order = g.where(rows.equals(k), other, g.where(rows.equals(other), k, rows))
    return take_along(g, a, g.broadcast(order, a.shape), _ROWS)


def lu(g: Builder, a: Value) -> list[Value]:
    """L and U in one matrix, by partial pivoting, and as a column the row that each step swapped in."""
    rows, columns, count = _numbers(g, a, _ROWS), _numbers(g, a, _COLUMNS), minimum(*a.shape[1:])

    def eliminate(k: Extent, a: Value, pivots: Value) -> list[Value]:
        sizes = g.where(rows >= k, abs(_line(g, a, _COLUMNS, k)), -1)
        chosen = position_of(g, sizes, reduce(g, "maximum", sizes, [_ROWS]), _ROWS)
        a = _swapped(g, a, k, chosen)
        row, column = _line(g, a, _ROWS, k), _line(g, a, _COLUMNS, k)
        pivot = _line(g, row, _COLUMNS, k)
        factors = column / g.where(pivot.equals(0), 1, pivot)
        below = g.where(columns > k, a - factors * row, g.where(columns.equals(k), factors, a))
        return [g.where(rows > k, below, a), g.where(_numbers(g, pivots, _ROWS).equals(k), chosen, pivots)]

    return _sweep(g, count, [a, g.broadcast(g.constant(0, np.int64), [a.shape[0], count, 1])], eliminate)


def permuted(g: Builder, a: Value, pivots: Value, inverse: bool = False) -> Value:
    """`a` with the swaps of `lu` done to its rows, or undone."""
    count = pivots.shape[_ROWS]

    def swap(step: Extent, a: Value) -> list[Value]:
        k = count - 1 - step if inverse else step
        return [_swapped(g, a, k, _line(g, pivots, _ROWS, k))]

    return _sweep(g, count, [a], swap)[0]


def determinant_factors(g: Builder, a: Value) -> Value:
    """A column of numbers whose product is the determinant."""
    g.same(a.shape[_ROWS], a.shape[_COLUMNS], "the matrix is not square")
    packed, pivots = lu(g, a)
    diagonal = _diagonal(g, packed)
    return g.where(pivots.equals(_numbers(g, pivots, _ROWS)), diagonal, -diagonal)


def determinant(g: Builder, x: Value) -> Value:
    """Of matrices with any batch axes, in their own dtype."""
    total = reduce(g, "multiply", determinant_factors(g, stacked(g, x)), [_ROWS])
    return cast(g, g.reshape(total, x.shape[:-2]), x.dtype)


def solve_triangular(g: Builder, a: Value, b: Value, upper: bool, unit: bool = False) -> Value:
    """The x for which `a @ x` is `b`. Only one triangle is read, and with `unit` not its diagonal."""
    rows, count = _numbers(g, b, _ROWS), b.shape[_ROWS]

    def substitute(step: Extent, x: Value) -> list[Value]:
        k = count - 1 - step if upper else step
        column, row = _line(g, a, _COLUMNS, k), _line(g, x, _ROWS, k)
        row = row if unit else row / _line(g, column, _ROWS, k)
        return [g.where(rows < k if upper else rows > k, x - column * row, g.where(rows.equals(k), row, x))]

    return _sweep(g, count, [b], substitute)[0]


def cholesky(g: Builder, a: Value) -> Value:
    """The lower factor, from the lower triangle. From a minor that is not positive, it holds NaN."""
    rows, columns = _numbers(g, a, _ROWS), _numbers(g, a, _COLUMNS)

    def eliminate(k: Extent, a: Value) -> list[Value]:
        column = _line(g, a, _COLUMNS, k)
        column = column / g.map("sqrt", _line(g, column, _ROWS, k))
        rest = a - column * transpose(g, column, [0, 2, 1])
        return [g.where(columns > k, rest, g.where(columns.equals(k), column, a))]

    return g.where(rows >= columns, _sweep(g, a.shape[_COLUMNS], [a], eliminate)[0], 0)


def _reflected(g: Builder, a: Value, column: Value, tau: Value, k: Extent) -> Value:
    """`(I - tau v v') a`, where v is 0 above row `k`, 1 in it, and `column` below."""
    rows = _numbers(g, a, _ROWS)
    v = g.where(rows > k, column, cast(g, rows.equals(k), a.dtype))
    return a - v * (tau * reduce(g, "add", v * a, [_ROWS]))


def householder(g: Builder, a: Value) -> list[Value]:
    """The R of QR, with the vectors of Q's reflections below it, and a column of their factors tau."""
    rows, columns, count = _numbers(g, a, _ROWS), _numbers(g, a, _COLUMNS), minimum(*a.shape[1:])

    def reflect(k: Extent, a: Value, taus: Value) -> list[Value]:
        column = g.where(rows >= k, _line(g, a, _COLUMNS, k), 0)
        head, tail = (
            _line(g, column, _ROWS, k),
            reduce(g, "maximum", g.where(rows > k, abs(column), 0), [_ROWS]),
        )
        is_done, scale = tail.equals(0), g.map("maximum", abs(head), tail)
        scaled = column / scale
        length = g.map("sqrt", reduce(g, "add", scaled * scaled, [_ROWS])) * scale
        new_head = g.where(is_done, head, g.where(1 / head < 0, length, -length))
        tau, vector = (
            g.where(is_done, 0, 1 - head / new_head),
            g.where(is_done, 0, column / (head - new_head)),
        )
        stored = g.where(rows > k, vector, g.where(rows.equals(k), new_head, a))
        a = g.where(columns > k, _reflected(g, a, vector, tau, k), g.where(columns.equals(k), stored, a))
        return [a, g.where(_numbers(g, taus, _ROWS).equals(k), tau, taus)]

    return _sweep(g, count, [a, g.broadcast(g.constant(0, a.dtype), [a.shape[0], count, 1])], reflect)


def apply_reflections(g: Builder, vectors: Value, taus: Value, a: Value, transposed: bool = False) -> Value:
    """`Q @ a`, or `Q' @ a`, for the Q that `householder` describes."""
    count = taus.shape[_ROWS]

    def reflect(step: Extent, a: Value) -> list[Value]:
        k = step if transposed else count - 1 - step
        return [_reflected(g, a, _line(g, vectors, _COLUMNS, k), _line(g, taus, _ROWS, k), k)]

    return _sweep(g, count, [a], reflect)[0]
