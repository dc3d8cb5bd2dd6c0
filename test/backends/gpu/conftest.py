import os

import pytest

from quantir.errors import UnavailableError
from quantir.runtime.gpu import find_devices


def _need(check):
    """Skip a test that lacks a package or a device, except in CI, which must have both."""
    try:
        check()
    except (ImportError, UnavailableError) as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def iree():
    _need(lambda: __import__("iree.compiler"))


@pytest.fixture(scope="session")
def vulkan(iree):
    _need(lambda: find_devices("vulkan"))
