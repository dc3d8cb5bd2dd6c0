"""The kernels that sum in 16 bits where the activations allow it, against NumPy's integers."""

import re

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import quantir
from quantir.api.lowering import emit
from quantir.backends.cpu import CpuOptions, emit_assembly
from quantir.backends.cpu.contractions import guarded
from quantir.runtime.targets import find_target, runs_here
from test.backends.cpu.harness import Built, parse
from test.backends.cpu.test_contractions import MATMUL, codes, contraction, product, trained
from test.backends.cpu.test_requantizing import model_of

TARGETS = ["x86-64-v3", "x86-64-v4"]
KINDS = {"guarded": 0, "centered": 128}


@pytest.fixture
def any_input_qualifies(monkeypatch):
    """So that a test can hand the kernel any codes."""
    monkeypatch.setattr(guarded, "_comes_from_a_sum", lambda *_: True)


def build(a, b, target, zero_points=(0, 0), dynamic=((), (), ())):
    return Built(contraction(a, b, product(a, b), MATMUL, zero_points, dynamic), [b], target)


def kind_of(built):
    return built.program.contractions[-1].kernel.split()[0].split("-")[-1]


def around(zero_point, scale, *shape):
    values = np.random.default_rng(scale).laplace(zero_point, scale, shape)
    return values.clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("kind", "zero_point"), [("guarded", 5), ("centered", 40), ("centered", 233)])
@pytest.mark.parametrize(
    ("m", "n", "k", "weights"),
    [(1, 96, 32, "full"), (31, 150, 144, "trained"), (9, 100, 272, "seven bits"), (70, 300, 512, "unsigned")],
)
def test_any_mix_of_narrow_plain_and_wide_steps(
    any_input_qualifies, target, kind, zero_point, m, n, k, weights
):
    b = {
        "full": codes(np.int8, k, n),
        "trained": trained(k, n),
        "seven bits": codes(np.int8, k, n, low=-64, high=63),
        "unsigned": codes(np.uint8, k, n),
    }[weights]
    built = build(around(zero_point, 1, m, k), b, target, (zero_point, 3))
    assert kind_of(built) == kind
    extremes = [np.full((m, k), code, np.uint8) for code in (0, 255)]
    for a in [*(around(zero_point, scale, m, k) for scale in (0, 8, 20, 50, 200)), *extremes]:
        np.testing.assert_array_equal(built(a), product(a, b, (zero_point, 3)))


@pytest.mark.parametrize("k", [48, 256], ids=["single runs", "double runs"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "pattern",
    [[1], [1, -1], [0] * 6 + [1, 1] + [0] * 8, np.arange(1, 17) / 16, [0.14], [1] * 16 + [-1] * 16],
    ids=["even", "alternating", "one pair", "ramp", "small", "halves"],
)
def test_activations_parallel_to_the_weights_round_the_limit(any_input_qualifies, k, kind, pattern):
    """There the sum reaches the product of the norms. One row at a time has the pattern, at every size."""
    direction, zero_point = np.resize(pattern, k), KINDS[kind]
    a = np.empty((7, k), np.uint8)
    b = (direction[:, None] * np.tile([127, -128], 48)).clip(-128, 127).astype(np.int8)
    built = build(a, b, "x86-64-v3", (zero_point, 0))
    assert kind_of(built) == kind
    for size in range(-128, 256):
        a[:] = zero_point
        a[size % 7] = (direction / direction.max() * size + zero_point).clip(0, 255)
        np.testing.assert_array_equal(built(a), product(a, b, (zero_point, 0)))


@pytest.mark.parametrize("zero_point", [30, 128, 255])
def test_a_lone_code_at_any_distance_from_the_zero_point(any_input_qualifies, zero_point):
    """Those that are further than 127 wrap in their byte."""
    a, b = np.empty((3, 32), np.uint8), codes(np.int8, 32, 96)
    built = build(a, b, "x86-64-v3", (zero_point, 0))
    assert kind_of(built) == "centered"
    for code in range(256):
        a[:] = zero_point
        a[code % 3, code % 32] = code
        np.testing.assert_array_equal(built(a), product(a, b, (zero_point, 0)))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("k", [48, 272, 288, 512])
def test_a_tile_is_uncentered_at_any_share_of_wide_steps(any_input_qualifies, target, k):
    """Tiles of small codes lie between the others, so that each must follow its own flag."""
    b = trained(k, 100)
    built = build(around(0, 1, 27, k), b, target, (77, 0))
    assert kind_of(built) == "centered"
    for large in range(0, k + 1, 8):
        a = around(77, 3, 27, k)
        a[::13, k - large :] = codes(np.uint8, 3, large, low=200)
        np.testing.assert_array_equal(built(a), product(a, b, (77, 0)))


@pytest.mark.parametrize("kind", KINDS)
def test_dynamic_rows_read_the_same_weights(any_input_qualifies, kind):
    b, zero_points = codes(np.int8, 64, 100), (KINDS[kind], 0)
    built = build(around(0, 1, 2, 64), b, "x86-64-v3", zero_points, dynamic=[(0,), (), (0,)])
    assert kind_of(built) == kind
    alone = build(around(0, 1, 1, 64), b, "x86-64-v3", zero_points)
    np.testing.assert_array_equal(built.program.weights, alone.program.weights)
    for rows in (0, 1, 7, 64, 1001):
        a = around(KINDS[kind], 30, rows, 64)
        np.testing.assert_array_equal(built(a), product(a, b, zero_points))


def compile_node(op, x, weight, zero_point, **attributes):
    """The zero point is an input."""
    inputs = [
        onnx.helper.make_tensor_value_info(
            name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
        )
        for name, array in (("x", x), ("z", zero_point))
    ]
    output = onnx.helper.make_tensor_value_info("y", onnx.TensorProto.INT32, [None] * x.ndim)
    node = onnx.helper.make_node(op, ["x", "w", "z"], ["y"], **attributes)
    graph = onnx.helper.make_graph([node], "g", inputs, [output], [onnx.numpy_helper.from_array(weight, "w")])
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 21)])
    compiled = quantir.compile(model, target="x86-64-v3", cache=False)
    assert kind_of(compiled) == "centered"
    return model, compiled


