"""quantir-opt's flags, and the reproducers that it replays."""

import shlex

import pytest

from quantir import dialects, pipeline
from quantir.cli import opt
from quantir.errors import CompilerError
from quantir.passes.options import PipelineOptions

SOURCE = """
func.func @main(%x: tensor<4xf32>) -> tensor<f32> {
  %y = "quantir.matmul"(%x, %x) {transpose_rhs = false, why = ""}
      : (tensor<4xf32>, tensor<4xf32>) -> tensor<f32>
  return %y : tensor<f32>
}
"""


@pytest.fixture
def source(tmp_path):
    (path := tmp_path / "in.mlir").write_text(SOURCE)
    return str(path)


@pytest.mark.parametrize(
    "flags",
    [
        ["--lower-quantir", "--canonicalize=top-down=false"],
        ["-lower-quantir", "-cse", "--tm-tensor-to-loops"],
        ["--pass-pipeline=builtin.module(func.func(cse,lower-quantir),canonicalize{top-down=false})"],
        ["--to=linalg"],
    ],
)
def test_passes_can_be_named_in_every_way(flags, source, capsys):
    assert opt.main([source, *flags]) == 0
    assert "linalg.generic" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--no-such-pass"], "no-such-pass is not a known"),
        (["--pass-pipeline=builtin.module(cse"], "brackets"),
        (["--to=llvm"], "no stage 'llvm'"),
        (["second.mlir"], "only one input"),
        (["--check-contract"], "quantir.matmul is left"),
        (["--check-contract", "--verify-diagnostics"], "unexpected error"),
    ],
)
def test_a_failure_is_one_message_and_no_output(flags, message, source, tmp_path, capsys):
    assert opt.main([source, *flags, "-o", str(tmp_path / "out.mlir")]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out.mlir").exists()


def test_an_expected_error_that_does_not_come_fails(tmp_path, capsys):
    (path := tmp_path / "in.mlir").write_text("// expected-error @+1 {{anything}}" + SOURCE)
    assert opt.main([str(path), "--verify-diagnostics"]) == 1
    assert "was not produced" in capsys.readouterr().err


def test_a_back_end_can_follow_the_passes(source, capsys):
    assert opt.main([source, "--to=linalg", "--backend=cpu"]) == 0
    assert "quantir_main" in capsys.readouterr().out


def test_a_compiler_fault_prints_the_command_that_repeats_it(monkeypatch, tmp_path):
    def broken(module, options):
        assert "quantir.matmul" in str(module)
        module.body.operations[0].erase()
        raise ZeroDivisionError("on purpose")

    monkeypatch.setitem(pipeline.PASSES, "refine-types", broken)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(CompilerError, match="refine-types failed") as raised:
        pipeline.run_passes(dialects.parse(SOURCE), ["clean-up", "refine-types"], PipelineOptions())
    assert isinstance(raised.value.__cause__, ZeroDivisionError)

    program, *arguments = shlex.split(str(raised.value).splitlines()[-1])
    assert program == "quantir-opt"
    with pytest.raises(ZeroDivisionError, match="on purpose"):
        opt.main(arguments)
