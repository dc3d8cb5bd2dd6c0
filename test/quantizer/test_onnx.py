"""ONNX in, Q/DQ ONNX out. ONNX Runtime is the reader and the oracle."""

import functools

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto, helper, numpy_helper

import quantir
from quantir.quantizer.onnx.cuts import cut
from test.quantizer.models import (
    CALIBRATED,
    LEAST_DECIBELS,
    SCHEMES,
    GraphBuilder,
    contents,
    decibels,
    onnx_cnn,
    onnx_mlp,
    options,
    run_onnx,
    samples_for,
)

MODELS = {
    "mlp": onnx_mlp,
    "cnn": lambda depth: onnx_cnn(),
    "float16": functools.partial(onnx_mlp, dtype=np.float16),
}


def save(model, folder, external=False):
    folder.mkdir()
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    onnx.save(copy, folder / "m.onnx", save_as_external_data=external, location="weights", size_threshold=0)
    return folder / "m.onnx"


def count(model, op_type):
    return sum(node.op_type == op_type for node in model.graph.node)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("name", MODELS)
def test_onnx_runtime_loads_each_scheme(name, scheme):
    model = MODELS[name](depth=1)  # ONNX Runtime's exact mode takes no weight that two nodes share.
    before, x = model.SerializeToString(), samples_for(model)
    quantized = quantir.quantize(model, **options(scheme, np.split(x, 3)))
    onnx.checker.check_model(quantized, full_check=True)
    for optimize in (True, False):
        assert LEAST_DECIBELS[scheme] < decibels(run_onnx(quantized, x, optimize), run_onnx(model, x)) < 60
    assert model.SerializeToString() == before
    if name == "mlp":
        assert quantized.ByteSize() < 0.35 * len(before)


@pytest.mark.parametrize("scheme", CALIBRATED)
@pytest.mark.parametrize(("name", "external"), [("mlp", True), ("cnn", True), ("float16", False)])
def test_the_cuts_do_not_change_a_bit(name, scheme, external, tmp_path):
    model = MODELS[name](depth=3)
    source, keywords = (
        save(model, tmp_path / "float", external),
        options(scheme, np.split(samples_for(model), 2)),
    )
    before = contents(source.parent)
    whole = quantir.quantize(source, output=tmp_path / "whole/q.onnx", **keywords)
    for budget in (1, 70_000):
        messages = []
        output = tmp_path / str(budget) / "q.onnx"
        quantir.quantize(
            source, output=output, layerwise=True, block_bytes=budget, progress=messages.append, **keywords
        )
        assert contents(output.parent) == contents(whole.parent)
        assert name == "cnn" or any("block 3 of" in message for message in messages)
    assert set(contents(whole.parent)) == ({"q.onnx", "q.onnx.data"} if external else {"q.onnx"})
    assert contents(source.parent) == before
    x = samples_for(model)
    np.testing.assert_array_equal(run_onnx(whole, x), run_onnx(quantir.quantize(model, **keywords), x))


def test_cuts_fall_between_residual_blocks_and_only_on_typed_values():
    g, x, ends = GraphBuilder(), "x", []
    w = g.weight(64, 64)
    for _ in range(4):
        x = g("Add", x, g("MatMul", g("Relu", g("MatMul", x, w)), w))
        ends.append(x)
    nodes = list(ir.from_proto(g.model([1, 64], x, [1, 64])).graph)
    sizes, names = [node.op_type == "MatMul" for node in g.nodes], {node.output[0] for node in g.nodes}
    assert [block.stop for block in cut(nodes, sizes, 3, names)] == [4, 8, 12, 16]
    assert cut(nodes, sizes, 3, {ends[2]}) == [range(12), range(12, 16)]


def test_gptq_is_closer_than_rounding():
    model = onnx_mlp()
    random = np.random.default_rng(0)
    x = (random.standard_normal((512, 8)) @ random.standard_normal((8, 64))).astype(np.float32)
    fitted, rounded = quantir.quantize(model, "int4", calibration=[x[:256]]), quantir.quantize(model, "int4")
    closeness = [decibels(run_onnx(each, x[256:]), run_onnx(model, x[256:])) for each in (fitted, rounded)]
    assert closeness[0] > closeness[1] + 3


