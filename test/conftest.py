import pytest


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Keep the tests, and the processes that they start, out of the user's cache of compiled models."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUANTIR_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
