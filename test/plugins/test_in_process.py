"""Adding to the registries from a program, and where a pass lands in the pipeline."""

import importlib
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import quantir
from e2e_tests.builders import I8, Fn, dq, ints, q
from quantir import graph, pipeline
from quantir.api.cache import cache_key
from quantir.frontend.onnx.ops import OPERATORS
from quantir.frontend.torch.rules import RULES
from quantir.frontend.torch.rules.table import Rules
from quantir.graph.casts import cast
from quantir.graph.composites import Composite
from quantir.ir.traversal import op_names
from quantir.passes.options import PipelineOptions, Placed
from quantir.runtime.backends import BACKENDS, Backend
from test.processes import in_fork


def forked(test):
    """What a test adds to a registry must not reach the next."""
    return lambda: None if in_fork(test) == 0 else pytest.fail("see the child's traceback")


def named(name):
    def function(module, options):
        pass

    function.__name__ = name
    return function


@forked
def test_passes_land_at_their_points():
    pipeline.PASSES.add(
        Placed(named("first"), after="imported"),
        Placed(named("early"), before="fold-constants"),
        Placed(named("earlier"), before="early"),
        Placed(named("last"), after="optimized"),
        Placed(named("for_npu"), after="linalg", backends=["npu"]),
        named("on_request"),
    )
    names = pipeline.passes_to("linalg")
    at = names.index("fold-constants")
    assert names[0] == "first" and names[at - 2 : at] == ["earlier", "early"] and names.count("early") == 1
    assert pipeline.passes_to("optimized")[-1] == "last"
    assert not {"for-npu", "on-request"} & set(names)
    assert pipeline.passes_to("linalg", PipelineOptions(backend="npu"))[-1] == "for-npu"


@dataclass(frozen=True)
class Exceeds(Composite):
    """Its result has another dtype than its operand."""

    levels: tuple[float, ...]

    name = "test_exceeds"

    def infer(self, input):
        return input.shape, np.dtype(np.int32)

    def decompose(self, g, x):
        return sum(cast(g, x > level, np.int32) for level in self.levels)


@dataclass(frozen=True)
class Opaque(graph.Op):
    name = "test_opaque"

    def infer(self, input):
        return input.shape, input.dtype


def onnx_model(result):
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21, "x": 1]>m (float[n] a) => ({result}[n] b) {{ b = x.Op(a) }}'
    )


@forked
def test_a_composite_op_needs_no_lowering_and_its_ir_reads_back():
    OPERATORS.add({("x", "Op"): lambda g, call: g.apply(Exceeds((0.5, 1.5)), call[0])})
    with pytest.raises(quantir.UsageError, match="test_exceeds is not registered"):
        quantir.lower(onnx_model("int32"))
    graph.OPS.add(Exceeds)
    text = str(quantir.lower(onnx_model("int32"), to="optimized"))
    assert "quantir.test_exceeds" in text
    assert quantir.compile(text)(np.float32([0, 1, 2]))[0].tolist() == [0, 1, 2]


class Outlined(Exceeds):
    name = "test_outlined"
    outlined = True


@forked
def test_an_outlined_op_keeps_its_name_and_still_runs():
    graph.OPS.add(Outlined)
    OPERATORS.add({("x", "Op"): lambda g, call: g.apply(Outlined((0.5,)), call[0])})
    text = str(quantir.lower(onnx_model("int32")))
    assert 'name = "test_outlined"' in text
    assert quantir.compile(text)(np.float32([0, 1]))[0].tolist() == [0, 1]


@forked
def test_an_op_without_a_lowering_is_refused_by_name():
    graph.OPS.add(Opaque)
    OPERATORS.add({("x", "Op"): lambda g, call: g.apply(Opaque(), call[0])})
    with pytest.raises(quantir.UnsupportedError, match=r"`b`: quantir\.test_opaque has no lowering"):
        quantir.compile(onnx_model("float"))


@forked
def test_a_rule_replaces_a_built_in_one_and_is_not_hidden_by_the_cache():
    model, x = torch.nn.Tanh(), torch.ones(3)
    torch.testing.assert_close(quantir.compile(model, (x,))(x), x.tanh())
    rules = Rules("Coarse")
    rules("aten.tanh.default")(lambda t, x: x.clamp(-1, 1))
    RULES.add(rules)
    assert torch.equal(quantir.compile(model, (x,))(x), x)
    with pytest.raises(quantir.UsageError, match="Both this program and this program define"):
        rules("aten.tanh")(lambda t, x: x)
        RULES.add(rules)


def test_a_registry_that_is_put_back_shares_the_cache_again(monkeypatch):
    before = cache_key("model")
    with monkeypatch.context() as patch:
        patch.setitem(pipeline.PASSES, "refine-types", named("other"))
        assert cache_key("model") != before
    assert cache_key("model") == before


@forked
def test_a_back_end_chooses_its_stage():
    def compile_tosa(module, signature, options):
        assert {"tosa.matmul", "tosa.rescale"} <= op_names(module)
        return quantir.compile(module, cache=False).program

    BACKENDS.add(Backend("npu", stage="tosa", compile=compile_tosa, link=BACKENDS["cpu"].link))
    model, x = (
        Fn(lambda m, x: q(dq(x, 0.1, 1) @ dq(m.w, 0.01, 0), 0.3, 0, I8), w=ints(I8, 8, 4)),
        ints(I8, 2, 8),
    )
    expected = quantir.compile(model, (x,), fixed_point=True)(x)
    assert torch.equal(quantir.compile(model, (x,), backend="npu")(x), expected)


def test_each_name_that_the_manual_calls_stable_exists():
    page = (Path(__file__).parents[2] / "docs" / "extending.md").read_text()
    rows = re.findall(
        r"(?m)^\| `(quantir[\w.]*)` \| (.*) \|$", page.partition("## What is stable")[2].partition("\n## ")[0]
    )
    assert len(rows) > 10
    for module, names in rows:
        for name in re.findall(r"`(\w+)`", names):
            assert hasattr(importlib.import_module(module), name), f"{module}.{name}"
