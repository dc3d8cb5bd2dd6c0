"""Matmuls, convolutions and attention in Triton's interpreter, against eager mode."""

import pytest
import torch
import torch.nn.functional as F

from e2e_tests.builders import I8, U8, dq, ints, q, randn
from test.backends.cpu.formulas import whole
from test.backends.cpu.test_attention import operands
from test.backends.triton.programs import build, check, code_of, kernels_of, launches

slow = pytest.mark.slow
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@pytest.mark.parametrize(
    "sizes", [(33, 17, 129), *(pytest.param(x, marks=slow) for x in [(32, 64, 128), (5, 200, 31)])]
)
def test_integer_matmul_with_both_zero_points_is_exact(sizes):
    rows, columns, depth = sizes
    x, weight = ints(U8, rows, depth), ints(U8, columns, depth, seed=2)
    x[0], weight[0], weight[1] = 255, 255, 0
    compiled = check(lambda x: F.linear(dq(x, 1.0, 3), dq(weight, 1.0, 250)), x)
    assert kernels_of(compiled) == ["int8 dot"]


@slow
def test_a_sum_that_could_saturate_is_taken_in_steps():
    weight = torch.full((2, 2**17 + 8), -128, dtype=I8)
    compiled = build(lambda x: F.linear(dq(x, 1.0, 0), dq(weight, 1.0, 0)), weight)
    assert compiled(weight).unique().tolist() == [2**14 * (2**17 + 8)]
    assert any("out_dtype=tl.int32).to(tl.int64)" in kernel.source for kernel in code_of(compiled).kernels)


def test_a_residual_block_is_one_kernel_for_each_convolution_and_one_for_the_padding():
    first, second, third = (ints(I8, 16, 16, size, size, seed=size, lo=-3, hi=3) for size in (1, 3, 1))
    bias = whole(16)

    def layer(x, weight, skip=0):
        total = F.conv2d(dq(x, 2.0**-4, 7), dq(weight, 2.0**-5, 0), bias, padding=weight.shape[-1] // 2)
        return q(F.relu(total + skip), 2.0**-4, 7, U8)

    def block(x):
        start = layer(q(x, 2.0**-4, 7, U8), first)
        return layer(layer(start, third), second, dq(start, 2.0**-4, 7))

    assert launches(check(block, randn(2, 16, 5, 6))) == 1 + 3 + 1


@pytest.mark.parametrize(
    ("target", "kind", "kernel"),
    [
        ("sm_90", E4M3, "float8e4nv x float8e4nv dot"),
        ("gfx942", E4M3, "float8e4b8 x float8e4b8 dot"),
        pytest.param("sm_90", E5M2, "float8e5 x float8e4nv dot", marks=slow),
        pytest.param("gfx942", E5M2, "float16 dot", marks=slow),
        pytest.param("sm_80", E4M3, "float16 dot", marks=slow),
    ],
)
def test_every_float8_code_keeps_its_value(target, kind, kernel):
    """That includes NaN, the infinities, -0 and the subnormals."""
    x = torch.zeros(256, 40, dtype=U8)
    x[:, 33] = torch.arange(256)
    weight = whole(24, 40).to(E4M3)
    compiled = check(lambda x: F.linear(x.float() * 0.5, weight.float() * 4), x.view(kind), target=target)
    assert kernels_of(compiled) == [kernel]


@slow
def test_a_padded_float8_convolution_sums_its_codes():
    weight, scales = whole(8, 4, 3, 3).to(E4M3), 2.0 ** whole(8, 1, 1, 1)
    compiled = check(
        lambda x: F.conv2d(x.float() / 4, weight.float() * scales, padding=1), whole(1, 4, 5, 5).to(E4M3)
    )
    assert kernels_of(compiled) == ["float8e4nv x float8e4nv dot"]


@pytest.mark.parametrize(
    ("low", "high", "group", "dtype"),
    [
        (-8, 7, 32, torch.float16),
        pytest.param(0, 15, 128, torch.bfloat16, marks=slow),
        pytest.param(-8, 7, 8, torch.float32, marks=slow),
        pytest.param(-128, 127, 256, torch.float32, marks=slow),
    ],
)
def test_weights_stay_narrow_for_one_row_and_for_many(low, high, group, dtype):
    from torchao.quantization import dequantize_affine

    codes, scales = (
        ints(I8, 40, 256, lo=low, hi=high),
        (2.0 ** whole(40, 256 // group).clamp(-1, 1)).to(dtype),
    )

    def layer(x):
        return F.linear(x, dequantize_affine(codes, (1, group), scales, None, I8, output_dtype=dtype))

    compiled = check(layer, whole(20, 256).to(dtype), others=[(whole(1, 256).to(dtype),)], dynamic=[[0]])
    assert compiled.program.weights.size <= codes.numel() // (1 + (high < 16)) + 4 * scales.numel() + 128
    assert [kernel.name.partition("_")[0] for kernel in code_of(compiled).kernels] == ["reduce", "dot"]


@pytest.mark.parametrize(
    ("sizes", "dtype", "tolerance"),
    [
        ((50, 70, 8, 24, (4, 2)), torch.float32, 3e-6),
        pytest.param((1, 300, 64, 64), torch.float32, 3e-6, marks=slow),
        pytest.param((70, 33, 200, 150), torch.float32, 2e-5, marks=slow),
        pytest.param((17, 97, 20, 5), torch.float64, 1e-13, marks=slow),
    ],
)
def test_attention_is_one_kernel_with_what_follows_it(sizes, dtype, tolerance):
    def attend(query, key, value):
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=sizes[0] > 1, enable_gqa=True)
        return mixed.transpose(1, 2).flatten(2) * 0.5

    compiled = check(attend, *(x.to(dtype) for x in operands(*sizes)), tolerance=tolerance)
    assert (kernels_of(compiled), launches(compiled)) == (["fused-attention"] * 2, 1)


@pytest.mark.parametrize(
    ("types", "count"),
    [
        ((torch.float16,) * 3, 1),
        pytest.param((torch.bfloat16,) * 3, 1, marks=slow),
        pytest.param((torch.float16, torch.bfloat16, torch.float16), 3, marks=slow),
    ],
)
def test_attention_reads_half_operands_in_place_and_loses_no_digits(types, count):
    def attend(query, key, value):
        key, value = (x.repeat_interleave(2, 1) for x in (key, value))
        return F.scaled_dot_product_attention(query.float(), key.float(), value.float())

    halves = map(torch.Tensor.to, operands(50, 70, 8, 24, (4, 2)), types)
    assert launches(check(attend, *halves, tolerance=3e-6)) == count


@slow
def test_attention_of_any_length_gives_zero_to_a_query_that_sees_no_key():
    def inputs(queries, keys):
        mask = randn(queries, keys) > 0
        mask[1] = False
        return *operands(queries, keys), mask

    axes = [[2], [2], [2], [0, 1]]
    check(
        F.scaled_dot_product_attention, *inputs(5, 9), others=[inputs(70, 40)], dynamic=axes, tolerance=3e-6
    )
