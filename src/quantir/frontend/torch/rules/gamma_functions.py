"""The gamma function's relatives, computed in float64.

A small argument is moved up by the function's recurrence until its asymptotic series, whose coefficients are
Bernoulli numbers, is exact. A negative one is reflected.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from quantir.frontend.torch.dtypes import as_dtype, as_real, compute_dtype
from quantir.frontend.torch.rules.table import Rules
from quantir.frontend.torch.tracer import Tracer
from quantir.torch_internals import common_dtype

rules = Rules("Gamma functions")

ASYMPTOTIC = 10
"""From here on, `_TERMS` terms of each series are exact in float64."""
_TERMS = 9
_EULER = 0.5772156649015329


@functools.cache
def _bernoulli(n: int) -> Fraction:
    return -sum((math.comb(n + 1, k) * _bernoulli(k) for k in range(n)), Fraction(-(n == 0))) / (n + 1)


def polynomial(x: Tensor, coefficients: Sequence[float | Fraction]) -> Tensor:
    """By Horner's rule. The constant term comes first."""
    total = x * float(coefficients[-1])
    for coefficient in reversed(coefficients[1:-1]):
        total = (total + float(coefficient)) * x
    return total + float(coefficients[0])


def _hurwitz(s: Any, q: Any, shift: int = ASYMPTOTIC, terms: int = _TERMS) -> Any:
    """The sum of `(q + k) ** -s` over all k, for a positive q, by the Euler-Maclaurin formula."""
    far = q + shift
    tail, factor = far / (s - 1) + 0.5, s / far
    for k in range(2, 2 * terms + 1, 2):
        tail = tail + factor * float(_bernoulli(k) / math.factorial(k))
        factor = factor * ((s + (k - 1)) * (s + k) / (far * far))
    return sum(((q + k) ** -s for k in reversed(range(shift))), tail * far**-s)


def stirling_remainder(x: Tensor) -> Tensor:
    """`lgamma(x)` less `(x - 1/2) log(x) - x + log(2 pi) / 2`, from `ASYMPTOTIC` on."""
    return polynomial(1 / (x * x), [_bernoulli(k) / (k * (k - 1)) for k in range(2, 2 * _TERMS + 1, 2)]) / x


@rules("aten.lgamma")
def log_gamma(t: Tracer, x: Tensor) -> Tensor:
    """Stirling's series would cancel near the zeros at 1 and 2, so a small argument uses Taylor's about 2."""
    x = as_real(x)
    y = x.double().abs()
    whole = y.round()
    rest = y - whole
    factors = torch.where(whole == 0, y * (y + 1), torch.where(whole == 1, y, 1))
    for k in range(2, ASYMPTOTIC):
        factors = factors * torch.where(whole > k, rest + k, 1)
    taylor = [1 - _EULER, *((-1) ** k * _hurwitz(k, 2) / k for k in range(2, 27))]
    small = rest * polynomial(rest, taylor) + torch.where(whole < 2, -1, 1) * factors.log()
    large = (y - 0.5) * (y.log() - 1) + (math.log(2 * math.pi) - 1) / 2 + stirling_remainder(y)
    positive = torch.where(y < ASYMPTOTIC, small, large)
    reflected = (math.pi / (math.pi * rest).sin().abs()).log() - y.log() - positive
    return torch.where(x.isinf() | (x < 0) & (rest == 0), math.inf, reflected.where(x < 0, positive)).to(
        x.dtype
    )


@rules("aten.digamma")
def digamma(t: Tracer, x: Tensor) -> Tensor:
    x = as_real(x)
    wide = x.double()
    y, rest = torch.where(wide < 0, 1 - wide, wide), wide.frac()
    far = y + ASYMPTOTIC
    series = polynomial(1 / (far * far), [0, *(_bernoulli(k) / k for k in range(2, 2 * _TERMS + 1, 2))])
    positive = (
        far.log() - sum((1 / (y + k) for k in reversed(range(1, ASYMPTOTIC))), series + 0.5 / far) - 1 / y
    )
    reflected = torch.where(rest == 0, math.nan, positive - math.pi / (math.pi * rest).tan())
    return torch.where(wide < 0, reflected, positive).to(x.dtype)


def _trigamma(x: Tensor) -> Tensor:
    """Eager mode cuts the series short, and rounds `pi * x`, which decides the result near a pole."""
    sine = (math.pi * x.to(compute_dtype(x.dtype))).double().sin()
    wide = x.double()
    positive = _hurwitz(2, torch.where(wide < 0.5, 1 - wide, wide), shift=6, terms=3)
    result = torch.where(wide < 0.5, (math.pi / sine).square() - positive, positive)
    return torch.where(wide == math.inf, 0, result)


def _zeta(s: Any, q: Tensor) -> Tensor:
    """For a negative q, and so a whole s, the terms below zero are the difference of two sums."""
    rest = q - q.floor()
    above, below, beyond = _hurwitz(
        s, torch.stack([torch.where(q > 0, q, rest), q.ceil() - q, 1 - q])
    ).unbind()
    return torch.where(q > 0, above, torch.where(rest == 0, math.inf, above + (-1) ** s * (below - beyond)))


@rules("aten.polygamma")
def polygamma(t: Tracer, order: int, x: Tensor) -> Tensor:
    x = as_real(x)
    if order < 2:
        return _trigamma(x).to(x.dtype) if order else x.digamma()
    factor = math.prod(map(float, range(1, order + 1))) * (1 if order % 2 else -1)
    return (factor * _zeta(order + 1, x.double())).to(x.dtype)


@rules("aten.special_zeta", "aten.special_zeta.self_scalar", "aten.special_zeta.other_scalar")
def zeta(t: Tracer, s: Any, q: Any) -> Tensor:
    dtype = common_dtype(s, q, 1.0)
    s, q = torch.broadcast_tensors(*(as_dtype(each, dtype).double() for each in (s, q)))
    return torch.where(s == 1, math.inf, torch.where(s < 1, math.nan, _zeta(s, q))).to(dtype)
