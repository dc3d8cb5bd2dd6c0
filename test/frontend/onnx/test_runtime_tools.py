"""The models that ONNX Runtime's optimizer and quantizers save."""

import functools
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization

import quantir
from e2e_tests.onnx_builders import DQ, Q, f32, i8, ints, make_model, node, randn, reference, runtime, u8, use
from test.frontend.onnx.oracles import assert_gives, assert_like, float_contractions


def optimized(model, folder):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "optimized.onnx"), 3
    onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return onnx.load(options.optimized_model_filepath)


def test_channels_last_max_pool_ignores_its_padding():
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1], "domain": "com.microsoft"}
    assert_like(
        runtime,
        use("NhwcMaxPool", ints(i8, 1, 7, 7, 4, hi=20), **window),
        use("NhwcMaxPool", ints(u8, 2, 8, 6, 3), ceil_mode=1, **window),
        use("NhwcMaxPool", ints(u8, 1, 9, 2), kernel_shape=[2], dilations=[2], domain="com.microsoft"),
    )


def test_channels_last_convolutions():
    x, weight, residual = randn(1, 3, 5, 5), randn(4, 3, 2, 2, seed=1), randn(1, 4, 4, 4, seed=2)
    (y,) = reference(make_model([node("Conv", ["x", "w"], ["y"])], {"x": x}, w=weight))(x)
    x, last, y = (np.moveaxis(each, 1, -1).copy() for each in (x, weight, y))
    fused = use("NhwcFusedConv", x, weight, None, residual, activation="Relu", domain="com.microsoft")
    plain = use("NhwcConv", x, last, domain="com.microsoft")
    assert_gives([(plain, y), (fused, (y + residual).clip(0))], atol=1e-5)


def test_an_int8_network_with_integer_and_float_pools(tmp_path):
    x = randn(1, 3, 8, 8)
    nodes = [
        *(Q("x", "xq"), DQ("xq", "xr"), DQ("w", "wr", "w")),
        node("Conv", ["xr", "wr"], ["c"], pads=[1] * 4),
        *(Q("c", "cq"), DQ("cq", "cr")),
        node("MaxPool", ["cr"], ["p"], kernel_shape=[2, 2]),
        *(Q("p", "pq"), DQ("pq", "pr")),
        node("Tanh", ["pr"], ["t"]),
        node("AveragePool", ["t"], ["a"], kernel_shape=[3, 3], pads=[1] * 4),
        node("MaxPool", ["a"], ["m"], kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1),
        node("Resize", ["m", "", "twice"], ["y"], mode="linear"),
        node("GlobalMaxPool", ["m"], ["top"]),
    ]
    constants = {"s": f32(2**-4), "z": u8(120), "sw": f32(2**-7), "zw": i8(0), "twice": f32([1, 1, 2, 2])}
    model = make_model(nodes, {"x": x}, ["y", "top"], w=ints(i8, 16, 3, 3, 3, lo=-60, hi=60), **constants)
    saved = optimized(model, tmp_path)
    assert "NhwcMaxPool" in [each.op_type for each in saved.graph.node]
    compiled = quantir.compile(saved)
    for ours, theirs in zip(compiled(x), runtime(model)(x), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5, strict=True)
    assert not float_contractions(compiled)


@pytest.mark.parametrize(
    "nodes",
    [
        [node("Conv", ["x", "w"], ["y"])],
        [
            node("GlobalAveragePool", ["x"], ["a"]),
            node("MaxPool", ["x"], ["b"], kernel_shape=[2, 2]),
            node("Add", ["a", "b"], ["y"]),
        ],
    ],
)
def test_what_depends_on_the_width_of_a_block_of_channels_is_refused(nodes, tmp_path):
    saved = optimized(make_model(nodes, {"x": randn(1, 16, 5, 5)}, w=randn(16, 16, 1, 1)), tmp_path)
    if not any(each.domain == "com.microsoft.nchwc" for each in saved.graph.node):
        pytest.skip("ONNX Runtime has no blocked layout for this CPU")
    with pytest.raises(quantir.UnsupportedError, match="ORT_ENABLE_EXTENDED"):
        quantir.compile(saved)


def save(nodes, x, rank, path, shape=None, **constants):
    model = make_model(nodes, {"x": x}, shapes={"x": shape or x.shape}, **constants)
    model.graph.output[0].CopyFrom(
        onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [None] * rank)
    )
    onnx.save(model, path)
    return path


@pytest.mark.slow
def test_a_dynamically_quantized_lstm_takes_any_number_of_steps(tmp_path):
    weights = {"w": randn(1, 64, 8) / 3, "r": randn(1, 64, 16) / 3, "b": randn(1, 128) / 3}
    lstm, path = node("LSTM", ["x", *weights], ["y"], hidden_size=16), tmp_path / "int8.onnx"
    source = save([lstm], randn(1, 2, 8), 4, tmp_path / "float.onnx", ["steps", 2, 8], **weights)
    quantization.quantize_dynamic(source, path, reduce_range=True)
    compiled = quantir.compile(path)
    for x in (randn(3, 2, 8), randn(7, 2, 8)):
        np.testing.assert_allclose(compiled(x)[0], runtime(onnx.load(path))(x)[0], rtol=0, atol=1e-4)
    assert not float_contractions(compiled)


@pytest.mark.slow
def test_float8_qoperators_give_what_their_qdq_form_gives(tmp_path):
    """ONNX Runtime writes both forms, and runs only the second."""
    x, fp8 = randn(5, 32), quantization.QuantType.QFLOAT8E4M3FN
    nodes = [node("Gemm", ["x", "w", "b"], ["h"], transB=1), node("MatMul", ["h", "v"], ["y"])]
    source = save(nodes, x, 2, tmp_path / "float.onnx", w=randn(16, 32, seed=1), b=randn(16), v=randn(16, 8))
    for form in quantization.QuantFormat:
        reader = SimpleNamespace(get_next=functools.partial(next, iter([{"x": x}]), None))
        options = {"activation_type": fp8, "weight_type": fp8, "quant_format": form}
        method = quantization.CalibrationMethod.Distribution
        quantization.quantize_static(source, tmp_path / form.name, reader, calibrate_method=method, **options)
    (y,) = quantir.compile(onnx.load(tmp_path / "QOperator"))(x)
    np.testing.assert_array_equal(y, runtime(onnx.load(tmp_path / "QDQ"))(x)[0], strict=True)
