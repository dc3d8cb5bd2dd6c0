"""The regularized incomplete gamma functions P and Q, in float64.

Below `x = a + 1` P has a power series, and above it Q has a continued fraction. Both need about `sqrt(a)`
terms, so for a large `a` Temme's uniform asymptotic expansion takes over.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from quantir.frontend.torch.rules.gamma_functions import ASYMPTOTIC, polynomial, stirling_remainder
from quantir.frontend.torch.rules.table import Rules
from quantir.frontend.torch.tracer import Tracer
from quantir.graph import Builder, Value
from quantir.graph.control_flow import loop
from quantir.graph.reductions import reduce
from quantir.shape_library.symbolic import Extent
from quantir.torch_internals import OpOverload, common_dtype

rules = Rules("Incomplete gamma functions")

_UNIFORM = 1e5
"""From this `a` on, two terms of Temme's expansion are exact."""
_MOST_TERMS = 4000
_FIRST = (-1 / 3, 1 / 12, -2 / 135, 1 / 864, 1 / 2835, -139 / 777600, 1 / 25515)
_SECOND = (-1 / 540, -1 / 288, 1 / 378)


def _sum(g: Builder, a: Value, x: Value) -> Value:
    """P or Q, over `x**a * exp(-x) / gamma(a)`. The fraction is added up as its convergents' differences."""
    is_series = x < a + 1

    def add_term(step: Extent, total: Value, term: Value, ratio: Value) -> list[Value]:
        n = step + 1
        base = x - a + (2 * n + 1)
        numerator = (a - n) * n * ratio
        ratio = 1 / (base + numerator)
        term = term * g.where(is_series, x / (a + n), -numerator * ratio)
        return [total + term, term, ratio]

    def is_changing(total: Value, term: Value, _: Value) -> Value:
        return reduce(g, "maximum", abs(term) > total * 2**-56, range(term.rank), keep=False)

    first = 1 / g.where(is_series, a, x - a + 1)
    return loop(g, [first] * 3, add_term, count=_MOST_TERMS, condition=is_changing)[0]


@rules.each("igamma igammac")
def incomplete_gamma(op: OpOverload, t: Tracer, a: Tensor, x: Tensor) -> Tensor:
    dtype, is_upper = common_dtype(a, x), op is torch.ops.aten.igammac.default
    a, x = torch.broadcast_tensors(a.to(dtype).double(), x.to(dtype).double())
    excess = (x - a) / a
    exponent = a * (excess - torch.where(excess > -0.5, excess.log1p(), (x / a).log()))
    stirling = (-exponent - stirling_remainder(a)).exp() * (a / (2 * math.pi)).sqrt()
    factor = torch.where(a < ASYMPTOTIC, (a * x.log() - x - a.lgamma()).exp(), stirling)
    is_summed = (a > 0) & (a < _UNIFORM) & (x > 0) & x.isfinite()
    part = factor * t.build(a.shape, _sum, torch.where(is_summed, a, 1), torch.where(is_summed, x, 0))
    summed = torch.where((x < a + 1) == is_upper, 1 - part, part)

    sign, root = 1 if is_upper else -1, exponent.sqrt().copysign(excess)
    eta = (root * (2 / a).sqrt()).clamp(-1, 1)
    rest = (
        (-exponent).exp()
        / (2 * math.pi * a).sqrt()
        * (polynomial(eta, _FIRST) + polynomial(eta, _SECOND) / a)
    )
    result = torch.where(is_summed, summed, (sign * root).erfc() / 2 + sign * rest)

    is_end = (a == 0) | (x == 0) | a.isinf() | x.isinf()
    result = torch.where(is_end, ((x < a) == is_upper).double(), result)
    return torch.where((a >= 0) & (x >= 0) & ~(is_end & (a == x)), result, math.nan).to(dtype)
