"""No command writes over what it reads, saving keeps permissions, and a closed pipe is no error."""

import argparse
import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import quantir as api
from quantir import files
from quantir.cli import opt, paths
from quantir.cli.main import COMMANDS, main
from quantir.errors import UsageError

PADDLE = Path(__file__).parents[2] / "e2e_tests/paddle_models/cnn_pdmodel"
IR = "func.func @main() {\n  return\n}\n"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        m (float[n, 8] x) => (float[n, 8] y) { y = MatMul(x, w) }
    """)
    model.graph.initializer.append(numpy_helper.from_array(np.eye(8, dtype=np.float32), "w"))
    onnx.save(model, folder / "other.onnx")
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="m.weights", size_threshold=0)
    np.save(folder / "x.npy", np.sqrt(np.arange(16, dtype=np.float32)).reshape(2, 8))
    assert main(["compile", str(folder / "m.onnx"), "-o", str(folder / "saved.quantir"), "-q"]) == 0
    shutil.copytree(PADDLE, folder / "paddle")
    for name in ("checkpoint", "empty"):
        (folder / name).mkdir()
    for name in ("config.json", "merges.txt", "shard"):
        (folder / "checkpoint" / name).write_text("{}")
    (folder / "checkpoint/model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"w": "shard"}})
    )
    (folder / "in.mlir").write_text(IR)
    return folder


@pytest.fixture
def folder(originals, tmp_path):
    return shutil.copytree(originals, tmp_path / "work")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("spelling", ["same", "roundabout", "symlink", "hard link"])
@pytest.mark.parametrize(
    ("line", "victim"),
    [
        ("compile m.onnx -o", "m.onnx"),
        ("compile m.onnx -o", "m.weights"),
        ("compile m.onnx --emit linalg -i x=x.npy -o", "x.npy"),
        ("compile in.mlir --emit linalg -o", "in.mlir"),
        ("compile paddle/model.pdmodel -o", "paddle/model.pdiparams"),
        ("compile paddle -o", "paddle/model.pdmodel"),
        ("compile checkpoint -o", "checkpoint/merges.txt"),
        ("compile checkpoint -o", "checkpoint/shard"),
        ("run m.onnx x.npy -o", "x.npy"),
        ("run saved.quantir -i x.npy -o", "saved.quantir"),
        ("shapes m.onnx -o", "m.onnx"),
        ("shapes m.onnx -o", "m.weights"),
        ("compare m.onnx other.onnx --data x.npy --html", "m.onnx"),
        ("compare other.onnx m.onnx --data x.npy --html", "m.weights"),
        ("compare m.onnx other.onnx --data x.npy --html", "x.npy"),
        ("compare m.onnx other.onnx --tokenizer checkpoint --html", "checkpoint/merges.txt"),
        ("quantize m.onnx --scheme int8 --calibration x.npy --overwrite -o", "x.npy"),
    ],
)
def test_an_output_may_not_be_a_source(quantir, folder, line, victim, spelling):
    output = {"same": victim, "roundabout": f"{folder}/empty/../{victim}"}.get(spelling, "link")
    if output == "link":
        (os.symlink if spelling == "symlink" else os.link)(victim, output)
    before = contents(folder)
    (message,) = quantir(f"{line} {output}", 2).err.splitlines()
    assert f"would replace the source {victim}" in message and output in message
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("model", "victim"), [("m.onnx", "m.onnx"), ("m.onnx", "m.weights"), ("paddle", "paddle/model.pdiparams")]
)
def test_a_compiled_model_is_not_saved_over_its_source(folder, model, victim, monkeypatch):
    monkeypatch.chdir(folder)
    before, compiled = contents(folder), api.compile(model)
    monkeypatch.chdir("empty")
    with pytest.raises(UsageError, match=f"would replace the source .*{victim}"):
        compiled.save(folder / victim)
    assert contents(folder) == before
    compiled.save(folder / "saved.quantir")


def test_a_report_is_not_saved_over_its_models_or_data(folder, monkeypatch):
    monkeypatch.chdir(folder)
    api.quantize("m.onnx", "int8", calibration="x.npy", output="int8.onnx")
    before, report = contents(folder), api.compare("m.onnx", "int8.onnx", data="x.npy", check_compiled=False)
    for victim in ("m.onnx", "m.weights", "int8.onnx", "x.npy"):
        with pytest.raises(UsageError, match=f"would replace the source .*{victim}"):
            report.save_html(victim)
    assert contents(folder) == before


def test_an_output_folder_may_not_hold_a_source(quantir):
    line = "quantize org/name --scheme int8 --calibration checkpoint/merges.txt --overwrite -o checkpoint"
    assert "source checkpoint/merges.txt" in quantir(line, 2).err


def test_the_default_output_is_checked_too(quantir):
    os.symlink("m.weights", "m.quantir")
    assert "source m.weights" in quantir("compile m.onnx", 2).err


def test_two_outputs_may_not_be_one_file(quantir):
    assert "data file must go" in quantir("shapes m.onnx -o empty/m.weights", 2).err
    os.symlink("empty", "link")
    with pytest.raises(UsageError, match="would replace the output"):
        files.check_outputs(["empty/new", "link/new"])
    files.check_outputs([os.devnull, os.devnull], [os.devnull])


def test_an_earlier_output_beside_the_model_is_replaced(quantir, folder):
    for name in ("m.onnx", "m.weights"):
        shutil.copy(name, "empty")
    (folder / "empty/m.quantir").write_text("old")
    quantir("compile empty -o empty/m.quantir")
    quantir("inspect empty/m.quantir")


def test_a_command_that_declares_nothing_is_guarded(folder):
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    with (
        paths.guarded(parser, parser.parse_args([str(folder / "m.onnx")])),
        pytest.raises(UsageError, match=r"m\.weights"),
        files.atomic_write(folder / "m.weights"),
    ):
        pass


def test_quantir_opt_does_not_replace_its_input(folder, capsys):
    path = str(folder / "in.mlir")
    assert opt.main([path, "-o", path]) == 1
    assert f"source {path}" in capsys.readouterr().err
    assert (folder / "in.mlir").read_text() == IR


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o777])
def test_saving_over_a_file_keeps_its_permissions(quantir, folder, mode):
    os.chmod("saved.quantir", mode)
    quantir("compile m.onnx -o saved.quantir")
    with files.atomic_write("saved.quantir") as file:
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == mode
    assert stat.S_IMODE(os.stat("saved.quantir").st_mode) == mode


def test_a_read_only_file_is_not_replaced(quantir):
    os.chmod("saved.quantir", 0o444)
    (message,) = quantir("compile m.onnx -o saved.quantir", 1).err.splitlines()
    assert "saved.quantir: The file is read-only" in message
    with pytest.raises(PermissionError), files.atomic_write("saved.quantir"):
        pass


def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return open(writer, "w")


@pytest.mark.parametrize(
    ("program", "line"),
    [
        *[(main, f"{command} --help") for command in COMMANDS],
        (main, "--version"),
        (main, "inspect saved.quantir --traceback"),
        (main, "compile m.onnx -q -o /dev/fd/PIPE"),
        (opt.main, "--help"),
        (opt.main, "--show-dialects"),
        (opt.main, "in.mlir"),
    ],
)
def test_a_closed_pipe_ends_a_command_quietly(program, line, folder, monkeypatch, capsys):
    with closed_pipe() as pipe, monkeypatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(sys, "stdout", pipe)
        assert program(line.replace("PIPE", str(pipe.fileno())).split()) == 141
    assert capsys.readouterr().err == ""


def test_nothing_is_left_to_fail_when_python_exits(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    with closed_pipe() as pipe:
        command = [sys.executable, "-m", "quantir.cli", "--help"]
        finished = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE)
    assert (finished.returncode, finished.stderr) == (141, b"")
