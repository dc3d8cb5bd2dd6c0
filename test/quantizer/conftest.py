import pytest
import torch


@pytest.fixture
def seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield
