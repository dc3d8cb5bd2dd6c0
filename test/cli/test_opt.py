"""quantir-opt's flags, and the reproducers that it replays."""

import re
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


@pytest.mark.parametrize("severity", ["error", "warning", "remark", "note"])
def test_an_expected_diagnostic_that_does_not_come_fails(severity, tmp_path, capsys):
    (path := tmp_path / "in.mlir").write_text(f"// expected-{severity} @+1 {{{{never said}}}}" + SOURCE)
    assert opt.main([str(path), "--verify-diagnostics"]) == 1
    assert f"expected {severity} 'never said' was not produced" in capsys.readouterr().err


REMARKS = """
module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    %f = transform.structured.match ops{["func.func"]} in %root : (!transform.any_op) -> !transform.any_op
    transform.debug.emit_remark_at %f, "seen 12 times" : !transform.any_op
    transform.yield
  }
  COMMENT
  func.func private @f()
}
"""
REDEFINED = """
COMMENT
func.func private @f()
func.func private @f() // expected-error {{redefinition}}
"""


@pytest.mark.parametrize(
    ("text", "comment", "complaint"),
    [
        (REMARKS, "expected-remark @below {{seen}}", None),
        (REMARKS, "expected-remark-re @+1 {{seen {{[0-9]+}} times}}", None),
        (REMARKS, "", "unexpected remark"),
        (REMARKS, "expected-warning @+1 {{seen}}", "was not produced"),
        (REMARKS, "expected-remark @-1 {{seen}}", "was not produced"),
        (REMARKS, "expected-remark @+2 {{seen}}\n// expected-remark @+1 {{seen}}", "was not produced"),
        (REMARKS, "expected-remark @next {{seen}}", "write this as"),
        (REDEFINED, "expected-note @+1 {{see existing symbol}}", None),
        (REDEFINED, "", "unexpected note"),
    ],
)
def test_diagnostics_must_match_their_comments(text, comment, complaint, tmp_path, capsys):
    (path := tmp_path / "in.mlir").write_text(text.replace("COMMENT", f"// {comment}"))
    status = opt.main([str(path), "--verify-diagnostics", "--transform-interpreter"])
    printed = capsys.readouterr().err
    assert (status, printed) == (0, "") if complaint is None else status == 1 and complaint in printed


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


def dumps(printed):
    return re.findall(r"IR Dump (.*) //-", printed)


@pytest.mark.parametrize(
    "flags", [["--mlir-print-ir-after-change"], ["--mlir-print-ir-after-all", "--mlir-print-ir-after-change"]]
)
def test_ir_is_printed_after_the_passes_that_changed_it(flags, source, capsys):
    assert opt.main([source, "--cse", "--refine-types", "--lower-quantir", "--check-contract", *flags]) == 0
    assert dumps(capsys.readouterr().err) == ["After lower-quantir"]


def test_ir_is_printed_after_the_pass_that_failed(source, capsys):
    assert opt.main([source, "--cse", "--check-contract", "--mlir-print-ir-after-failure"]) == 1
    printed = capsys.readouterr().err
    assert dumps(printed) == ["After check-contract Failed"] and '"quantir.matmul"' in printed


def test_statistics_and_times_name_each_pass(source, capsys):
    assert (
        opt.main([source, "--refine-types", "--lower-quantir", "--mlir-pass-statistics", "--mlir-timing"])
        == 0
    )
    printed = capsys.readouterr().err
    assert (
        "refine-types\n  (S) 1 refine - declined\nlower-quantir\n  (S) 1 quantir.matmul - ops removed"
        in printed
    )
    assert re.findall(r"%\)  (.*)", printed) == ["Parser", "refine-types", "lower-quantir", "Output", "Total"]


def test_the_list_of_passes_describes_each(capsys):
    assert opt.main(["--list-passes"]) == 0
    rows = [line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines()]
    assert [flag for flag, _ in rows] == [f"--{name}" for name in pipeline.PASSES]
    assert len({summary for _, summary in rows}) == len(rows)
