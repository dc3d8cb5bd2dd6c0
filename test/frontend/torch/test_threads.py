"""torch.export has global state, and threads may compile all the same."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import quantir
from e2e_tests.builders import randn, seeded


@pytest.fixture(autouse=True)
def frequent_switches():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    yield
    sys.setswitchinterval(usual)


def _models(count):
    return [
        seeded(nn.Sequential(nn.Linear(4, n), nn.ReLU(), nn.LayerNorm(n), nn.Linear(n, 2)))
        for n in range(4, 4 + count)
    ]


@pytest.mark.parametrize("count", [4, pytest.param(16, marks=pytest.mark.slow)])
def test_several_threads_compile_at_once(tmp_path, count):
    x, models = randn(2, 4), _models(count)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda model: quantir.compile(model, (x,), cache=tmp_path)(x), models))
    torch.testing.assert_close(results, [model(x) for model in models], rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_threads_mix_compile_torch_compile_and_eager_calls(tmp_path):
    x, models = randn(2, 4), _models(9)
    ways = [
        lambda model: quantir.compile(model, (x,), cache=tmp_path)(x),
        lambda model: torch.compile(model, backend="quantir")(x),
        lambda model: [model(x) for _ in range(2000)][-1],
    ]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda way, model: way(model), ways * 3, models))
    torch.testing.assert_close(results, [model(x) for model in models], rtol=1e-3, atol=1e-3)
