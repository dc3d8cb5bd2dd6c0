"""Files and pickles that earlier releases wrote still run. They are never regenerated.

Each looks up uint8 rows by id, dequantizes them, and multiplies them by dequantized int8 weights.
Those in `defaults` compute `ids * mask + mask`, where the mask is optional and hides each 9.
"""

import pickle
from pathlib import Path

import numpy as np
import pytest

import quantir
from quantir.runtime import archive
from quantir.runtime.targets import TARGETS, runs_here

SAVED = Path(__file__).with_name("saved")
FILES = sorted(SAVED.glob("*.quantir"))
ON_X86 = pytest.mark.skipif(not runs_here(TARGETS["x86-64-v2"]), reason="the code is for x86-64")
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

    assert_scores(quantir.load(path, threads=3))


@ON_X86
def test_a_pickle_of_format_1_runs_and_saves_in_the_new_format(tmp_path):
    model = pickle.loads((SAVED / "version1-x86-64-v2.pickle").read_bytes())
    model.save(tmp_path / "new.quantir")
    assert model.threads == 3
    for each in (model, model.entry_point("main"), quantir.load(tmp_path / "new.quantir")):
        assert_scores(each)


@ON_X86
def test_optional_inputs_of_format_1_stay_optional():
    path, ids = SAVED / "defaults" / "version1-x86-64-v2.quantir", np.array([[4, 9, 2], [9, 9, 0]])
    for model in (quantir.load(path), pickle.loads(path.with_suffix(".pickle").read_bytes())):
        assert model(ids).tolist() == [[5, 0, 3], [0, 0, 1]]


@ON_X86
def test_a_pickled_language_model_of_format_1_goes_on_from_its_cache():
    """The cache holds the tokens 1 to 3 of a tiny Llama, and the logits are those of transformers."""
    decoder, cache, logits = pickle.loads((SAVED / "decoder-version1-x86-64-v2.pickle").read_bytes())
    np.testing.assert_allclose([decoder.advance(cache, part) for part in ([4, 5], [6])], logits, atol=1e-5)


def assert_scores(model):
    ids = np.arange(1001) * 7 % 50
    assert [contraction.integer for contraction in model.report()] == [True]
    for bad in (np.array([50]), np.zeros(4097, np.int64)):
        with pytest.raises(quantir.InputError):
            model(bad, relu=True)
    expected = ((TABLE[ids] - 128) @ WEIGHT.T / 8).astype(np.float32)
    result = model(ids, relu=True)
    np.testing.assert_equal(result, {"scores": np.maximum(expected, 0), "pair": (expected.max(1), None)})
