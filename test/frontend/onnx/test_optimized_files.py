"""The models that ONNX Runtime saves once it has optimized them."""

import numpy as np
import onnx
import onnxruntime
import pytest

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
