"""Lowered quantir ops, compiled by stock MLIR, equal the NumPy arithmetic and PyTorch's contractions."""

import ml_dtypes
import numpy as np
import pytest
import torch

from quantir import arithmetic
from quantir.arithmetic import STORAGES, Scheme
from quantir.dialects import build
from quantir.graph.contractions import IntConv, IntMatmul, Matmul, Rescale
from quantir.graph.quantization import Dequantize, FakeQuantizeCachemask, Quantize
from quantir.shape_library import Window
from test.modules import assert_same_bits, run

F32, I32, I64 = map(np.dtype, ("float32", "int32", "int64"))

SCHEMES = [
    *(Scheme(storage) for storage in STORAGES),
    *(Scheme(storage, saturate=False, scaling="multiply") for storage in STORAGES if storage.is_float),
    Scheme("i8", -127, scaling="reciprocal", nan="zero"),
    Scheme("u8", scaling="reciprocal", zero_point_first=True),
    Scheme("u8", scaling="reciprocal", zero_point_first=True, fused=True),
    Scheme("i8", -127, scaling="abs_max", qmax=127, rounding="half_away"),
    Scheme("i4", scaling="reciprocal", precision="bfloat16"),
    Scheme("i8", precision="float16"),
]


def hard_floats():
    """Every bfloat16, which covers all ties of the small floats, then integer ties and their neighbours."""
    grid = np.arange(1 << 16, dtype=np.uint16).view(ml_dtypes.bfloat16).astype(np.float32)
    ties = ((np.arange(-300, 300) + 0.5) * 0.1).astype(np.float32)
    return np.concatenate([grid[~np.isnan(grid)], np.float32([np.nan]), ties, np.nextafter(ties, np.inf)])


@pytest.mark.parametrize(
    "scheme", SCHEMES, ids=lambda scheme: "-".join(map(str, scheme.overrides().values()))
)
def test_quantization_ops(scheme):
    x, scale = np.stack([hard_floats()] * 3), np.float32([[1], [0.1], [-0.3]])
    zero = np.array([[0], [1], [0]], np.float32 if scheme.zero_point_first else scheme.storage.container)

    def body(x, run_time_scale, run_time_zero):
        codes = build(Quantize(scheme, (1, 0)), x, run_time_scale, run_time_zero)
        real = build(Dequantize(scheme, (1, 0), F32), codes, scale, zero)
        return codes, real, *build(FakeQuantizeCachemask(scheme, (1, 0)), x, scale, zero).owner.results

    codes, real, fake, mask = run(body, x, scale, zero)
    operands = (x, scale, zero, scheme)
    expected = arithmetic.from_container(arithmetic.quantize(*operands), scheme.storage)
    assert_same_bits(arithmetic.from_container(codes, scheme.storage), expected)
    assert_same_bits(real, arithmetic.fake_quantize(*operands))
    assert_same_bits(fake, real)
    assert_same_bits(mask, arithmetic.in_range(*operands))


@pytest.mark.parametrize("storage", [storage for storage in STORAGES if storage.is_float], ids=str)
def test_every_small_float_code_decodes(storage):
    codes = np.arange(1 << storage.bits).astype(np.uint8)
    (real,) = run(
        lambda q: build(Dequantize(Scheme(storage), (0,), F32), q, np.float32(1), np.uint8(0)), codes
    )
    assert_same_bits(real, codes.view(arithmetic.numpy_dtype(storage.dtype)).astype(np.float32))


@pytest.mark.parametrize("dynamic", [False, True])
def test_short_last_block(dynamic):
    rng = np.random.default_rng(0)
    codes, zero = rng.integers(0, 16, (3, 10), np.uint8), rng.integers(0, 16, (3, 3), np.uint8)
    scale = rng.random((3, 3), np.float32)
    (real,) = run(
        lambda *v: build(Dequantize(Scheme("u4"), (1, 4), F32), *v), codes, scale, zero, dynamic=dynamic
    )
    assert_same_bits(real, (codes - np.float32(zero).repeat(4, 1)[:, :10]) * scale.repeat(4, 1)[:, :10])