def test_asymmetric_groups_fit_weights_that_are_off_centre():
    g = GraphBuilder()
    weights = [g.constant(g.random.random(shape, np.float32)) for shape in ((64, 5), (5, 64))]
    y = g("Add", g("MatMul", "x", weights[0]), g("Gemm", "x", weights[1], transB=1))
    model = g.model(["batch", 64], y, ["batch", 5])
    x = samples_for(model)
    results = [run_onnx(quantir.quantize(model, "int4", symmetric=each), x) for each in (False, True)]
    assert decibels(results[0], run_onnx(model, x)) > decibels(results[1], run_onnx(model, x)) + 3


def test_exclusion_by_node_or_weight_name_and_one_copy_of_a_shared_weight():
    quantized = quantir.quantize(onnx_mlp(), "int4", exclude=["/net/MatMul_0", "Gemm_*"])
    assert count(quantized, "DequantizeLinear") == 2
    assert count(quantized, "Transpose") == 0
    assert (
        count(quantir.quantize(onnx_mlp(), "int4", exclude=["w0", "w1", "net/Gemm_*"]), "DequantizeLinear")
        == 1
    )


def test_files_as_old_exporters_write_them(tmp_path):
    """Weights in Constant nodes and in float_data, initializers among the inputs, unsorted nameless nodes."""
    model = onnx_mlp(opset=11)
    model.ir_version = 3
    graph, x = model.graph, samples_for(model, 8)
    expected = run_onnx(quantir.quantize(model, "int8", calibration=x), x)
    graph.node.append(helper.make_node("Constant", [], ["w0"], value=graph.initializer.pop(0)))
    for tensor in graph.initializer:
        tensor.CopyFrom(
            helper.make_tensor(tensor.name, tensor.data_type, tensor.dims, numpy_helper.to_array(tensor))
        )
        graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    for node in graph.node:
        node.name = ""
    graph.input[0].type.tensor_type.shape.dim[0].dim_value = 4
    graph.output[0].type.tensor_type.shape.dim[0].dim_value = 4
    np.savez(tmp_path / "data.npz", x=x.astype(np.float64))
    quantized = quantir.quantize(
        save(model, tmp_path / "float"), calibration=tmp_path / "data.npz", layerwise=True, block_bytes=1
    )
    assert [value.name for value in quantized.graph.input] == ["x"]
    np.testing.assert_allclose(run_onnx(quantized, x[:4]), expected[:4], atol=1e-4)


@pytest.mark.parametrize("name", ["inline.onnx", "a:b.onnx"])
def test_weights_that_were_external_once(name, tmp_path):
    """Loading them sets `data_location`, which the file has after the data."""
    model = onnx_mlp(depth=1)
    onnx.save(onnx.load(save(model, tmp_path / "external", external=True)), tmp_path / name)
    assert quantir.quantize(tmp_path / name, "int4") == quantir.quantize(model, "int4")


def test_names_that_are_not_utf8(tmp_path):
    model = onnx_mlp(depth=1)
    x = samples_for(model, 8)
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString().replace(b"/net/", b"/n\xe9t/"))
    quantized = quantir.quantize(tmp_path / "m.onnx", calibration=x, layerwise=True, block_bytes=1)
    np.testing.assert_array_equal(run_onnx(quantized, x), run_onnx(quantir.quantize(model, calibration=x), x))
    report = quantir.compare(tmp_path / "m.onnx", quantized, x, check_compiled=False)
    assert report.layers[0].name == r"/n\xe9t/MatMul_0"


