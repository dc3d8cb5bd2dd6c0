"""IR on its way from one command to the next."""

import shlex
import subprocess
import sys

import numpy as np
import onnx
import pytest

import quantir
from quantir.frontend.mlir.reading import bytecode

QUANTIR, OPT = (f"{shlex.quote(sys.executable)} -m quantir.{name}" for name in ("cli", "cli.opt"))
WEIGHT = np.random.default_rng(0).integers(-128, 128, (64, 32), np.int8)
X = np.random.default_rng(1).integers(0, 256, (3, 64), np.uint8)
EXPECTED = X.astype(np.int32) @ WEIGHT


@pytest.fixture
def model(tmp_path):
    parsed = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21]>'
        "m (uint8[3, 64] x) => (int32[3, 32] y) { [dense] y = MatMulInteger(x, w) }"
    )
    parsed.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHT, "w"))
    onnx.save(parsed, path := tmp_path / "model.onnx")
    return path


def shell(line, folder):
    return subprocess.run(["bash", "-o", "pipefail", "-c", line], cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("emit", "options", "node"),
    [
        ("imported", "--to=optimized", None),
        ("optimized --locations", "--mlir-print-debuginfo", "dense"),
        ("linalg --bytecode", "--cse --emit-bytecode", "dense"),
        pytest.param("named-linalg", "", None, marks=pytest.mark.slow),
        pytest.param("tosa", "", None, marks=pytest.mark.slow),
    ],
)
def test_a_model_goes_through_a_pipe_with_its_weights(model, emit, options, node):
    done = shell(
        f"{QUANTIR} compile model.onnx --emit {emit} | {OPT} {options} | {QUANTIR} compile -", model.parent
    )
    assert done.returncode == 0, done.stderr
    compiled = quantir.load(model.parent / "stdin.quantir")
    np.testing.assert_array_equal(compiled(x=X)[0], EXPECTED)
    (row,) = compiled.report()
    assert row.integer and (node is None or row.node == node)


def test_a_pipe_whose_first_command_failed_leaves_no_model(tmp_path):
    done = shell(f"true | {QUANTIR} compile - -o out.quantir", tmp_path)
    assert done.returncode == 1 and "is empty" in done.stderr and not list(tmp_path.iterdir())


def test_a_suffix_asks_for_bytecode_and_a_named_pipe_is_read(model):
    line = f"{QUANTIR} compile model.onnx --emit optimized -o a.mlirbc"
    line += f" && {QUANTIR} compile <(cat a.mlirbc) -o b.quantir"
    assert shell(line, model.parent).returncode == 0
    assert (model.parent / "a.mlirbc").read_bytes().startswith(b"ML\xefR")
    np.testing.assert_array_equal(quantir.load(model.parent / "b.quantir")(X)[0], EXPECTED)


@pytest.mark.parametrize("stage", ["imported", "optimized", "linalg", "named-linalg", "tosa"])
@pytest.mark.parametrize(
    "form", [str, bytecode, lambda module: str(module).encode()], ids=["text", "bytecode", "bytes"]
)
def test_compile_takes_text_and_bytecode_of_each_stage(model, stage, form):
    np.testing.assert_array_equal(quantir.compile(form(quantir.lower(model, to=stage)))(X)[0], EXPECTED)
