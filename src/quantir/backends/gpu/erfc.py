"""The complementary error function in float32, which IREE lacks for SPIR-V. `1 - erf` has no tail."""

from __future__ import annotations

from functools import reduce
from math import erfc as exact_erfc

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from torch_mlir import ir
from torch_mlir.dialects import arith, math

from quantir.ir.scalars import add, clamp, compare, like, multiply, select, subtract

_LARGEST = 10.5
"""From here on the result is 0."""

_DEGREE = 11


def _coefficients() -> list[float]:
    """Of the polynomial p for which `erfc(z) = exp(-z * z) * t * p(t)`, where `t = 2 / (2 + z)`."""

    def p(t: float) -> float:
        z = 2 / t - 2
        return float(exact_erfc(z) * np.exp(z * z) / t)

    fit = Chebyshev.interpolate(np.vectorize(p), _DEGREE, domain=[2 / (2 + _LARGEST), 1])
    return [float(each) for each in fit.convert(kind=Polynomial).coef[::-1]]


def erfc(x: ir.Value) -> ir.Value:
    z = clamp(math.absf(x), 0, _LARGEST)
    t = arith.divf(like(2, z), add(z, 2))
    first, *others = _coefficients()
    p = reduce(lambda total, each: add(multiply(total, t), each), others, like(first, t))
    tail = multiply(math.exp(arith.negf(multiply(z, z))), multiply(t, p))
    return select(compare("olt", x, 0), subtract(like(2, x), tail), tail)
