"""Float32 arithmetic that finds its own rounding errors, for targets without float64 or a true FMA."""

from __future__ import annotations

from torch_mlir import ir

from quantir.ir.scalars import add, compare, multiply, select, subtract


def _if_finite(lost: ir.Value) -> ir.Value:
    """The error of a step that overflowed means nothing."""
    return select(compare("oeq", subtract(lost, lost), 0), lost, 0)


def two_sum(a: ir.Value, b: ir.Value) -> tuple[ir.Value, ir.Value]:
    """The rounded sum, and exactly what rounding left out of it (Knuth)."""
    total = add(a, b)
    from_b = subtract(total, a)
    return total, _if_finite(add(subtract(a, subtract(total, from_b)), subtract(b, from_b)))


def _halves(x: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Two numbers of 12 bits that add up to `x`, so that products of them are exact (Veltkamp)."""
    spread = multiply(x, 2**12 + 1)
    high = subtract(spread, subtract(spread, x))
    return high, subtract(x, high)


def two_product(a: ir.Value, b: ir.Value) -> tuple[ir.Value, ir.Value]:
    """The rounded product, and exactly what rounding left out of it (Dekker)."""
    product, (a_high, a_low), (b_high, b_low) = multiply(a, b), _halves(a), _halves(b)
    lost = subtract(multiply(a_high, b_high), product)
    for left, right in ((a_high, b_low), (a_low, b_high), (a_low, b_low)):
        lost = add(lost, multiply(left, right))
    return product, _if_finite(lost)


def add_to_pair(high: ir.Value, low: ir.Value, x: ir.Value) -> tuple[ir.Value, ir.Value]:
    """`(high + low) + x`, again as a rounded number and what rounding left out of it."""
    total, lost = two_sum(high, x)
    return two_sum(total, add(low, lost))


def multiply_pair(high: ir.Value, low: ir.Value, x: ir.Value) -> tuple[ir.Value, ir.Value]:
    """`(high + low) * x`, again as such a pair. A product that is zero keeps its sign."""
    product, lost = two_product(high, x)
    total, lost = two_sum(product, _if_finite(add(multiply(low, x), lost)))
    return select(compare("oeq", total, 0), product, total), lost


def fused_multiply_add(a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    """`a * b + c`, with the errors of both steps added back before the last rounding."""
    product, product_lost = two_product(a, b)
    total, sum_lost = two_sum(product, c)
    return add(total, add(sum_lost, product_lost))
