"""Symbolic shape inference and `quantir shapes`, against the shapes that a run of the model has."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

import quantir
from e2e_tests.cases import onnx_contrib, onnx_quantizer, onnx_shapes
from e2e_tests.framework import Case
from e2e_tests.onnx_builders import (
    f32,
    i8,
    i64,
    input_names,
    ints,
    make_model,
    microsoft,
    node,
    randn,
    runtime,
)
from e2e_tests.outside.onnx_node import attributes, opsets
from e2e_tests.outside.onnx_node.node_tests import load, node_tests
from e2e_tests.outside.onnx_node.xfails import XFAILS
from quantir.cli.main import main

RUNTIME_SCHEMAS = {(schema.domain, schema.name): schema for schema in get_all_operator_schema()}
CASES = [
    c
    for module in (onnx_contrib, onnx_quantizer, onnx_shapes)
    for c in vars(module).values()
    if isinstance(c, Case)
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_value_has_the_type_that_onnx_runtime_gives_it(case):
    example = case.example()
    model, specs = example.model, quantir.infer_shapes(example.model)
    computed = [name for n in model.graph.node for name in n.output if name]
    assert set(computed) <= set(specs)
    names = [name for name in computed if np.dtype(specs[name].dtype).isbuiltin == 1]  # What it can return.
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    for args in (example.args, *example.other_args):
        symbols = {
            dim: size
            for name, x in zip(input_names(model), args, strict=True)
            for dim, size in zip(specs[name].shape, x.shape, strict=True)
        }
        identifiers = {
            "_".join(str(dim).replace("+", " ").replace("?", " ").split()): n for dim, n in symbols.items()
        }
        for name, actual in zip(names, runtime(model)(*args), strict=True):
            shape = tuple(
                symbols[dim] if dim in symbols else eval(str(dim), {}, identifiers)
                for dim in specs[name].shape
            )
            assert (specs[name].dtype, shape) == (actual.dtype.name, actual.shape), name


def _defaults(node, opset):
    if not onnx.defs.has(node.op_type, opset, node.domain):
        definitions = RUNTIME_SCHEMAS[node.domain, node.op_type].attributes.values()
        return [onnx.AttributeProto.FromString(each._default_value) for each in definitions]
    schema = onnx.defs.get_schema(node.op_type, opset, node.domain)
    return [each.default_value for each in schema.attributes.values()]


def _state_defaults(model):
    """Give each node every attribute that has a default, as exporters and ONNX Runtime's optimizer do."""
    opset = next((entry.version for entry in model.opset_import if not entry.domain), 0)
    for each in model.graph.node:
        given = {"", *(attribute.name for attribute in each.attribute)}
        each.attribute.extend(default for default in _defaults(each, opset) if default.name not in given)


@pytest.mark.slow
def test_contrib_operators_and_old_opsets_take_every_default_stated():
    contrib = [case for case in vars(onnx_contrib).values() if isinstance(case, Case)]
    for case in (*contrib, *attributes.CASES, *opsets.CASES):
        model = case.example().model
        before = quantir.infer_shapes(model)
        _state_defaults(model)
        assert quantir.infer_shapes(model) == before, case.name


@pytest.mark.slow
def test_the_node_tests_have_their_shapes_with_every_default_stated():
    names = [name for name in node_tests() if name not in XFAILS]
    assert len(names) > 1800
    for name in (name for name in names if "expanded" not in name):
        model, _, results = load(name, constant_parameters=True)
        _state_defaults(model)
        for info in model.graph.output:
            info.ClearField("type")
        specs = quantir.infer_shapes(model)
        for info, result in zip(model.graph.output, results, strict=True):
            spec = specs[info.name]
            assert (spec.dtype, len(spec.shape)) == (result.dtype.name, result.ndim), name
            assert all(isinstance(a, str) or a == b for a, b in zip(spec.shape, result.shape, strict=True)), (
                name
            )


def test_an_operator_that_is_refused_has_a_shape_all_the_same():
    decode = node("ImageDecoder", ["x"], ["y"], pixel_format="Grayscale")
    spec = quantir.infer_shapes(make_model([decode], {"x": np.zeros(9, np.uint8)}))["y"]
    assert (spec.dtype, len(spec.shape)) == ("uint8", 3)


