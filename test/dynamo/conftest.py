import pytest
import torch


@pytest.fixture
def builds():
    """Every `Compiled` that the back end makes during the test."""
    return []


@pytest.fixture
def compile(builds):
    torch._dynamo.reset()
    torch.manual_seed(0)

    def compile(model, options=None, **keywords):
        options = {"on_compile": lambda compiled: builds.append(compiled), "cache": False, **(options or {})}
        return torch.compile(model, backend="quantir", options=options, **keywords)

    return compile
