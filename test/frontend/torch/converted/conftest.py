import warnings

import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_and_quiet():
    """All of `torch.ao.quantization` warns that it is deprecated. Some tests choose another engine."""
    engine = torch.backends.quantized.engine
    with torch.random.fork_rng(), warnings.catch_warnings():
        torch.manual_seed(0)
        warnings.simplefilter("ignore")
        yield
    torch.backends.quantized.engine = engine
