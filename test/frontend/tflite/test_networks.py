"""Whole networks against LiteRT's reference kernels."""

import numpy as np
import pytest

import quantir
from test.frontend.tflite import networks
from test.frontend.tflite.writer import RELU, SAME, VALID, Graph, assert_same, check, litert

NETWORKS = ["mobilenet_v1", "efficientnet_lite", "mobilenet_v3", "ssd", "ds_cnn", "micro_speech"]
KINDS = ["int8", "uint8", "int16", "float32", "float32 float16", "float32 int8"]
"""The dtype of the activations, and that of the weights where it does not follow."""
QUICK = dict(zip(NETWORKS, ["uint8", "float32 int8", "int8", "int8", "int16", "int8"], strict=True))


@pytest.mark.parametrize(
    ("network", "kind"),
    [
        pytest.param(network, kind, marks=[] if QUICK[network] == kind else pytest.mark.slow)
        for network in NETWORKS
        for kind in KINDS
    ],
)
def test_a_network_gives_what_litert_does(tmp_path, network, kind):
    dtype, *form = kind.split()
    g = Graph(dtype)
    compiled = check(g, tmp_path, *getattr(networks, network)(g, *form))
    assert {row.integer for row in compiled.report()} == {"int" in kind}
    assert np.unique(compiled(*g.arrays)[0]).size > 3


def test_convolutions_run_on_integers(tmp_path):
    g = Graph()
    x = g.input([1, 16, 16, 3])
    options = {"padding": SAME, "strideH": 2, "strideW": 2, "fusedActivationFunction": RELU}
    hidden = g.op("CONV_2D", [x, *g.weights(x, [8, 3, 3, 3])], options)
    options = {"padding": VALID, "strideH": 1, "strideW": 1, "depthMultiplier": 1}
    y = g.op("DEPTHWISE_CONV_2D", [hidden, *g.weights(hidden, [1, 3, 3, 8], axis=3)], options)
    compiled = check(g, tmp_path, hidden, y)
    assert [row.integer for row in compiled.report()] == [True, True]


def test_a_network_runs_on_triton(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    g = Graph()
    compiled = check(g, tmp_path, *networks.mobilenet_v3(g, shape=(1, 6, 6, 3)), backend="triton")
    assert all(row.integer for row in compiled.report())


@pytest.mark.parametrize("kind", ["int8", pytest.param("float32 int8", marks=pytest.mark.slow)])
def test_sizes_of_minus_one_in_the_signature_are_dynamic(tmp_path, kind):
    dtype, *form = kind.split()
    g = Graph(dtype)
    net = networks.Layers(g, *form or [None])
    x = net.conv(g.input([-1, -1, -1, 3], name="image"), 8, (3, 3), 2)
    sizes = g.op(
        "SLICE", [g.op("SHAPE", [g.inputs[0]], {"outType": 2}, dtype="int32"), [1], [2]], dtype="int32"
    )
    path = g.save(tmp_path, g.move("RESIZE_BILINEAR", [x, sizes]), *net.classify(net.pooled(x), 8))
    compiled = quantir.compile(path)
    assert compiled.signature.inputs[0].shape == ("image_0", "image_1", "image_2", 3)
    for shape in [(1, 7, 8, 3), (3, 10, 5, 3)]:
        image = g.random(shape, dtype)
        assert_same(compiled, compiled(image), litert(path)(image))


@pytest.mark.parametrize(
    "options",
    [
        {"use_regular_nms": True, "detections_per_class": 4, "max_detections": 20},
        pytest.param({"max_classes_per_detection": 2, "max_detections": 70}, marks=pytest.mark.slow),
        pytest.param({"num_classes": 4, "nms_score_threshold": 3.0}, marks=pytest.mark.slow),
        pytest.param({"use_regular_nms": True, "nms_score_threshold": 99.0}, marks=pytest.mark.slow),
    ],
)
def test_detections_are_litert_s_and_then_zeros(tmp_path, options):
    g = Graph("float32")
    path = g.save(
        tmp_path, *networks.post_process(g, g.input([1, 60, 6]), g.input([1, 60, 4]), 60, **options)
    )
    (*results, count), (*expected, wanted) = (run(*g.arrays) for run in (quantir.compile(path), litert(path)))
    assert count == wanted
    rows = int(count[0]) * options.get("max_classes_per_detection", 1)
    for result, reference in zip(results, expected, strict=True):  # LiteRT may not write the other rows.
        assert result.shape == reference.shape
        np.testing.assert_array_equal(result[:, :rows], reference[:, :rows], strict=True)
        assert not result[:, rows:].any()
