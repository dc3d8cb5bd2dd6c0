import numpy as np
import pytest
import torch
from torch import nn

import quantir


@pytest.fixture(scope="session")
def network():
    """Quantized, of fixed shapes, and large enough to use two threads and working memory."""
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1), nn.MaxPool2d(4)
    x = torch.randn(1, 3, 48, 48)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 12 * 12, 10)).eval()
    return quantir.quantize(model, "int8", calibration=[x]), x


@pytest.fixture(scope="session")
def fixed(network):
    model, x = network
    compiled = quantir.compile(model, (x,), threads=2)
    np.testing.assert_allclose(compiled(x), model(x), atol=0.02)
    assert max(kernel.tasks for kernel in compiled.program.kernels) > 1
    return compiled
