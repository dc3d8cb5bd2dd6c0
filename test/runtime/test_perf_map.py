"""The file from which perf reads the names of generated code."""

import ctypes
import os
from collections import OrderedDict
from pathlib import Path

import pytest
import torch

import quantir
from quantir.runtime.objects import ElfObject, split_objects


@pytest.fixture
def perf_map():
    path = Path(f"/tmp/perf-{os.getpid()}.map")
    yield path
    path.unlink(missing_ok=True)


def test_kernels_have_their_layers_names_when_that_is_asked_for(perf_map, monkeypatch, tmp_path):
    layers = {
        "stem": torch.nn.Linear(32, 64),
        "act": torch.nn.Softmax(-1),
        "head\n0 0 forged": torch.nn.Linear(64, 8),
    }
    x = torch.ones(16, 32)
    compiled = quantir.compile(torch.nn.Sequential(OrderedDict(layers)), (x,))
    compiled(x)
    assert not perf_map.exists()

    monkeypatch.setenv("QUANTIR_PERF_MAP", "1")
    compiled.save(tmp_path / "model.quantir")
    loaded = quantir.load(tmp_path / "model.quantir")
    rows = [line.split(" ", 2) for line in perf_map.read_text().splitlines()]
    objects = map(ElfObject, split_objects(loaded.program.code))
    sizes = [each.size for code in objects for each in code.symbols if each.is_global and each.section]
    assert [int(size, 16) for _, size, _ in rows] == sizes and min(sizes) > 0
    for name in ("stem", "head\\n0 0 forged", "quantir_main"):
        assert any(label.startswith(name) for *_, label in rows)
    assert all(ctypes.string_at(int(start, 16), 4) in loaded.program.code for start, *_ in rows)
