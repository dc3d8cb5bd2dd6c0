"""Kills, full disks, and outputs that would harm something."""

import errno
import itertools
import os
import resource
import signal
import stat
import subprocess
import sys

import numpy as np
import onnx
import pytest

import quantir
from test.quantizer.models import contents, language_model, onnx_mlp, samples_for, token_ids


class Run:
    """Layer-wise GPTQ of one source into `folder`, which holds nothing else."""

    def __init__(self, kind, root):
        self.root, self.name = root, "q.onnx" if kind == "onnx" else "q"
        (root / "float").mkdir()
        self.data = root / "data.npy"
        if kind == "onnx":
            self.source = root / "float/m.onnx"
            np.save(self.data, samples_for(onnx_mlp(), 2))
            onnx.save(onnx_mlp(depth=2), self.source, save_as_external_data=True, location="weights")
        else:
            self.source = root / "float"
            np.save(self.data, token_ids(2))
            language_model("llama").save_pretrained(self.source)
        self.output = root / "work" / self.name
        self.messages = []

    def __call__(self, **changes):
        self.messages.clear()
        keywords = {"output": self.output, "calibration": self.data, "progress": self.messages.append}
        return quantir.quantize(self.source, "int4", layerwise=True, block_bytes=1, **keywords | changes)

    def result(self, output):
        return contents(output if output.is_dir() else output.parent)

    def expected(self):
        return self.result(self(output=self.root / "expected" / self.name))

    def stop_at(self, text):
        def progress(message):
            if text in message:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            self(progress=progress)

    def assert_nothing_looks_finished(self):
        assert {path.name for path in self.output.parent.iterdir()} <= {f"{self.name}.partial"}
        assert not [
            path
            for path in self.output.parent.rglob("*")
            if path.suffix in (".json", ".onnx", ".safetensors")
        ]


@pytest.fixture(params=["pytorch", "onnx"])
def run(request, tmp_path):
    return Run(request.param, tmp_path)


@pytest.mark.slow
def test_a_killed_process_resumes_where_it_was(tmp_path):
    run = Run("onnx", tmp_path)
    script = f"""
import os, signal, quantir
die = lambda line: "layer 5 of" in line and os.kill(os.getpid(), signal.SIGKILL)
quantir.quantize({str(run.source)!r}, "int4", output={str(run.output)!r}, calibration={str(run.data)!r},
    layerwise=True, block_bytes=1, progress=die)
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=300).returncode == -signal.SIGKILL
    run.assert_nothing_looks_finished()
    run()
    assert next(message for message in run.messages if "layer" in message).startswith("Quantized layer 6 of")
    assert run.result(run.output) == run.expected()


def test_resuming_skips_finished_blocks(run):
    run.stop_at("block 2 of")
    run()
    assert run.messages[0].startswith("Resuming")
    assert not any("block 1 of" in message or "layer 1 of" in message for message in run.messages)
    assert run.result(run.output) == run.expected()


@pytest.mark.parametrize("change", ["options", "data", "source"])
def test_work_for_another_request_is_not_reused(run, change):
    run.stop_at("block 2 of")
    if change == "data":
        np.save(run.data, np.load(run.data)[::-1])
    if change == "source":
        for path in (run.root / "float").iterdir():
            os.utime(path, (1, 1))
    run(group_size=16 if change == "options" else 32)
    assert run.messages[0].startswith("Starting afresh")
    assert any("layer 1 of" in message for message in run.messages)


def test_the_disk_may_fill_again_and_again(run, monkeypatch):
    """Each attempt gets a few files further, through layers, activations and the output, and then fails."""
    expected, failures = run.expected(), 0
    while not run.output.exists():
        writes = itertools.count()

        def fsync(_descriptor, writes=writes, allowed=2 + failures // 2):
            if next(writes) >= allowed:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        monkeypatch.setattr(os, "fsync", fsync)
        try:
            run()
        except quantir.ArchiveError as error:
            assert "No space left on device" in str(error)
            run.assert_nothing_looks_finished()
            failures += 1
    assert failures > 3
    assert run.result(run.output) == expected


def test_an_output_that_does_not_fit_leaves_the_earlier_one(run):
    earlier = run.result(run(group_size=16))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (16_000, limits[1]))
    try:
        with pytest.raises(quantir.ArchiveError, match="File too large"):
            run(overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert run.messages[-1].startswith("Writing")
    folder = run.output if run.output.is_dir() else run.output.parent
    assert {name: (folder / name).read_bytes() for name in earlier} == earlier
    assert run.result(run(overwrite=True)) == run.expected() != earlier


def test_the_source_and_other_files_are_safe(run):
    before = contents(run.root / "float")
    link = run.root / f"link-{run.name}"
    link.symlink_to(run.source)
    for output in (run.source, link):
        with pytest.raises(quantir.UsageError, match="would replace the source"):
            run(output=output, overwrite=True)
    assert contents(run.root / "float") == before

    run()
    with pytest.raises(quantir.UsageError, match="exists already"):
        run()
    notes = run.root / "other" / f"{run.name}.partial" / "notes.txt"
    notes.parent.mkdir(parents=True)
    notes.write_text("Mine.")
    with pytest.raises(quantir.UsageError, match="holds other files"):
        run(output=run.root / "other" / run.name)
    with pytest.raises(quantir.UsageError, match=r"not a quantized checkpoint|is an \.onnx file"):
        run(output=notes.parent, overwrite=True)
    assert notes.read_text() == "Mine."


def test_calibration_data_is_not_replaced(run):
    output = run()
    run.data = run.data.rename(output / "data.npy" if output.is_dir() else output.with_name("q.onnx.data"))
    link = run.root / "link.npy"
    link.symlink_to(run.data)
    for calibration in (link, np.load(run.data, mmap_mode="r")):
        with pytest.raises(quantir.UsageError, match="would replace the source"):
            run(calibration=calibration, overwrite=True)


def test_a_source_whose_files_are_links_into_the_output_is_safe(tmp_path):
    run = Run("pytorch", tmp_path)
    weights = run.source / "model.safetensors"
    weights.symlink_to(weights.rename(run() / "float.safetensors"))
    with pytest.raises(quantir.UsageError, match="would replace the source"):
        run(overwrite=True)


def test_a_file_with_the_name_of_the_external_data_is_not_replaced_unasked(tmp_path):
    run = Run("onnx", tmp_path)
    run.output.parent.mkdir()
    run.output.with_name("q.onnx.data").write_text("Mine.")
    with pytest.raises(quantir.UsageError, match=r"q\.onnx\.data exists already"):
        run()


def test_replacing_an_output_keeps_its_permissions(run):
    paths = [*run().parent.rglob("*")]
    modes = {path: 0o750 if path.is_dir() else 0o640 for path in paths}
    for path, mode in modes.items():
        path.chmod(mode)
    run(overwrite=True, calibration=None)
    assert {path: stat.S_IMODE(path.stat().st_mode) for path in paths} == modes

    paths[-1].chmod(0o440)
    with pytest.raises(quantir.UsageError, match="read-only"):
        run(overwrite=True)


def test_two_runs_cannot_share_an_output(run):
    refusals = []

    def start_another(_message):
        if not refusals:
            with pytest.raises(quantir.UsageError, match="Another process") as refusal:
                run()
            refusals.append(refusal)

    assert run.result(run(progress=start_another)) == run.expected()
    assert refusals
