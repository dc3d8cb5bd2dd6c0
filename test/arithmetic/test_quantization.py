"""The NumPy arithmetic gives the bits of the frameworks that it stands for."""

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.ao.quantization.fx._decomposed

from quantir import arithmetic
from quantir.arithmetic import Scheme
from quantir.errors import InvalidModelError, UnsupportedError
from test.modules import assert_same_bits

SCALES = (0.1, 0.0137, 3.3)


def near_ties(scale, reach=300):
    """Half-way points and their neighbours, where the scaling forms disagree."""
    ties = ((np.arange(-reach, reach) + 0.5) * scale).astype(np.float32)
    return np.concatenate(
        [ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), np.float32([0, -0.0])]
    )


@pytest.mark.parametrize("scale", SCALES)
def test_fake_quantize_and_its_mask_equal_pytorch(scale):
    x = np.append(near_ties(scale), np.float32([np.nan, np.inf, -np.inf]))
    value, mask = torch.ops.aten.fake_quantize_per_tensor_affine_cachemask(
        torch.from_numpy(x), scale, 3, 0, 255
    )
    operands = (x, np.float32(scale), 3, Scheme("u8", scaling="reciprocal"))
    assert_same_bits(arithmetic.fake_quantize(*operands), value.numpy())
    assert_same_bits(arithmetic.in_range(*operands), mask.numpy())


def test_float_zero_point_is_added_before_rounding():
    x, scale, zero = np.stack([near_ties(0.1)] * 2), np.float32([0.1, 0.05]), np.float32([0.5, 17.25])
    expected = torch.fake_quantize_per_channel_affine(*map(torch.from_numpy, (x, scale, zero)), 0, 0, 255)
    scheme = Scheme("u8", scaling="reciprocal", zero_point_first=True)
    assert_same_bits(arithmetic.fake_quantize(x, scale[:, None], zero[:, None], scheme), expected.numpy())


@pytest.mark.parametrize("scale", SCALES)
def test_double_reciprocal_equals_quantized_decomposed(scale):
    x, ops = np.append(near_ties(scale), np.float32(np.nan)), torch.ops.quantized_decomposed
    codes = ops.quantize_per_tensor(torch.from_numpy(x), scale, -5, -128, 127, torch.int8)
    scheme = Scheme("i8", scaling="reciprocal", nan="zero")
    assert_same_bits(arithmetic.quantize(x, np.float64(scale), -5, scheme), codes.numpy())
    real = ops.dequantize_per_tensor(codes, scale, -5, -128, 127, torch.int8)
    assert_same_bits(arithmetic.dequantize(codes.numpy(), np.float64(scale), -5, scheme), real.numpy())


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int4", "uint2"])
def test_blocked_division_equals_onnx(dtype):
    onnx = pytest.importorskip("onnx")
    from onnx.reference import ReferenceEvaluator

    x, scale = near_ties(0.1, 5)[:28].reshape(4, 7), np.float32([[0.1, 0.05, 0.3]] * 4)
    zero = (np.arange(12).reshape(4, 3) % 2).astype(arithmetic.numpy_dtype(dtype))
    node = onnx.helper.make_node("QuantizeLinear", ["x", "s", "z"], ["q"], axis=1, block_size=3)
    (expected,) = ReferenceEvaluator(node).run(None, {"x": x, "s": scale, "z": zero})
    codes = arithmetic.quantize(x, scale, zero, Scheme(dtype), (1, 3))
    assert_same_bits(arithmetic.from_container(codes, arithmetic.storage_of(dtype)), expected)


@pytest.mark.parametrize(("dtype", "saturate"), [("float8_e4m3fn", True), ("float8_e5m2", False)])
def test_float8_casts_equal_pytorch(dtype, saturate):
    x = np.arange(1 << 16, dtype=np.uint16).view(ml_dtypes.bfloat16).astype(np.float32)
    expected = torch.from_numpy(x).to(getattr(torch, dtype))
    codes = arithmetic.quantize(x, 1.0, 0, scheme := Scheme(dtype, saturate=saturate))
    assert_same_bits(
        codes.view(arithmetic.numpy_dtype(dtype)), expected.view(torch.uint8).numpy().view(dtype)
    )
    assert_same_bits(arithmetic.dequantize(codes, 1.0, 0, scheme), expected.float().numpy())


def test_abs_max_scaling_rounds_ties_either_way():
    x = np.float32([0.5, 1.5, 2.5, -2.5, 0.49999997, 200, -200])
    even = Scheme("i8", scaling="abs_max", qmax=127)
    away = Scheme("i8", -127, scaling="abs_max", qmax=127, rounding="half_away")
    assert arithmetic.quantize(x, np.float32(127), 0, even).tolist() == [0, 2, 2, -2, 0, 127, -128]
    assert arithmetic.quantize(x, np.float32(127), 0, away).tolist() == [1, 2, 3, -3, 0, 127, -127]
    assert arithmetic.quantize(np.float32(0), np.float32(0), 0, even) == 0


def test_a_zero_point_as_wide_as_the_codes_has_their_sign():
    codes = np.uint8([0, 255]).view(np.int8)
    assert arithmetic.dequantize(codes, 1.0, np.int8(-56), Scheme("u8")).tolist() == [-200, 55]
    assert arithmetic.dequantize(codes, 1.0, np.int32(-56), Scheme("u8")).tolist() == [56, 311]


@pytest.mark.parametrize(
    "fields", [{"quant_min": 5, "quant_max": 4}, {"quant_max": 128}, {"scaling": "log"}, {"qmax": 127}]
)
def test_senseless_schemes_are_refused(fields):
    with pytest.raises(InvalidModelError):
        Scheme("i8", **fields)


def test_storage_for_range_is_the_narrowest():
    ranges = [(0, 3), (-8, 7), (0, 127), (-1, 200), (0, 65535), (0, 65536)]
    assert [arithmetic.storage_for_range(*r).name for r in ranges] == ["u2", "i4", "u8", "i16", "u16", "i32"]
    with pytest.raises(UnsupportedError):
        arithmetic.storage_for_range(0, 1 << 31)
