"""Gamma and Bessel functions, over their whole range and at their poles."""

import math

import pytest
import torch

from test.frontend.torch.eager import assert_like_eager, compiled_from

ENDS = torch.tensor([0.0, -0.0, 1, 2, -1, -2, math.inf, -math.inf, math.nan])


def arguments(dtype):
    sizes = torch.cat([torch.logspace(-30, 30, 41), torch.linspace(0.01, 30, 500), torch.linspace(80, 95, 8)])
    return torch.cat([sizes, -sizes[sizes < 100], ENDS]).to(dtype)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_functions_of_one_argument(dtype):
    def function(x):
        names = "gammaln", "digamma", "i0", "i0e", "i1", "i1e"
        return {name: getattr(torch.special, name)(x) for name in names}

    eps = torch.finfo(dtype).eps
    assert_like_eager(function, arguments(dtype), rtol=64 * eps, atol=32 * eps)


@pytest.mark.slow
def test_polygamma_and_zeta():
    def function(x):
        powers = torch.tensor([0.5, 1, 1.5, 2, 7.25, 40], dtype=x.dtype)[:, None]
        return {"zeta": torch.special.zeta(powers, x), **{n: x.polygamma(n) for n in (1, 2, 3, 12)}}

    x = arguments(torch.float64)
    assert_like_eager(function, x[x.isfinite()], rtol=1e-11)


@pytest.mark.slow
@pytest.mark.parametrize("function", [torch.igamma, torch.igammac])
def test_incomplete_gamma_on_each_side_of_its_step(function):
    mpmath = pytest.importorskip("mpmath")
    a = torch.tensor([1e-3, 0.5, 1, 9.5, 10, 150, 9e4, 2e5], dtype=torch.float64)[:, None]
    x = (a + a.sqrt() * torch.tensor([-5, -1, 0, 0.01, 1, 5])).maximum(a / 100)
    a = a.expand(x.shape)

    def exact(a, x):
        with mpmath.workdps(100):
            upper = mpmath.gammainc(a, x, regularized=True)
            return float(upper if function is torch.igammac else 1 - upper)

    actual = compiled_from(function, a, x)(a, x)
    torch.testing.assert_close(actual, a.clone().map_(x, exact), rtol=1e-11, atol=0)
    ends = torch.cat([ENDS[:-1], torch.tensor([1e-30, 1e30])])
    assert_like_eager(function, ends[:, None], ends, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int64])
def test_common_divisors_and_multiples(dtype):
    limits = torch.iinfo(dtype)
    numbers = torch.tensor([0, 1, -1, 12, -18, 55, 89, limits.min, limits.max]).to(dtype)
    assert_like_eager(torch.gcd, numbers[:, None], numbers)
    assert_like_eager(torch.lcm, numbers[:7, None], numbers[:7])


@pytest.mark.parametrize(
    ("dtype", "least", "most"), [(torch.float32, -149, 127), (torch.float64, -1074, 1023)]
)
def test_hypot_neither_overflows_nor_vanishes(dtype, least, most):
    x, limits = torch.linspace(least, most, 5000, dtype=dtype).exp2(), torch.finfo(dtype)
    y = x * torch.linspace(0, 100, 5000, dtype=dtype).sin()
    assert_like_eager(torch.hypot, x, y, rtol=2 * limits.eps, atol=limits.tiny * limits.eps)