@pytest.mark.parametrize(
    ("lhs", "rhs", "transpose", "dynamic"),
    [
        ((5, 7), (7, 3), False, False),
        ((2, 1, 5, 7), (4, 3, 7), True, True),
        ((7,), (2, 7, 3), False, True),
        ((2, 5, 7), (7,), False, False),
        ((7,), (7,), True, False),
        ((3, 0), (0, 2), False, False),
    ],
)
def test_matmuls(lhs, rhs, transpose, dynamic):
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 256, lhs, np.uint8), rng.integers(-128, 128, rhs, np.int8)
    a_zero, b_zero = rng.integers(0, 256, (*lhs[:-1], 1), np.uint8), np.int32(-200)

    def body(a, b, a_zero, x, y):
        exact = build(IntMatmul(I32, False, True, transpose), a, b, a_zero, b_zero)
        return exact, build(Matmul(F32, transpose), x, y)

    exact, real = run(body, a, b, a_zero, np.float32(a), np.float32(b), dynamic=dynamic)
    b = np.int32(b.mT if transpose and b.ndim > 1 else b)
    np.testing.assert_array_equal(exact, (np.int32(a) - a_zero) @ (b - b_zero), strict=True)
    np.testing.assert_array_equal(real, np.int32(a) @ b)


def test_wide_sum_and_rescale():
    a, b = np.full((1, 3), 65535, np.uint16), np.full((3, 2), -32768, np.int16)
    scale, bias = np.float32([-1e-9, 1e-9]), np.float32([0.5, 0.25])

    def body(a, b):
        total = build(IntMatmul(I64, False, True), a, b, np.uint16(0), np.int16(0))
        return total, build(Rescale(F32, low=0.0), total, scale, np.float32(0.5), bias, np.float32(1))

    total, real = run(body, a, b)
    assert total.tolist() == [[3 * 65535 * -32768] * 2]
    assert_same_bits(real, np.maximum(np.float32(total) * scale * np.float32(0.5) + bias + np.float32(1), 0))


CONVOLUTIONS = [
    # input, weight (both channels-last), stride, padding, dilation, groups, output padding if transposed
    ((2, 9, 8, 3), (4, 3, 2, 3), 2, 1, 1, 1, None),
    ((1, 11, 6), (4, 3, 3), 1, 2, 2, 2, None),
    ((1, 7, 7, 4), (4, 3, 3, 1), 2, 1, 1, 4, None),
    ((1, 4, 4, 4, 2), (4, 2, 2, 2, 1), 1, 0, 1, 2, None),
    ((2, 4, 5, 4), (6, 3, 2, 2), 2, 1, 1, 2, 1),
    ((1, 6, 2), (3, 2, 2), 3, 4, 2, 1, 0),
]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("case", CONVOLUTIONS, ids=str)
def test_convolutions(case, dynamic):
    input_shape, weight_shape, stride, padding, dilation, groups, extra = case
    rng, rank, transposed = np.random.default_rng(0), len(input_shape) - 2, extra is not None
    x, w = rng.integers(0, 256, input_shape, np.uint8), rng.integers(-128, 128, weight_shape, np.int8)
    x_zero, w_zero = np.array(200, np.uint8), rng.integers(-9, 9, (len(w), *[1] * (rank + 1)), np.int8)
    strides, pads, dilations, extras = ((value,) * rank for value in (stride, padding, dilation, extra or 0))
    window = Window(strides, dilations, pads, pads, groups, transposed, extras)

    def body(x, x_zero):
        return build(IntConv(I32, False, True, window), x, w, x_zero, w_zero)

    (result,) = run(body, x, x_zero, dynamic=dynamic)
    weight = torch.from_numpy(np.float64(w) - w_zero).movedim(-1, 1)
    if transposed:
        weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    centred = torch.from_numpy(np.float64(x) - x_zero).movedim(-1, 1)
    expected = torch.convolution(centred, weight, None, strides, pads, dilations, transposed, extras, groups)
    np.testing.assert_array_equal(result, expected.movedim(1, -1).numpy())