@pytest.mark.skipif(not runs_here(find_target("x86-64-v3")), reason="needs AVX2")
class TestZeroPointsAtRunTime:
    @pytest.mark.parametrize("dtype", [np.uint8, np.int8])
    def test_one_for_each_row(self, any_input_qualifies, dtype):
        z, b = codes(dtype, 23), trained(80, 112)
        noise = np.random.default_rng(0).laplace(0, 12, (23, 80))
        a = (z[:, None] + noise).clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
        _, compiled = compile_node("MatMulInteger", a, b, z)
        np.testing.assert_array_equal(compiled(a, z)[0], product(a, b, (z[:, None], 0)))

    @pytest.mark.parametrize("channels", [16, 48, 64])
    def test_a_padded_window(self, any_input_qualifies, channels):
        w, shape = trained(channels, 3, 3, 96).transpose(3, 0, 1, 2), (2, channels, 9, 8)
        model, compiled = compile_node(
            "ConvInteger", around(0, 1, *shape), w, np.array(0, np.uint8), pads=[1] * 4, strides=[2, 2]
        )
        for zero_point, scale in ((0, 10), (100, 15), (250, 60)):
            feeds = {"x": around(zero_point, scale, *shape), "z": np.array(zero_point, np.uint8)}
            np.testing.assert_array_equal(compiled(**feeds)[0], ReferenceEvaluator(model).run(None, feeds)[0])


@pytest.mark.parametrize(
    ("n", "k", "zero_point", "largest"),
    [(40, 64, 0, 127), (64, 72, 0, 127), (64, 64, 128, 127), (96, 16, 128, 127), (96, 64, 0, 7)],
)
def test_near_misses_use_another_kernel(any_input_qualifies, n, k, zero_point, largest):
    b = codes(np.int8, k, n, low=-largest, high=largest)
    assert kind_of(build(around(0, 8, 8, k), b, "x86-64-v3", (zero_point, 0))) not in KINDS


def test_a_models_input_is_not_expected_to_lie_near_its_zero_point():
    assert kind_of(build(around(0, 8, 8, 64), codes(np.int8, 64, 96), "x86-64-v3", (128, 0))) not in KINDS


@pytest.mark.parametrize(("target", "register"), [("x86-64-v3", "ymm"), ("x86-64-v4", "zmm")])
def test_assembly_adds_in_16_bits(target, register):
    a, b = around(0, 8, 24, 256), codes(np.int8, 256, 64)
    assembly = emit_assembly(*parse(contraction(a, b, product(a, b), MATMUL), [b]), CpuOptions(target))
    blocks = [block for block in assembly.split("\n.LBB") if re.search(rf"vpmaddubsw\t.*%{register}", block)]
    assert {block.count("vpmaddubsw") // block.count("vpmaddwd") for block in blocks} == {1, 4, 8}


def test_layers_of_one_depth_share_the_guarded_code():
    text = """(uint8[30, 64] x) => (int32[30, 64] y, int32[30, 128] z) {
        y = MatMulInteger(x, v)
        z = MatMulInteger(x, w)
    }"""
    model = model_of(text, v=codes(np.int8, 64, 64), w=codes(np.int8, 64, 128))
    functions = emit(model, target="x86-64-v3").split(".Lfunc_end")
    assert sum("callq\tkernel" in each for each in functions) == 2
    assert sum("vpmaddubsw" in each for each in functions) == 1
