"""Each scheduling step returns a new, verified graph, and the commands print it."""

from dataclasses import replace

import pytest

from quantir.backends.cpu import CpuOptions
from quantir.backends.cpu.schedule import steps
from quantir.cli import main, opt
from quantir.ir.context import entered
from quantir.loops.graph import Stage, TiledStage
from quantir.loops.printer import print_graph
from quantir.loops.reader import read_module
from quantir.loops.verifier import VerificationError
from test.backends.cpu.harness import parse

GATED = """
func.func @main(%a: tensor<6x16xf32>, %b: tensor<16x32xf32>, %c: tensor<16x32xf32>) -> tensor<6x32xf32> {
  %zero = arith.constant dense<0.0> : tensor<6x32xf32>
  %gate = linalg.matmul ins(%a, %b : tensor<6x16xf32>, tensor<16x32xf32>)
    outs(%zero : tensor<6x32xf32>) -> tensor<6x32xf32>
  %up = linalg.matmul ins(%a, %c : tensor<6x16xf32>, tensor<16x32xf32>)
    outs(%zero : tensor<6x32xf32>) -> tensor<6x32xf32>
  %y = arith.mulf %gate, %up : tensor<6x32xf32>
  return %y : tensor<6x32xf32>
}"""


def run_steps():
    module, signature = parse(GATED)
    with entered(module):
        yield from steps.run_steps(read_module(module, signature), CpuOptions("x86-64-v3"))


@pytest.fixture
def source(tmp_path):
    (tmp_path / "gated.mlir").write_text(GATED)
    return str(tmp_path / "gated.mlir")


def test_no_step_changes_the_graph_that_it_is_given():
    printed = [(graph, print_graph(graph)) for _, graph in run_steps()]
    # It has no reduction to split, no table, no loop, no scatter, and no large result.
    assert len({text for _, text in printed}) == len(printed) - 5
    assert [print_graph(graph) for graph, _ in printed] == [text for _, text in printed]


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda tiled: Stage(tiled.tensor, tiled.vars, tiled.expr), "reads a tensor that no earlier"),
        (lambda tiled: replace(tiled, placement={}), "placement leaves out a loop"),
    ],
)
def test_a_faulty_step_is_named(monkeypatch, damage, problem):
    def faulty(graph):
        return graph.with_statements(damage(x) if isinstance(x, TiledStage) else x for x in graph.statements)

    monkeypatch.setattr("quantir.loops.transforms.steps.inline_stages", faulty)
    with pytest.raises(VerificationError, match=f"after inline-stages, .*{problem}"):
        list(run_steps())


def test_compile_emits_the_last_step(source, capsys):
    assert main.main(["compile", source, "--emit=loops", "--target=x86-64-v3", "--threads=2"]) == 0
    printed = capsys.readouterr().out
    assert printed.count("tiled kernel") == 1
    assert printed.count("contract ") == 2


def test_opt_prints_after_each_step(source, capsys):
    assert opt.main([source, "--to-loops=split-reductions", "--mlir-print-ir-after-all"]) == 0
    printed = capsys.readouterr()
    headers = [line.split()[5] for line in printed.err.splitlines() if "IR Dump" in line]
    assert headers == ["read", "plan-contractions", "split-reductions"]
    assert printed.err.rstrip().endswith(printed.out.rstrip())


def test_opt_lists_the_steps_for_an_unknown_one(source, capsys):
    assert opt.main([source, "--to-loops=fuse"]) == 1
    assert "Choose from: read, plan-contractions," in capsys.readouterr().err
