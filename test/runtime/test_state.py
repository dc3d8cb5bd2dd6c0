"""Inputs that a call updates in place, and the checks that native code makes before it runs."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import quantir
from quantir.api.profile import Machine
from quantir.runtime.cpu import CpuExecutable
from quantir.runtime.signature import Update
from quantir.runtime.state import GrowingTensor
from test.runtime.probes import probe

TABLE = np.arange(12, dtype=np.float32).reshape(6, 2)
UPDATES = (Update(1, 1, appends=True), Update(2, 2))


class History(torch.nn.Module):
    """Gives the sum of the rows so far, the rows to add to them, and a pair that swaps and counts."""

    def forward(self, ids, rows, pair):
        return rows.sum(0), torch.from_numpy(TABLE)[ids], pair.flip(0) + 1


def with_updates(model, updates):
    return quantir.Compiled(
        model.program, dataclasses.replace(model.signature, updates=updates, results=None)
    )


@pytest.fixture(scope="module")
def model():
    examples = torch.tensor([0, 1, 2]), torch.zeros(4, 2), torch.zeros(2)
    shapes = {0: torch.export.Dim("new")}, {0: torch.export.Dim("old")}, None
    return with_updates(quantir.compile(History(), examples, dynamic_shapes=shapes), UPDATES)


def new_state(room=8):
    rows = GrowingTensor(np.zeros((1, 2), np.float32))
    rows.reserve(room)
    return rows, np.float32([0, 10])


def test_a_call_updates_its_state_in_place(model, tmp_path):
    model.save(tmp_path / "model.quantir")
    rows, pair = new_state()
    storage = rows.storage
    assert [x.tolist() for x in model(np.array([1, 2]), rows, pair)] == [[0, 0]]
    assert [x.tolist() for x in quantir.load(tmp_path / "model.quantir")(np.array([5]), rows, pair)] == [
        [6, 8]
    ]
    assert rows.storage is storage
    assert (storage[: rows.length].tolist(), pair.tolist()) == ([[0, 0], [2, 3], [4, 5], [10, 11]], [2, 12])


def test_a_torch_tensor_can_be_state(model):
    pair = torch.tensor([0.0, 10.0])
    model(torch.tensor([1]), new_state()[0], pair)
    assert pair.tolist() == [11, 1]


def test_threads_share_a_program_and_keep_their_own_state(model):
    def run(row):
        rows, pair = new_state(room=0)
        for _ in range(100):
            rows.reserve(1)
            (total,) = model(np.array([row]), rows, pair)
        return total

    with ThreadPoolExecutor(3) as pool:
        np.testing.assert_array_equal(list(pool.map(run, range(6))), 99 * TABLE)


@pytest.mark.parametrize(("ids", "message"), [([0, 6], "out of range"), ([0] * 20, "no room")])
def test_a_call_that_fails_leaves_the_state_as_it_was(model, ids, message):
    rows, pair = new_state()
    with pytest.raises(quantir.InputError, match=message):
        model(np.array(ids), rows, pair)
    assert (rows.length, pair.tolist()) == (1, [0, 10])


def test_profiling_leaves_the_state_as_it_was(model, monkeypatch):
    monkeypatch.setattr("quantir.api.profile.measure_machine", lambda *_: Machine(None, None, 1e9))
    rows, pair = new_state()
    assert model.profile().kernels and model.profile(np.array([1]), rows, pair).kernels
    assert (rows.length, pair.tolist()) == (1, [0, 10])


def test_state_that_cannot_be_updated_in_place_is_refused(model):
    (rows, pair), ids = new_state(), np.array([0])
    with pytest.raises(quantir.InputError, match="takes a GrowingTensor"):
        model(ids, rows.storage, pair)
    with pytest.raises(quantir.InputError, match="must be a writable array"):
        model(ids, rows, np.frombuffer(bytes(8), np.float32))
    with pytest.raises(quantir.InputError, match="elements share memory"):
        model(ids, rows, torch.zeros(1).expand(2))
    for length in (-1, len(rows.storage) + 1):
        rows.length = length
        with pytest.raises(quantir.InputError, match=r"less memory|The size of axis 0 of `rows`"):
            model(ids, rows, pair)


def test_an_update_must_fit_its_state(model):
    with pytest.raises(quantir.UsageError, match="cannot update the state `ids`"):
        with_updates(model, (Update(0, 0),))(np.array([0]), TABLE, TABLE[0])
    with pytest.raises(quantir.InputError, match="differ in shape"):
        with_updates(model, (Update(1, 1),))(np.array([0]), TABLE.copy(), TABLE[0])


def test_native_code_checks_what_python_has_not():
    compiled = probe("count")
    executable = CpuExecutable(compiled.program, compiled.signature)
    with pytest.raises(quantir.InputError, match=r"has shape \[2, 2\]"):
        executable.run([np.zeros((2, 2), np.int64)], 1)
    for bad in (np.zeros(3, np.int8), np.zeros(25, np.uint8)[1:].view(np.int64)):
        with pytest.raises(quantir.InputError, match="less memory"):
            executable.run([bad], 1)
