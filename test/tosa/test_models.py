"""Whole models from each importer, in TOSA and with linalg's named quantized ops."""

import numpy as np
import onnx
import pytest
import torch

import quantir
from e2e_tests.compare import compare
from e2e_tests.configs import CONFIGS
from e2e_tests.framework import WHOLE_MODEL
from e2e_tests.tosa_tools import in_iree, in_reference_model
from quantir.ir.traversal import op_names
from test.frontend.tflite import networks
from test.frontend.tflite.cases import CASES as OPS
from test.frontend.tflite.cases import add_case
from test.frontend.tflite.writer import Graph, litert
from test.tosa.tools import assert_same_bits, flat, floats_between_integer_layers, run_everywhere

CASES = {case.name: case for case in CONFIGS["cpu"].cases()}


def example_of(name):
    torch.manual_seed(0)
    return CASES[name].example()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def cases_of(*families):
    return [name for name, case in CASES.items() if case.family in families]


@pytest.mark.parametrize(
    "name",
    [
        "bert",
        "ort_qdq",
        "paddle_mobilenet",
        *map(
            slow,
            [
                "resnet",
                "mobilenet_v2",
                "vision_transformer",
                "whisper_encoder",
                "paddle_resnet",
                "paddle_ernie",
            ],
        ),
    ],
)
def test_a_model_is_integer_only_and_as_accurate_as_its_simulation(name):
    example = example_of(name)
    results, module = run_everywhere(example.model, example.args, (in_reference_model, in_iree))
    assert floats_between_integer_layers(module) == []
    with torch.no_grad():
        simulated, exact = (
            each(*example.args) for each in (example.reference or example.model, example.float_model)
        )
    compare(results, simulated, WHOLE_MODEL, unquantized=exact, flat=True)


@pytest.mark.parametrize("name", [*cases_of("convolution"), slow("pt2e_convolutions_2d")])
def test_each_kind_of_convolution_has_the_same_bits(name):
    example = example_of(name)
    run_everywhere(example.model, example.args)


def test_a_float_input_is_quantized_exactly_as_onnx_does():
    """TOSA has no division, and a product with the reciprocal gives other codes near ties."""
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        m (float[765] x) => (uint8[765] y) <float s = {0.0137}, uint8 z = {101}>
        { y = QuantizeLinear(x, s, z) }""")
    ties = (np.arange(255, dtype=np.float32) - 100.5) * np.float32(0.0137)
    x = np.concatenate([ties, np.nextafter(ties, np.float32(9)), np.nextafter(ties, np.float32(-9))])
    (expected,) = onnx.reference.ReferenceEvaluator(model).run(None, {"x": x})
    assert (np.rint(x * (1 / np.float32(0.0137))) + 101 != expected).any()
    assert_same_bits(run_everywhere(model, (x,))[0], [expected])


@pytest.mark.parametrize(
    ("network", "dtype"),
    [
        ("mobilenet_v3", "int8"),
        ("mobilenet_v1", "uint8"),
        *(slow(name, "int8") for name in ("mobilenet_v1", "efficientnet_lite", "ds_cnn", "micro_speech")),
    ],
)
def test_a_tflite_network_keeps_litert_s_bits(tmp_path, network, dtype):
    g = Graph(dtype)
    path = g.save(tmp_path, *getattr(networks, network)(g))
    results, _ = run_everywhere(path, g.arrays, (in_reference_model, in_iree))
    assert_same_bits(results, litert(path)(*g.arrays))


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_tflite_s_ops_keep_litert_s_bits(tmp_path, dtype):
    g = Graph(dtype, seed=3)
    for name in OPS:
        if dtype in OPS[name][1] and name != "top_k":
            add_case(g, name)
    path = g.save(tmp_path)
    module = quantir.lower(path, g.arrays, to="tosa")
    assert_same_bits(in_reference_model(module, g.arrays), litert(path)(*g.arrays))


@pytest.mark.parametrize(
    ("name", "ops"),
    [
        ("ort_qdq", {"conv_2d_nhwc_fhwc_q", "depthwise_conv_2d_nhwc_hwc_q", "quantized_matmul"}),
        ("paddle_attention", {"quantized_matmul", "quantized_batch_matmul"}),
    ],
)
def test_named_linalg_has_no_integer_generic_contraction_and_the_same_bits(name, ops):
    example = example_of(name)
    module = quantir.lower(example.model, example.args, to="named-linalg")
    assert {f"linalg.{each}" for each in ops} <= op_names(module)
    usual, named = quantir.compile(example.model, example.args), quantir.compile(module)
    assert str(module).count("quantir.contraction") == sum(not row.integer for row in usual.report())
    assert [row.integer for row in named.report()] == [row.integer for row in usual.report()]
    assert_same_bits(named(*flat(example.args)), flat(usual(*example.args)))
