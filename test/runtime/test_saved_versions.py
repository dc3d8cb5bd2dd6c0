"""Files that earlier releases wrote still run. They are never regenerated: a new format gets new files.

Each looks up uint8 rows by id, dequantizes them, and multiplies them by dequantized int8 weights.
"""

from pathlib import Path

import numpy as np
import pytest

import quantir
from quantir.runtime import archive
from quantir.runtime.targets import TARGETS, runs_here

FILES = sorted(Path(__file__).with_name("saved").glob("*.quantir"))
TABLE = (np.arange(50 * 32) * 37 % 256).reshape(50, 32)
WEIGHT = (np.arange(20 * 32) * 91 % 255 - 127).reshape(20, 32)


def test_every_version_has_a_file():
    assert {archive.read(path).version for path in FILES} == set(range(1, archive.VERSION + 1))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_file_runs_or_is_refused_for_its_cpu(path):
    if not runs_here(TARGETS[archive.read(path).program.target]):
        with pytest.raises(quantir.UnavailableError, match="CPUs, and this one is"):
            quantir.load(path)
        return

    model, ids = quantir.load(path, threads=3), np.arange(1001) * 7 % 50
    assert [contraction.integer for contraction in model.report()] == [True]
    for bad in (np.array([50]), np.zeros(4097, np.int64)):
        with pytest.raises(quantir.InputError):
            model(bad, relu=True)
    expected = ((TABLE[ids] - 128) @ WEIGHT.T / 8).astype(np.float32)
    result = model(ids, relu=True)
    np.testing.assert_equal(result, {"scores": np.maximum(expected, 0), "pair": (expected.max(1), None)})