def test_control_flow_and_sequences_cross_no_cut_untyped(caplog):
    g = GraphBuilder()
    first, inner = g("MatMul", "x", g.weight(64, 64)), g.weight(64, 64)
    parts = g("SplitToSequence", first, axis=1)
    second = g("MatMul", first, g.weight(64, 64))

    def branch(op, *inputs):
        result = helper.make_tensor_value_info(op, TensorProto.FLOAT, ["batch", 64])
        return helper.make_graph([helper.make_node(op, inputs, [op])], op, [], [result])

    positive = g("Greater", g("ReduceSum", second, keepdims=0), g.constant(np.array(0, np.float32)))
    chosen = g("If", positive, then_branch=branch("MatMul", first, inner), else_branch=branch("Neg", first))
    joined = g("Add", g("MatMul", chosen, g.weight(64, 64)), g("ConcatFromSequence", parts, axis=1))
    model = g.model(["batch", 64], g("MatMul", joined, g.weight(64, 64)), ["batch", 64])
    x = samples_for(model, 8)
    whole = quantir.quantize(model, calibration=x)
    assert quantir.quantize(model, calibration=x, layerwise=True, block_bytes=1) == whole
    assert decibels(run_onnx(whole, x[:1]), run_onnx(model, x[:1])) > 30
    assert "control-flow" in caplog.text


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        (
            {"calibration": np.ones((4, 63), np.float32)},
            r"\[1, 63\] for `x`, which takes float32\['batch', 64\]",
        ),
        ({"calibration": {"y": np.ones((4, 64))}}, r"inputs are \['x'\]"),
        ({"calibration": {"x": np.ones((4, 64)), "y": np.ones(3)}}, "differ in their number"),
        ({"calibration": [{}]}, "lacks the model's inputs"),
        ({"scheme": "int4", "exclude": "MatMul0"}, "closest names are `/net/MatMul_0`"),
        ({"scheme": "int4", "head": "int8"}, "names no head"),
        ({"scheme": "int4", "output": "folder"}, "is an .onnx file"),
    ],
)
def test_bad_requests_are_explained(keywords, message):
    with pytest.raises(quantir.Error, match=message):
        quantir.quantize(onnx_mlp(), **keywords)


def test_malformed_nodes_are_refused():
    g = GraphBuilder()
    model = g.model([1, 64], g("Gemm", "x", g.weight(64, 64), transB=1.0), [1, 64])
    with pytest.raises(quantir.InvalidModelError, match="'transB' has the wrong type"):
        quantir.quantize(model, "int4")
    model = onnx_mlp(depth=1)
    del next(node for node in model.graph.node if node.op_type == "Relu").input[:]
    with pytest.raises(quantir.InvalidModelError, match="Relu"):
        quantir.quantize(model, calibration=samples_for(model, 2), layerwise=True)


def test_a_transpose_that_states_its_order_is_looked_through():
    g = GraphBuilder()
    y = g("MatMul", "x", g("Transpose", g.weight(32, 64), perm=[1, 0]))
    assert count(quantir.quantize(g.model([1, 64], y, [1, 32]), "int4"), "Transpose") == 0


def test_damaged_files_are_refused(tmp_path):
    source = save(onnx_mlp(), tmp_path / "external", external=True)
    weights = source.with_name("weights")
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(quantir.InvalidModelError, match="cut off"):
        quantir.quantize(source, "int4")
    weights.unlink()
    with pytest.raises(quantir.InvalidModelError, match="missing"):
        quantir.quantize(source, "int4")
    data = onnx_mlp().SerializeToString()
    for damaged in (b"", b"Not a model.", data[:50], data[: len(data) // 2], data[:-6], b"\xff" * 20):
        source.write_bytes(damaged)
        with pytest.raises(quantir.InvalidModelError, match=r"m\.onnx"):
            quantir.quantize(source, "int4")
    with pytest.raises(quantir.InvalidModelError, match="does not exist"):
        quantir.quantize(tmp_path / "absent.onnx", "int4")
    with pytest.raises(quantir.UsageError, match="quantized already"):
        quantir.quantize(quantir.quantize(onnx_mlp(), "int4"), "int4")
