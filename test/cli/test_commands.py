"""`quantir compile`, `run`, `bench` and `inspect`, and what every subcommand does with errors."""

import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from quantir.cli.main import COMMANDS, main
from test.processes import in_new_python

MODEL = onnx.parser.parse_model("""
<ir_version: 10, opset_import: ["": 21]>
m (uint8[batch, 3] a, bfloat16[batch, 1] b) => (int32[batch, 2] sums, bfloat16[batch, 1] file)
<int8[3, 2] w = {1, -2, 3, -4, 5, -128}>
{
    sums = MatMulInteger(a, w)
    file = Neg(b)
}
""")
INPUTS = {"a": np.uint8([[255, 1, 2], [3, 4, 255]]), "b": np.array([[1.5], [np.inf]], ml_dtypes.bfloat16)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    onnx.save(MODEL, folder / "m.onnx")
    np.savez(folder / "named.npz", **INPUTS)
    np.savez(folder / "ordered.npz", *INPUTS.values())
    for name, array in INPUTS.items():
        np.save(folder / name, array)
    np.save(folder / "objects.npy", np.array([{}]))
    (folder / "cut.npz").write_bytes((folder / "named.npz").read_bytes()[:100])
    assert main(["compile", str(folder / "m.onnx"), "-o", str(folder / "m.quantir"), "-q"]) == 0
    return folder


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(quantir, command):
    assert command in quantir("--help").out
    assert f"usage: quantir {command}" in quantir(f"{command} --help").out


def test_compile_keeps_progress_apart_from_its_report(quantir):
    printed = quantir("compile m.onnx -i named.npz -o fixed.quantir --json --no-cache")
    report = json.loads(printed.out)
    assert report["inputs"][0] == {"name": "a", "dtype": "uint8", "shape": [2, 3]}
    assert [contraction["integer"] for contraction in report["contractions"]] == [True]
    assert "generating code" in printed.err
    assert "integer kernels: 1 of 1" in quantir("compile m.onnx --report").out


@pytest.mark.parametrize(
    ("stage", "text"),
    [("imported", "quantir.int_matmul"), ("linalg", "linalg.generic"), ("assembly", "quantir_main:")],
)
def test_compile_emits_any_stage(quantir, stage, text):
    assert text in quantir(f"compile m.onnx --emit {stage}").out


@pytest.mark.parametrize(
    "line",
    [
        "m.quantir a.npy b.npy",
        "m.quantir b=b.npy --threads 1 a=a.npy",
        "m.quantir named.npz",
        "m.quantir ordered.npz",
    ],
)
def test_run_saves_the_right_outputs(quantir, line, tmp_path):
    printed = quantir(f"run {line} -o {tmp_path}/out.npz --json")
    sums, negated = ReferenceEvaluator(MODEL).run(None, INPUTS)
    with np.load(tmp_path / "out.npz") as saved:
        np.testing.assert_array_equal(saved["sums"], sums, strict=True)
        assert saved["file"].tobytes() == negated.tobytes()
    summary = json.loads(printed.out)["outputs"][1]
    assert (summary["dtype"], summary["max"], summary["not_finite"]) == ("bfloat16", -1.5, 1)


def test_bench_times_made_up_inputs(quantir):
    report = json.loads(quantir("bench m.quantir --dim batch=5 --runs 7 --threads 1 --json").out)
    assert (report["runs"], report["threads"], report["shapes"]) == (7, 1, {"a": [5, 3], "b": [5, 1]})
    assert 0 < report["min_ms"] <= report["median_ms"] <= report["p99_ms"]
    assert "of peak" in quantir("bench m.onnx --seconds 0.01 --threads 2 --profile").out


def test_inspect_describes_a_file(quantir):
    assert "uint8[batch, 3]" in quantir("inspect m.quantir").out
    report = json.loads(quantir("inspect m.quantir --json").out)
    assert (report["format_version"], report["runs_here"], report["outputs"][0]["name"]) == (2, True, "sums")


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("compile missing.onnx", 2, "no file or folder missing.onnx"),
        ("compile a.npy", 2, "Cannot tell the format"),
        ("compile m.quantir", 2, "compiled already"),
        ("compile m.onnx -o m.onnx", 2, "would replace"),
        ("compile m.onnx -o nowhere/m.quantir", 2, "no folder nowhere"),
        ("compile m.onnx --target z80", 2, "no CPU target 'z80'"),
        ("run m.quantir a.npy", 1, "`b` is missing"),
        ("run m.quantir a.npy a.npy", 1, "`b` has dtype uint8"),
        ("run m.quantir missing.npy", 1, "missing.npy: No such file"),
        ("run m.quantir objects.npy", 1, "not a whole .npy or .npz file of numbers"),
        ("run m.quantir cut.npz", 1, "not a whole"),
        ("run m.quantir named.npz a=a.npy", 2, "given twice"),
        ("run m.quantir named.npz -o y.npy", 2, "2 outputs"),
        ("run m.quantir named.npz --target x86-64-v3", 2, "compiled already"),
        ("bench m.quantir --dim rows=1", 2, "It has: batch"),
        ("bench m.quantir --runs 0", 2, "positive"),
        ("inspect m.onnx", 1, "not a saved Quantir model"),
    ],
)
def test_an_error_is_one_paragraph(quantir, line, status, message):
    printed = quantir(line + ("" if line.startswith("inspect") else " -q"), status)
    (paragraph,) = printed.err.splitlines()
    assert paragraph.startswith("quantir: error: ") and message in paragraph and not printed.out


def test_the_traceback_is_there_if_asked_for(folder):
    command = [sys.executable, "-m", "quantir.cli", "inspect", folder / "m.onnx", "--traceback"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and "Traceback" in result.stderr


def test_commands_on_a_saved_model_load_no_compiler(folder):
    code = """
import sys
from quantir.cli.main import main
for line in ("inspect m.quantir", "run m.quantir named.npz", "bench m.quantir --runs 1"):
    assert main(line.split()) == 0
print({"torch", "torch_mlir", "onnx"} & set(sys.modules))
"""
    assert in_new_python(code, cwd=folder).endswith("set()")
