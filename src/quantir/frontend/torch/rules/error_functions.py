"""The relatives of `erf`, each accurate relative to its own value far into the tails."""

from __future__ import annotations

from math import pi, sqrt

import torch
from torch import Tensor

from quantir.frontend.torch.dtypes import as_real
from quantir.frontend.torch.rules.table import Rules
from quantir.frontend.torch.tracer import Tracer

rules = Rules("Error functions")

_ASYMPTOTIC = 25
"""From here on, eight terms of the asymptotic series of `erfcx` are exact in float64."""


@rules("aten.special_erfcx")
def erfcx(t: Tracer, x: Tensor) -> Tensor:
    """`exp(x * x) * erfc(x)`. The square is taken in two parts, since `exp` magnifies its rounding error."""
    x = as_real(x)
    wide = x.double()
    near = wide.clamp(-2 * _ASYMPTOTIC, _ASYMPTOTIC)
    high = near.float().double()
    product = (high * high).exp() * ((near - high) * (near + high)).exp() * near.erfc()
    series = torch.ones_like(wide)
    for odd in range(15, 0, -2):
        series = 1 - series * odd / (2 * wide * wide)
    return torch.where(wide < _ASYMPTOTIC, product, series / sqrt(pi) / wide).to(x.dtype)


def _inverse(y: Tensor, rest: Tensor) -> Tensor:
    """The z at which `erf` is `y` and `erfc` is `rest`, for `y >= 0`. The smaller of the two must be exact.

    Two of Halley's steps refine a rational first guess, which is within 5e-4.
    """
    w = (-2 * (rest / 2).log()).sqrt()
    guess = w - (2.515517 + w * (0.802853 + w * 0.010328)) / (
        1 + w * (1.432788 + w * (0.189269 + w * 0.001308))
    )
    z = torch.where(y < 0.1, y * (sqrt(pi) / 2), guess / sqrt(2))
    for _ in range(2):
        root = (z * z / 2).exp()  # Its square may overflow.
        step = torch.where(y < 0.5, z.erf() - y, rest - z.erfc()) * root * root * (sqrt(pi) / 2)
        z = z - step / (1 + z * step)
    return torch.where(rest == 0, torch.inf, z)


@rules("aten.erfinv")
def erfinv(t: Tracer, x: Tensor) -> Tensor:
    x = as_real(x)
    y = x.double()
    return _inverse(y.abs(), 1 - y.abs()).copysign(y).to(x.dtype)


@rules("aten.special_ndtri")
def normal_quantile(t: Tracer, x: Tensor) -> Tensor:
    x = as_real(x)
    p = x.double()
    rest = 2 * torch.minimum(p, 1 - p)
    return (_inverse(1 - rest, rest) * sqrt(2)).copysign(p - 0.5).to(x.dtype)