@pytest.fixture
def external(tmp_path):
    """A model with all of its constants in a data file, the Reshape's target first."""
    nodes = [
        microsoft("QuantizeLinear", ["x", "s", "z"], ["q"]),
        microsoft("DequantizeLinear", ["q", "s", "z"], ["d"]),
        microsoft("DequantizeLinear", ["w", "s"], ["k"]),
        node("Conv", ["d", "k"], ["c"], strides=[2], pads=[1, 1]),
        node("Reshape", ["c", "to"], ["y"]),
    ]
    constants = {"to": i64([-1, 4]), "s": f32(0.5), "z": np.int16(0), "w": ints(i8, 8, 2, 3)}
    model = make_model(nodes, {"x": randn(1, 2, 9)}, shapes={"x": ["batch", 2, "time"]}, **constants)
    (tmp_path / "model").mkdir()
    onnx.save(
        model,
        path := tmp_path / "model/m.onnx",
        save_as_external_data=True,
        location="m.data",
        size_threshold=0,
    )
    return path


def test_only_the_constants_that_decide_a_shape_are_read(external, monkeypatch):
    with open(external.with_name("m.data"), "r+b") as data:
        data.truncate(16)
    monkeypatch.chdir(external.parent.parent)
    specs = quantir.infer_shapes("model/m.onnx")
    assert (specs["q"].dtype, specs["q"].shape) == ("int16", ("batch", 2, "time"))
    assert specs["c"].shape == ("batch", 8, "(time + 1)//2")
    assert specs["y"].shape == ("2*((time + 1)//2)*batch", 4)
    assert quantir.infer_shapes(external, {"x": (3, 2, 9)})["y"].shape == (30, 4)


def test_it_needs_neither_torch_nor_mlir(external):
    code = "import sys, quantir; quantir.infer_shapes(sys.argv[1])\n"
    code += "assert not {'torch', 'torch_mlir'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code, external], check=True)


def test_the_command_prints_and_annotates(external, tmp_path, capsys):
    before, output = external.read_bytes(), tmp_path / "annotated.onnx"
    assert main(["shapes", str(external), "-o", str(output)]) == 0
    assert "Conv float32 [batch, 8, (time + 1)//2] c" in " ".join(capsys.readouterr().out.split())
    onnx.checker.check_model(output)
    annotated = onnx.load(output)
    assert [info.name for info in annotated.graph.value_info] == ["q", "d", "k", "c"]
    assert runtime(annotated)(randn(3, 2, 9))[0].shape == (30, 4)
    assert external.read_bytes() == before

    assert main(["shapes", str(external), "--json", "--shape", "x=3,2,9"]) == 0
    assert json.loads(capsys.readouterr().out)[-1] == {"name": "y", "dtype": "float32", "shape": [30, 4]}


def test_annotating_does_not_overwrite_another_data_file(external, tmp_path, capsys):
    (tmp_path / "m.data").write_bytes(b"another model's")
    assert main(["shapes", str(external), "-o", str(tmp_path / "out.onnx")]) != 0
    assert "in the way" in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.data", "model"]


def test_an_unknown_operator_needs_a_declared_type_or_leniency():
    nodes = [
        node("Neg", ["x"], ["a"]),
        node("Magic", ["a"], ["b"], domain="acme"),
        node("Flatten", ["b"], ["y"], axis=0),
    ]
    model = make_model(nodes, {"x": randn(2, 3)}, shapes={"x": ["n", 3]})
    with pytest.raises(quantir.UnsupportedError, match="Magic"):
        quantir.infer_shapes(model)
    assert list(quantir.infer_shapes(model, strict=False)) == ["x", "a"]
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("b", onnx.TensorProto.FLOAT, ["n", 5]))
    assert quantir.infer_shapes(model)["y"].shape == (1, "5*n")
    with pytest.raises(quantir.UnsupportedError, match="Magic"):
        quantir.compile(model)


def test_unnamed_sizes_are_unrelated():
    feeds = {"a": randn(2), "b": randn(2)}
    specs = quantir.infer_shapes(
        make_model([node("Concat", ["a", "b"], ["y"], axis=0)], feeds, shapes={"a": [None], "b": ["?"]})
    )
    assert specs["y"].shape == ("a_0 + b_0",)


def test_a_branch_taken_at_run_time_has_the_sizes_on_which_both_sides_agree():
    def branch(only):
        return onnx.helper.make_graph([only], "branch", [], [onnx.ValueInfoProto(name="inner")])

    then, otherwise = (
        branch(node("Concat", ["x", "x"], ["inner"], axis=1)),
        branch(node("Neg", ["x"], ["inner"])),
    )
    choice = node("If", ["flag"], ["y"], "choose", then_branch=then, else_branch=otherwise)
    model = make_model([choice], {"flag": True, "x": randn(2, 3)}, shapes={"x": ["n", 3]})
    assert quantir.infer_shapes(model)["y"].shape == ("n", "size1")
    assert "scf.if" in str(quantir.lower(model))
