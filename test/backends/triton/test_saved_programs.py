"""Programs that earlier releases wrote still run. Their files are never regenerated.

Both look up uint8 rows by id, and multiply them by int8 weights. The dynamic one then adds those scores to
`start` until one reaches 100,000, keeps each step, and gives the arc tangents of the ids in pairs.
"""

import re

import numpy as np
import pytest

import quantir
from quantir.runtime.triton.call import Call
from test.backends.triton.programs import code_of
from test.runtime.test_saved_versions import SAVED, TABLE, WEIGHT

IDS = np.arange(70) * 7 % 50
SCORES = ((TABLE[IDS] - 128) @ WEIGHT.T / 8).astype(np.float32)


def load(name):
    return quantir.load(SAVED / "triton" / f"version2-{name}.quantir")


def test_the_files_use_all_that_host_code_may():
    used = set(re.findall(r"call\.(\w+)", code_of(load("static")).host + code_of(load("dynamic")).host))
    assert {name for name in vars(Call) if not name.startswith("_")} - used == {"check_faults", "launches"}


def test_a_static_program():
    model = load("static")
    np.testing.assert_array_equal(model(IDS), [SCORES])
    with pytest.raises(quantir.InputError, match="out of range"):
        model(IDS + 1)


@pytest.mark.parametrize("most", [3, 1000])
def test_a_dynamic_program(most):
    model, ids, scores = load("dynamic"), IDS[:6], SCORES[:6]
    start = np.full_like(scores, 70_000)
    count = min(most, int(np.ceil(30_000 / scores.max())))
    expected = start + np.arange(1, count + 1)[:, None, None] * scores

    last, steps, pairs = model(ids, start, np.array(most))
    np.testing.assert_array_equal(steps, expected)
    np.testing.assert_array_equal(last, expected[-1])
    np.testing.assert_allclose(pairs, np.arctan(ids).reshape(3, 2), rtol=1e-6)
    with pytest.raises(quantir.InputError, match="paired"):
        model(ids[:5], start[:5], np.array(most))
