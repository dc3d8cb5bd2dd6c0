"""Arm code, run under qemu, gives the bits of x86-64-v3 and of `onnx.reference`."""

import functools

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import quantir
from e2e_tests.configs import ARM_LEVELS
from e2e_tests.configs.emulated import Emulated
from quantir.frontend.huggingface.activations import BLOCK_INT8
from quantir.runtime.targets import find_target, runs_here
from test.backends.cpu.test_block_scaled import Layer, activations, linear_of, slow
from test.backends.cpu.test_contractions import codes
from test.backends.cpu.test_requantizing import SILU, model_of
from test.processes import WITH_QEMU

pytestmark = WITH_QEMU


def on_arm(model, *inputs, target="armv8"):
    compiled = quantir.compile(model, inputs or None, target=target)
    return Emulated(compiled.program, compiled.signature)


@pytest.mark.skipif(not runs_here(find_target("x86-64-v3")), reason="needs AVX2")
@pytest.mark.parametrize(
    ("target", "name", "rows"),
    [
        case if case == ("armv8-i8mm", "Q4_K", 71) else slow(*case)
        for target in ARM_LEVELS
        for name in ("Q4_0", "Q4_K", "Q6_K", "Q8_0", "NF4")
        for case in ((target, name, 1), (target, name, 71))
    ],
)
def test_a_transformers_layer_has_the_bits_of_avx2(target, name, rows):
    model, x = Layer(functools.partial(linear_of, name, BLOCK_INT8)), activations(rows, 256)
    expected = quantir.compile(model, (x,), target="x86-64-v3")(x.numpy())
    np.testing.assert_array_equal(on_arm(model, x, target=target)(x.numpy()), expected)


def test_a_table_and_a_depthwise_convolution_are_exact():
    text = SILU.format("uint8", "1, 40, 6, 6").replace("y) {", "y, int32[1, 40, 6, 6] sums) {")
    text = text.replace("}", "sums = ConvInteger <group = 40, pads = [1, 1, 1, 1]> (x, w, z, zw) }")
    scales = {"s": np.float32(0.043), "t": np.float32(0.031), "unit": np.float32(1 / 255)}
    zero_points = {"z": np.uint8(90), "zero": np.uint8(0), "zw": np.uint8(255)}
    model = model_of(text, w=codes(np.uint8, 40, 1, 3, 3), **scales, **zero_points)
    x = (np.arange(40 * 36) * 37).astype(np.uint8).reshape(1, 40, 6, 6)
    for actual, expected in zip(on_arm(model)(x), ReferenceEvaluator(model).run(None, {"x": x}), strict=True):
        np.testing.assert_array_equal(actual, expected)
