import dataclasses
import hashlib
import mmap
import os
import pickle
import resource
import signal
import struct

import numpy as np
import pytest

import quantir
from quantir.runtime import archive
from quantir.runtime.program import Contraction
from quantir.runtime.signature import Tree
from test.processes import in_fork, in_new_python
from test.runtime.probes import probe


@pytest.fixture
def saved(tmp_path):
    probe("count").save(tmp_path / "model.quantir")
    return tmp_path / "model.quantir"


def changed(model, **fields):
    return quantir.Compiled(dataclasses.replace(model.program, **fields), model.signature)


def with_manifest(data, old, new):
    """A file with an edited manifest and a right checksum."""
    assert len(old) == len(new) and old in data
    body = data[:-32].replace(old, new, 1)
    return body + hashlib.sha256(body).digest()


@pytest.mark.parametrize("mapped", [True, False])
def test_everything_survives_a_round_trip(tmp_path, mapped):
    model = changed(
        probe("count"),
        contractions=(Contraction("a/\n\u00e9", "conv", "1x2", False, "fma", "why"),),
        attachments={"notes": b"\0\xff", "empty": b""},
    )
    nested = Tree("dict", (Tree("tensor"), Tree("constant", value=float("inf"))), (0, "0"))
    signature = dataclasses.replace(
        model.signature, ranges={"n": (1, None)}, arguments=nested, results=nested
    )
    archive.write(tmp_path / "m", model.program, signature)
    loaded = archive.read(tmp_path / "m", mapped=mapped)
    assert loaded.signature == signature
    assert dataclasses.replace(loaded.program, weights=None) == dataclasses.replace(
        model.program, weights=None
    )
    assert loaded.program.weights.tobytes() == model.program.weights.tobytes()
    assert loaded.program.weights.ctypes.data % 64 == 0


def test_weights_are_mapped_and_outlive_the_files_replacement(saved):
    model = quantir.load(saved)
    assert isinstance(model.program.weights.base.base.obj, mmap.mmap)
    probe("count", weight=5).save(saved)
    assert (model(np.array([0]))[0], quantir.load(saved)(np.array([0]))[0]) == ([3], [5])


def test_every_cut_and_every_flipped_byte_is_noticed(saved):
    data = saved.read_bytes()
    for position in [*range(48), *range(48, len(data), 37), *range(len(data) - 34, len(data))]:
        flipped = bytearray(data)
        flipped[position] ^= 1
        for damaged in (data[:position], flipped, data + b"\0"):
            saved.write_bytes(damaged)
            with pytest.raises(quantir.ArchiveError, match=r"Cannot load .*model\.quantir"):
                quantir.load(saved)


def test_a_newer_format_asks_for_an_upgrade(saved):
    data = saved.read_bytes()
    saved.write_bytes(data[:8] + struct.pack("<Q", archive.VERSION + 1) + data[16:])
    with pytest.raises(quantir.ArchiveError, match=r"newer.*Upgrade"):
        quantir.load(saved)


@pytest.mark.parametrize(
    ("old", "new"), [(b'"inputs"', b'"inpots"'), (b'{"producer"', b'["producer"'), (b'"int64"', b'"O"    ')]
)
def test_a_malformed_manifest_is_refused(saved, old, new):
    saved.write_bytes(with_manifest(saved.read_bytes(), old, new))
    with pytest.raises(quantir.ArchiveError, match="manifest is malformed"):
        quantir.load(saved)


def test_unknown_fields_are_skipped(saved):
    saved.write_bytes(with_manifest(saved.read_bytes(), b'"bytes_moved"', b'"joules_used"'))
    assert quantir.load(saved)(np.array([0]))[0] == [3]


def test_other_files_are_refused(tmp_path):
    (tmp_path / "pickle").write_bytes(pickle.dumps(probe("count")))
    os.mkfifo(tmp_path / "pipe")
    for name, message in {
        "pickle": "not a saved",
        "pipe": "regular",
        ".": "regular",
        "none": "No such",
    }.items():
        with pytest.raises(quantir.ArchiveError, match=message):
            quantir.load(tmp_path / name)


def test_a_missing_cpu_feature_is_an_error_at_load_and_at_a_call(tmp_path):
    model = changed(probe("count"), target="tomorrow", features=("avx1024",))
    model.save(tmp_path / "m")
    for use in (
        lambda: quantir.load(tmp_path / "m"),
        lambda: pickle.loads(pickle.dumps(model))(np.array([0])),
    ):
        with pytest.raises(quantir.UnavailableError, match=r"tomorrow.*lacks: avx1024"):
            use()


def test_a_save_that_fails_half_way_keeps_the_old_file(saved):
    before, model = saved.read_bytes(), probe("count", weight=5)

    def save_to_a_full_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        with pytest.raises(quantir.ArchiveError, match="Cannot write"):
            model.save(saved)

    assert in_fork(save_to_a_full_disk) == 0
    assert (list(saved.parent.iterdir()), saved.read_bytes()) == ([saved], before)


def test_loading_and_running_import_no_compiler(saved):
    code = """
import sys, quantir
assert "numpy" not in sys.modules
import numpy
(y,) = quantir.load(sys.argv[1])(numpy.array([1]))
print(y, {"torch", "torch_mlir", "onnx", "sympy", "ml_dtypes"} & set(sys.modules))
"""
    assert in_new_python(code, saved) == "[4] set()"


def test_a_pickle_carries_the_model_and_not_its_file(saved):
    data = pickle.dumps(quantir.load(saved, threads=3))
    saved.unlink()
    copy = pickle.loads(data)
    assert (copy(np.array([1]))[0], copy.threads) == ([4], 3)
