"""Elementwise functions that are built from the graph's own."""

from __future__ import annotations

from quantir.graph.builder import Builder
from quantir.graph.casts import widened
from quantir.graph.op import Value


def is_nan(g: Builder, x: Value) -> Value:
    x = widened(g, x)
    return g.map("not_equal", x, x)


def integer_power(g: Builder, x: Value, exponent: Value, bits: int) -> Value:
    """By squaring, for an exponent below `2**bits`. A negative power is truncated, so it is mostly 0."""
    result, square = g.constant(1, x.dtype), x
    for bit in range(bits):
        result = g.where((exponent & (1 << bit)).equals(0), result, result * square)
        square = square * square
    return g.where(abs(x).equals(1) | (exponent >= 0), result, 0)
