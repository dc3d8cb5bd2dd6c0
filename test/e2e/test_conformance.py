"""The conformance suite's quick cases on the CPU. `python -m e2e_tests` runs every case and configuration."""

import pytest

from e2e_tests.configs import CONFIGS
from e2e_tests.expectations import Verdict, judge
from e2e_tests.workers import Pool

CPU = CONFIGS["cpu"]


@pytest.fixture(scope="module")
def pool():
    with Pool(CPU) as pool:
        yield pool


@pytest.mark.parametrize(
    "name",
    [pytest.param(c.name, marks=[pytest.mark.slow] if c.slow else []) for c in CPU.cases()],
)
def test_cpu(name, pool):
    (outcome,) = pool.run([name])
    verdict, explanation = judge(outcome, CPU.xfails().get(name))
    if verdict is Verdict.XFAIL:
        pytest.xfail(explanation)
    if verdict is not Verdict.PASS:
        pytest.fail(f"{verdict.value}: {explanation}\n{outcome.details}", pytrace=False)


@pytest.mark.parametrize("name", [name for name, config in CONFIGS.items() if config.package == CPU.package])
def test_expected_failures_name_real_cases(name):
    assert set(CONFIGS[name].xfails()) <= {case.name for case in CONFIGS[name].cases()}
