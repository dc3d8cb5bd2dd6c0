"""Exporters write out attributes that hold their default, and none of those may be refused."""

import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from e2e_tests.cases import onnx_contrib
from e2e_tests.framework import Case
from e2e_tests.outside.onnx_node import attributes, cases, opsets
from e2e_tests.outside.onnx_node.xfails import XFAILS
from quantir.frontend.onnx.model import opsets_of, read_model
from quantir.frontend.onnx.tracing import trace_model

CONTRIB = {schema.name: schema for schema in get_all_operator_schema() if schema.domain == "com.microsoft"}


def defaults_of(node, opset):
    if node.domain == "com.microsoft":
        stored = [each._default_value for each in CONTRIB[node.op_type].attributes.values()]
        return [onnx.AttributeProto.FromString(each) for each in stored]
    if node.domain or not onnx.defs.has(node.op_type, opset):
        return []
    return [each.default_value for each in onnx.defs.get_schema(node.op_type, opset).attributes.values()]


def assert_defaults_change_no_step(case):
    model = case.example().model
    before = [step.kind for step in trace_model(read_model(model)).trace.steps]
    for node in model.graph.node:
        given = {"", *(attribute.name for attribute in node.attribute)}
        node.attribute.extend(a for a in defaults_of(node, opsets_of(model).get("")) if a.name not in given)
    assert [step.kind for step in trace_model(read_model(model)).trace.steps] == before, case.name


def test_defaults_of_contrib_operators_and_old_opsets():
    contrib = [case for case in vars(onnx_contrib).values() if isinstance(case, Case)]
    for case in (*contrib, *opsets.CASES):
        assert_defaults_change_no_step(case)


@pytest.mark.slow
def test_defaults_of_every_operator():
    for case in (*attributes.CASES, *cases.CASES):
        if case.name not in XFAILS and "expanded" not in case.name:
            assert_defaults_change_no_step(case)
