"""The modified Bessel functions of the first kind, as in Kaiser windows and von Mises densities."""

from __future__ import annotations

import itertools
import math
import operator

import torch
from torch import Tensor

from quantir.frontend.torch.dtypes import as_real, compute_dtype
from quantir.frontend.torch.rules.gamma_functions import polynomial
from quantir.frontend.torch.rules.table import Rules
from quantir.frontend.torch.tracer import Tracer
from quantir.torch_internals import OpOverload

rules = Rules("Bessel functions")

_ASYMPTOTIC, _TERMS = 20, 36
"""This many terms are exact in float64: of the power series below that argument, and the asymptotic above."""


def _scaled(order: int, x: Tensor) -> Tensor:
    """`exp(-x) * I(x)` for a positive float64."""
    powers = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(_TERMS)]
    small = polynomial(x * x / 4, powers) * (x / 2 if order else 1) * (-x).exp()
    ratios = (((2 * k - 1) ** 2 - 4 * order) / (8 * k) for k in range(1, _TERMS))
    large = polynomial(1 / x, list(itertools.accumulate(ratios, operator.mul, initial=1.0)))
    return torch.where(x < _ASYMPTOTIC, small, large / (2 * math.pi * x).sqrt())


@rules.each("i0 special_i1 special_i0e special_i1e special_modified_bessel_i0 special_modified_bessel_i1")
def modified_bessel(op: OpOverload, t: Tracer, x: Tensor) -> Tensor:
    """As in eager mode, the result is infinite where `exp` overflows."""
    x, order = as_real(x), int("i1" in op.name())
    size = x.double().abs()
    result = _scaled(order, size)
    if not op.name().endswith("e"):
        result = result * size.exp().to(compute_dtype(x.dtype))
    return (torch.where(x < 0, -result, result) if order else result).to(x.dtype)
