"""A model that holds code for several CPU levels."""

import pickle

import numpy as np
import pytest
import torch

import quantir
from quantir.runtime import archive, targets

LEVELS = ["x86-64-v2", "x86-64-v3", "armv8", "armv8-dotprod"]
X, WEIGHT = (np.arange(n * 48).reshape(n, 48) * 37 % 255 - 127 for n in (5, 24))
USABLE = [name for name in LEVELS if targets.runs_here(targets.TARGETS[name])]


class Product(torch.nn.Module):
    def forward(self, x):
        return torch._int_mm(x, torch.tensor(WEIGHT.T, dtype=torch.int8))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("levels") / "model.quantir"
    quantir.compile(Product(), (torch.tensor(X, dtype=torch.int8),), target=LEVELS).save(path)
    return path


def pretend(monkeypatch, features):
    monkeypatch.setattr(targets, "host_features", lambda: frozenset(features))


@pytest.mark.parametrize("level", USABLE)
def test_a_cpu_runs_its_best_level_and_passes_on_them_all(saved, level, monkeypatch, tmp_path):
    pickled = pickle.dumps(quantir.load(saved))
    pretend(monkeypatch, targets.TARGETS[level].features)
    for model in (quantir.load(saved), pickle.loads(pickled)):
        assert model.program.target == level
        np.testing.assert_equal(model(X.astype(np.int8)), X @ WEIGHT.T)
        model.save(tmp_path / "again.quantir")
        assert (tmp_path / "again.quantir").read_bytes() == saved.read_bytes()


def test_a_cpu_below_every_level_is_told_what_it_lacks(saved, monkeypatch):
    assert {each.target for each in archive.read(saved).program.levels} == set(LEVELS)
    pretend(monkeypatch, ())
    with pytest.raises(quantir.UnavailableError, match="features that this machine lacks"):
        quantir.load(saved)
