"""Framing a signal, and a pass of a fast Fourier transform, each as one `linalg.generic`.

A pass computes a whole butterfly, and selects one result by the loops over the parts and the radix. Those
loops are marked `quantir.unrolled`: a back end that writes them out computes each butterfly only once.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TypeAlias

from torch_mlir import ir
from torch_mlir.dialects import arith

from quantir.dialects.attributes import encode
from quantir.graph.fourier import Butterflies, Frames, roots_of_unity
from quantir.ir import builders
from quantir.ir.scalars import Operand, add, compare, multiply, select, subtract
from quantir.ir.types import element_of

UNROLLED = "quantir.unrolled"

Pair: TypeAlias = tuple[ir.Value, ir.Value]
"""A real and an imaginary part."""


def _sum(x: Pair, y: Pair) -> Pair:
    return add(x[0], y[0]), add(x[1], y[1])


def _difference(x: Pair, y: Pair) -> Pair:
    return subtract(x[0], y[0]), subtract(x[1], y[1])


def _scaled(x: Pair, factor: float) -> Pair:
    return multiply(x[0], factor), multiply(x[1], factor)


def _product(x: Pair, real: Operand, imag: Operand) -> Pair:
    a, b = x
    return subtract(multiply(a, real), multiply(b, imag)), add(multiply(a, imag), multiply(b, real))


def _turned(x: Pair, y: Pair) -> tuple[Pair, Pair]:
    """`x - i y` and `x + i y`."""
    (a, b), (c, d) = x, y
    return (add(a, d), subtract(b, c)), (subtract(a, d), add(b, c))


def _butterfly(xs: Sequence[Pair]) -> list[Pair]:
    """The discrete Fourier transform of a few scalars."""
    radix = len(xs)
    if radix % 2:
        return _odd_butterfly(xs)
    halves = []
    for j, (even, odd) in enumerate(zip(_butterfly(xs[::2]), _butterfly(xs[1::2]), strict=True)):
        if 4 * j == radix:
            halves.append(_turned(even, odd))
            continue
        root = complex(roots_of_unity(j, radix))
        term = _product(odd, root.real, root.imag) if j else odd
        halves.append((_sum(even, term), _difference(even, term)))
    return [pair[half] for half in range(2) for pair in halves]


def _odd_butterfly(xs: Sequence[Pair]) -> list[Pair]:
    """Inputs q and -q meet the same cosine and opposite sines, and so do results j and -j."""
    radix, steps = len(xs), range(1, len(xs) // 2 + 1)
    sums, differences = [_sum(xs[q], xs[-q]) for q in steps], [_difference(xs[q], xs[-q]) for q in steps]
    results = [functools.reduce(_sum, sums, xs[0])] * radix
    for j in steps:
        roots = roots_of_unity([q * j for q in steps], radix)
        cosines = functools.reduce(_sum, map(_scaled, sums, roots.real), xs[0])
        sines = functools.reduce(_sum, map(_scaled, differences, -roots.imag))
        results[j], results[-j] = _turned(cosines, sines)
    return results


def _select_pair(condition: ir.Value, x: Pair, y: Pair) -> Pair:
    return select(condition, x[0], y[0]), select(condition, x[1], y[1])


def lower_butterflies(
    op: Butterflies, result: ir.Value, real: ir.Value, imag: ir.Value, twiddles: ir.Value | None = None
) -> ir.Value:
    batch, radix, groups, stride = builders.sizes(real)
    b, _, p, j, s = builders.loops(5)
    inputs: list[builders.Access] = [(x, [b, q, p, s]) for q in range(radix) for x in (real, imag)]
    inputs += [] if twiddles is None else [(twiddles, [part, j, p]) for part in range(2)]

    def body(*scalars: ir.Value) -> ir.Value:
        first, chosen, *others = _butterfly([(scalars[2 * q], scalars[2 * q + 1]) for q in range(radix)])
        number = builders.loop_index(3)
        for position, other in enumerate(others, 2):
            chosen = _select_pair(compare("sge", number, position), other, chosen)
        if twiddles is not None:
            chosen = _product(chosen, *scalars[-2:])
        chosen = _select_pair(compare("sge", number, 1), chosen, first)
        return select(compare("sge", builders.loop_index(1), 1), chosen[1], chosen[0])

    value = builders.mapped(inputs, [batch, 2, groups, radix, stride], element_of(real), body)
    value.owner.attributes[UNROLLED] = encode([1, 3])
    return builders.cast(value, result.type)


def lower_frames(op: Frames, result: ir.Value, x: ir.Value) -> ir.Value:
    *batch, size = builders.sizes(x)
    *outer, frame, sample = builders.loops(result.type.rank)
    span = builders.affine_size(size, offset=op.step - op.length)
    count = span // op.step if isinstance(span, int) else arith.floordivsi(span, builders.index(op.step))
    shape = [*batch, count, op.length]
    value = builders.mapped([(x, [*outer, frame * op.step + sample])], shape, element_of(x), lambda y: y)
    return builders.cast(value, result.type)


LOWERINGS = {Butterflies: lower_butterflies, Frames: lower_frames}
