"""The shortcuts at the end of a quantized kernel, against NumPy and `onnx.reference`."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import quantir
from quantir.api.lowering import emit
from quantir.runtime.cpu import CpuExecutable, Guard
from quantir.runtime.targets import find_target, runs_here

TARGETS = [
    name for name in ("portable", "x86-64-v2", "x86-64-v3", "x86-64-v4") if runs_here(find_target(name))
]
HAS_FMA = runs_here(find_target("x86-64-v3"))


def model_of(text, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {text}')
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.array(x), name) for name, x in constants.items()
    )
    return model


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_multiplying_gives_the_codes_of_dividing(dtype):
    """On the 33 floats round every step, and for a scale of all ones, where no proof is found."""
    scales = np.float32([0.1, 3, 0.25, 1e-12, 1 - 2**-24, *np.random.default_rng(0).lognormal(-4, 2, 15)])
    name, zero_point = np.dtype(dtype).name, dtype(7)
    inputs, outputs = (
        ", ".join(f"{kind}{n}" for n in range(len(scales))) for kind in ("float[m] x", f"{name}[m] y")
    )
    nodes = " ".join(f"y{n} = QuantizeLinear(x{n}, s{n}, z)" for n in range(len(scales)))
    model = model_of(
        f"({inputs}) => ({outputs}) {{ {nodes} }}", z=zero_point, **{f"s{n}": s for n, s in enumerate(scales)}
    )
    assert not HAS_FMA or emit(model, form="loops").count("divf") == 1
    steps = ((np.arange(-300, 300) + 0.5) * scales[:, None]).astype(np.float32)
    near = (steps.view(np.int32)[..., None] + np.arange(-16, 17, dtype=np.int32)).view(np.float32)
    ends = np.float32([0, -0.0, 1e-45, 3e38, -3e38, np.inf, -np.inf])
    xs = [np.concatenate([x.reshape(-1), ends]) for x in near]
    for x, scale, codes in zip(xs, scales, quantir.compile(model, cache=False)(*xs), strict=True):
        with np.errstate(over="ignore"):
            expected = (np.rint(x / scale) + zero_point).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
        np.testing.assert_array_equal(codes, expected)


@pytest.mark.parametrize("scale", [1e-3, 1e3, 1e38])
def test_a_sum_that_is_scaled_past_32_bits_still_saturates(scale):
    text = """(int32[64] x) => (uint8[64] y) {
        cast = Cast <to = 1> (x)
        scaled = Mul(cast, s)
        y = QuantizeLinear(scaled, half, z)
    }"""
    model = model_of(text, s=np.float32(scale), half=np.float32(0.5), z=np.uint8(3))
    x = np.int32([2**31 - 1, -(2**31), 0, 1] * 16)
    expected = (np.rint(x * scale * 2) + 3).clip(0, 255)
    np.testing.assert_array_equal(quantir.compile(model, cache=False)(x)[0], expected)


SILU = """({0}[{1}] x) => ({0}[{1}] y) {{
    real = DequantizeLinear(x, s, z)
    sigmoid = Sigmoid(real)
    codes = QuantizeLinear(sigmoid, unit, zero)
    gate = DequantizeLinear(codes, unit, zero)
    silu = Mul(real, gate)
    y = QuantizeLinear(silu, t, z)
}}"""


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("dtype", "length"), [(np.uint8, 256 + 16), (np.int8, 256 + 7), (np.uint8, "n")])
def test_a_function_of_one_byte_is_a_table(target, dtype, length):
    scales = {"s": np.float32(0.043), "t": np.float32(0.031), "unit": np.float32(1 / 255)}
    model = model_of(SILU.format(np.dtype(dtype).name, length), z=dtype(90), zero=np.uint8(0), **scales)
    assert emit(model, form="loops", target=target).count("look_up") == 1
    x = (np.arange(301 if length == "n" else length) * 37).astype(dtype)
    (actual,) = quantir.compile(model, target=target, cache=False)(x)
    np.testing.assert_array_equal(actual, ReferenceEvaluator(model).run(None, {"x": x})[0])


def test_a_function_of_two_bytes_is_not():
    text = SILU.format("uint8", 64).replace("x) =>", "x, uint8 z) =>")
    scales = dict.fromkeys(("s", "t", "unit"), np.float32(0.04))
    assert "look_up" not in emit(model_of(text, zero=np.uint8(0), **scales), form="loops")


@pytest.mark.parametrize("length", [2**21, 2**21 + 5])
@pytest.mark.parametrize("guard", [Guard.BEFORE, Guard.AFTER])
def test_a_large_result_is_streamed_at_any_alignment(length, guard):
    """A guard page after it leaves the start of an odd length unaligned."""
    text = f"""(float[{length}] x) => (float[{length}] y) {{
        codes = QuantizeLinear(x, s, z)
        y = DequantizeLinear(codes, s, z)
    }}"""
    model = model_of(text, s=np.float32(0.5), z=np.int8(0))
    assert "streaming" in emit(model, form="loops")
    compiled, x = quantir.compile(model, cache=False), np.linspace(-70, 70, length, dtype=np.float32)
    (actual,) = CpuExecutable(compiled.program, compiled.signature, guard).run([x], 2)
    np.testing.assert_array_equal(actual, np.rint(x * 2).clip(-128, 127) / 2)
