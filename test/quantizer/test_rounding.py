import pytest
import torch

from quantir.quantizer.compensation import Curvature, round_compensating
from quantir.quantizer.gptq import gptq
from quantir.quantizer.rounding import WeightFormat, pack_nibbles, round_to_nearest, unpack_nibbles

FORMATS = [WeightFormat("int4", 32), WeightFormat("int4", 16, symmetric=False), WeightFormat("int8")]


def spread(parameter, weight):
    return parameter.float().repeat_interleave(weight.codes.shape[1] // parameter.shape[1], 1)


def dequantize(weight):
    zero_point = 0 if weight.zero_point is None else spread(weight.zero_point, weight)
    return (weight.codes.float() - zero_point) * spread(weight.scale, weight)


def correlated_inputs(tokens, width):
    return torch.randn(tokens, width) @ (torch.randn(width, width) * torch.logspace(0, -2, width)[:, None])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_each_weight_gets_its_nearest_code(format):
    weight = torch.randn(9, 64)
    result = round_to_nearest(weight, format, torch.float32)
    limit = 8 if format.bits == 4 else 128
    zero_point = 0 if format.symmetric else spread(result.zero_point, result)
    grid = (torch.arange(-limit, limit)[:, None, None] - zero_point) * spread(result.scale, result)
    torch.testing.assert_close((dequantize(result) - weight).abs(), (grid - weight).abs().amin(0))
    assert ((dequantize(result) - weight).abs() <= spread(result.scale, result).abs()).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("format", [*FORMATS, WeightFormat("fp8")], ids=str)
def test_zero_tiny_and_huge_rows_have_usable_scales(format, dtype):
    weight = (torch.rand(3, 32) * torch.tensor([[0.0], [1e-7], [6e4]])).to(dtype)
    result = round_to_nearest(weight, format, dtype)
    assert result.scale.dtype == dtype
    assert (result.scale != 0).all()
    assert (dequantize(result)[0] == 0).all()
    assert ((dequantize(result) - weight).abs() <= 0.07 * weight.amax(1, keepdim=True) + 1e-7).all()


def test_chunks_of_rows_do_not_show():
    weight = torch.randn(2100, 512)
    whole, tail = (round_to_nearest(each, FORMATS[0], torch.float32) for each in (weight, weight[2000:]))
    assert torch.equal(whole.codes[2000:], tail.codes)
    assert torch.equal(whole.scale[2000:], tail.scale)


@pytest.mark.parametrize("format", FORMATS[:2], ids=str)
def test_gptq_matches_the_optimal_update_computed_directly(format):
    weight, x = torch.randn(8, 160), correlated_inputs(400, 160)
    gram = x.T @ x
    result = gptq(weight, gram, format, torch.float32)

    scale = spread(result.scale, result).double()
    zero = torch.zeros_like(scale) if format.symmetric else spread(result.zero_point, result).double()
    hessian = gram.double() + 0.01 * gram.diagonal().mean() * torch.eye(160)
    remaining, order = weight.double(), gram.diagonal().argsort(descending=True)
    for step, k in enumerate(order):
        # Only a value within float32's error of a tie may round the other way.
        exact = (remaining[:, k] / scale[:, k] + zero[:, k]).clamp(-8, 7)
        assert ((result.codes[:, k] - exact).abs() < 0.501).all()
        error = remaining[:, k] - (result.codes[:, k] - zero[:, k]) * scale[:, k]
        rest = order[step + 1 :]
        remaining[:, rest] += torch.outer(error, torch.linalg.solve(hessian[rest][:, rest], hessian[rest, k]))


def test_gptq_beats_rounding_on_inputs_it_has_not_seen():
    weight, x = torch.randn(32, 128), correlated_inputs(1024, 128)
    fitted = gptq(weight, x[:512].T @ x[:512], FORMATS[0], torch.float32)
    rounded = round_to_nearest(weight, FORMATS[0], torch.float32)
    errors = [(x[512:] @ (dequantize(each) - weight).T).norm() for each in (fitted, rounded)]
    assert errors[0] < 0.6 * errors[1]


@pytest.mark.parametrize("tokens", [torch.zeros(4, 64), torch.ones(1, 64), torch.eye(64)[:3] * 1e15])
def test_gptq_survives_inputs_that_span_almost_nothing(tokens):
    weight = torch.randn(8, 64)
    result = gptq(weight, tokens.T @ tokens, FORMATS[0], torch.float32)
    assert (dequantize(result) - weight).norm() < 0.2 * weight.norm()


def compensated(weight, x, format, doubt=0.01):
    curvature = Curvature.of((x.T @ x)[None], format.group_size, doubt)
    return round_compensating(weight[None], curvature, format, torch.float32)


@pytest.mark.parametrize("format", FORMATS[:2], ids=str)
def test_choosing_scales_in_the_loop_beats_gptq_on_inputs_it_has_not_seen(format):
    weight, (seen, unseen) = torch.randn(64, 128), torch.randn(2, 1024, 128) @ (torch.eye(128) + 0.05)
    results = compensated(weight, seen, format), gptq(weight, seen.T @ seen, format, torch.float32)
    errors = [(unseen @ (dequantize(each) - weight).T).norm() for each in results]
    assert errors[0] < 0.98 * errors[1]


@pytest.mark.parametrize("format", [WeightFormat("int8"), WeightFormat("fp8")], ids=str)
def test_8_bit_weights_make_up_for_each_other(format):
    weight, x = torch.randn(32, 100), correlated_inputs(1024, 100)
    results = compensated(weight, x[:512], format), round_to_nearest(weight, format, torch.float32)
    errors = [(x[512:] @ (dequantize(each) - weight).T).norm() for each in results]
    assert errors[0] < 0.6 * errors[1]


def test_problems_that_are_solved_together_are_solved_as_each_is_alone():
    weight, x = torch.randn(3, 4, 40), torch.stack([correlated_inputs(99, 40) for _ in range(3)])
    together = round_compensating(weight, Curvature.of(x.mT @ x, None, 0.01), FORMATS[2], torch.float32)
    alone = torch.cat([compensated(*each, FORMATS[2]).codes for each in zip(weight, x, strict=True)])
    assert torch.equal(together.codes, alone)


@pytest.mark.parametrize("tokens", [torch.zeros(4, 64), torch.ones(1, 64), torch.eye(64)[:3] * 1e15])
def test_compensation_survives_inputs_that_span_almost_nothing(tokens):
    weight = torch.randn(8, 64)
    assert (dequantize(compensated(weight, tokens, FORMATS[0])) - weight).norm() < 0.2 * weight.norm()


def test_nibbles_come_back_as_they_went():
    codes = torch.arange(-8, 8, dtype=torch.int8).flip(0).view(2, 8)
    assert torch.equal(unpack_nibbles(pack_nibbles(codes)), codes)
