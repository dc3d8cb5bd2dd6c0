import random
from collections import Counter, defaultdict

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--most-cases", type=int, metavar="N", help="run N seeded cases of each parametrized test"
    )


@pytest.hookimpl(trylast=True)  # After the selection by markers.
def pytest_collection_modifyitems(config, items):
    if (most := config.getoption("most_cases")) is not None:
        _keep_drawn_cases(config, items, most)
    _order_files(items)


def _order_files(items):
    """Those with the most tests go first, so that the workers end together, and those for Vulkan last.

    Once IREE has opened Mesa's software device, two threads spin in it for the rest of the process.
    """
    sizes = Counter(item.path for item in items)
    spinning = {item.path for item in items if "vulkan" in item.fixturenames}
    items.sort(key=lambda item: (item.path in spinning, -sizes[item.path], item.path))


def _keep_drawn_cases(config, items, most):
    cases = defaultdict(list)
    for item in sorted(items, key=lambda item: random.Random(item.nodeid).random()):
        cases[item.nodeid.partition("[")[0]].append(item)
    left_out = {item for drawn in cases.values() for item in drawn[most:]}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Keep the tests, and the processes that they start, out of the user's cache of compiled models."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUANTIR_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
