"""State and random numbers on a Vulkan device."""

import numpy as np
import pytest
import torch

import quantir
from e2e_tests.builders import Fn

pytestmark = [pytest.mark.usefixtures("vulkan"), pytest.mark.slow]


def test_writes_reach_inputs_and_buffers():
    model = Fn(lambda m, x: m.total.add_(x.mul_(2)) + 1, total=torch.zeros(3))
    compiled, wide = quantir.compile(model, (torch.ones(3),), backend="vulkan"), torch.ones(6)
    assert [compiled(wide[::2])[0] for _ in range(2)] == [3, 7]
    assert (wide.tolist(), compiled.buffers()["total"].tolist()) == ([4, 1] * 3, [6] * 3)


def test_a_seed_gives_the_numbers_that_it_gives_on_the_cpu():
    model, x = (
        Fn(lambda m, x: (torch.rand_like(x), torch.randint(9, (70,)), torch.randn(70))),
        torch.ones(5, 7),
    )
    cpu, gpu = (quantir.compile(model, (x,), backend=name, seed=3) for name in ("cpu", "vulkan"))
    for _ in range(2):
        (*exact, normal), (*expected, expected_normal) = gpu(x), cpu(x)
        torch.testing.assert_close(exact, expected, rtol=0, atol=0)
        # Vulkan promises its sine to 2^-11.
        np.testing.assert_allclose(normal, expected_normal, rtol=0, atol=6.6 * 2**-11)
