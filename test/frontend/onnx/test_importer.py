"""The form of the imported IR, and the ways to call and extend the importer."""

import numpy as np
import onnx
import pytest
from onnx import helper

import quantir
from e2e_tests.cases import onnx_shapes
from e2e_tests.onnx_builders import DQ, f32, i8, i64, ints, make_model, node, randn, reference
from quantir.frontend.onnx import import_onnx
from quantir.ir.locations import node_name
from quantir.ir.traversal import name_of, walk


def op_names(module):
    return {name_of(op) for op in walk(module)}


def test_a_shape_chain_leaves_only_reshapes():
    model = onnx_shapes.onnx_reshape_by_shape_chain.example().model
    del model.graph.output[1:]
    names = op_names(quantir.lower(model))
    assert {"tensor.expand_shape", "tensor.collapse_shape"} <= names
    assert not names & {"tensor.reshape", "tensor.extract", "tensor.from_elements", "arith.select"}


@pytest.mark.parametrize(
    ("case", "at_run_time"),
    [
        (onnx_shapes.onnx_position_table_slice, False),
        (onnx_shapes.onnx_expand_as_torch_exports_it, False),
        (onnx_shapes.onnx_unrelated_symbols_broadcast, True),
    ],
)
def test_broadcasting_waits_for_run_time_only_where_it_must(case, at_run_time):
    assert ("quantir.gather" in op_names(import_onnx(case.example().model).module)) == at_run_time


def test_an_op_is_located_at_its_nodes_name():
    model = make_model([node("CumSum", ["x", "axis"], ["y"], 'sum "1"')], {"x": randn(2, 3)}, axis=i64(1))
    module = import_onnx(model).module
    assert [node_name(op.location) for op in walk(module, "quantir.scan")] == ['sum "1"']


def test_an_example_fixes_a_symbol_in_every_input_that_has_it():
    feeds, shapes = {"a": randn(2, 3), "b": randn(2, 3)}, {"a": ["n", 3], "b": ["n", "m"]}
    model = make_model([node("Concat", ["a", "b"], ["y"], axis=1)], feeds, shapes=shapes)
    assert [spec.shape for spec in import_onnx(model).signature.inputs] == [("n", 3), ("n", "m")]
    assert [spec.shape for spec in import_onnx(model, [randn(5, 3)]).signature.inputs] == [(5, 3), (5, "m")]
    with pytest.raises(quantir.InputError, match="'b'"):
        import_onnx(model, [randn(5, 3), randn(4, 3)])


def test_external_data_compiles_from_any_folder_and_the_model_is_left_alone(tmp_path):
    model = make_model(
        [DQ("w", "k"), node("MatMul", ["x", "k"], ["y"])],
        {"x": randn(2, 40)},
        w=ints(i8, 40, 40),
        s=f32(0.25),
        z=i8(1),
    )
    x, before = ints(i8, 2, 40).astype(f32), model.SerializeToString()
    expected = reference(model)(x)[0]
    np.testing.assert_array_equal(quantir.compile(model)(x)[0], expected)
    assert model.SerializeToString() == before
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    np.testing.assert_array_equal(quantir.compile(tmp_path / "m.onnx")(x=x)[0], expected)


def test_functions_are_inlined_with_their_attributes():
    leaky = node("LeakyRelu", ["a"], ["b"])
    leaky.attribute.append(
        helper.make_attribute_ref("alpha", onnx.AttributeProto.FLOAT, ref_attr_name="slope")
    )
    calls = [
        node("Leak", ["x"], ["y"], domain="local", slope=0.5),
        node("Leak", ["x"], ["z"], domain="local"),
    ]
    model = make_model(calls, {"x": f32([-8, 8])}, ("y", "z"))
    default = [helper.make_attribute("slope", 0.25)]
    model.functions.append(
        helper.make_function(
            "local", "Leak", ["a"], ["b"], [leaky], model.opset_import, attribute_protos=default
        )
    )
    np.testing.assert_array_equal(quantir.compile(model)(f32([-8, 8])), [[-4, 8], [-2, 8]])
    model.graph.node[1].attribute.append(helper.make_attribute("alpha", 0.5))
    with pytest.raises(quantir.InvalidModelError, match="its function has no attribute 'alpha'"):
        import_onnx(model)


@pytest.mark.parametrize(
    ("inputs", "outputs", "attributes", "cause"),
    [
        (["x"], ["y"], {"by": 2.0}, "its attribute 'by' is not supported"),
        (["x", "", "x"], ["y"], {}, "its input 2 is not supported"),
        (["x"], ["y", "carry"], {}, "its output 1 is not supported"),
    ],
)
def test_what_a_translation_leaves_out_is_refused(inputs, outputs, attributes, cause):
    model = make_model([node("Flip", inputs, outputs, "n", domain="acme", **attributes)], {"x": randn(3)})
    with pytest.raises(quantir.UnsupportedError, match=f"`n` .Flip.: {cause}"):
        import_onnx(model, operators={("acme", "Flip"): lambda g, call: g.op("Neg", call[0])})


def test_a_private_domain_can_bring_its_own_operators():
    model = make_model([node("Shift", ["x"], ["y"], domain="acme", by=2.0)], {"x": randn(3)})
    operators = {("acme", "Shift"): lambda g, call: g.op("Add", call[0], call.need("by"))}
    assert 'function = "add"' in str(import_onnx(model, operators=operators).module)
