"""A long float sum is as near to the true one as eager PyTorch's is."""

import pytest
import torch
import torch.nn.functional as F

import quantir
from e2e_tests.builders import Fn

SUMS = {
    "rows": (lambda x: x.sum(0), (500_000, 8)),
    "lanes": (lambda x: x.sum(1), (2, 2_000_003)),
    "whole": (lambda x: x.mean(), (1001, 37, 101)),
    "two_axes": (lambda x: x.sum((0, 2)), (100_003, 8, 3)),
    "norm": (lambda x: x.norm(dim=0), (500_000, 8)),
    "softmax": (lambda x: x.softmax(0)[:1], (500_000, 8)),
    "running": (lambda x: x.cumsum(0), (1_000_000, 2)),
    "dot": (lambda x: x @ x, (2_000_000,)),
    "matmul": (lambda x: x @ x.T, (8, 300_001)),
    "convolution": (lambda x: F.conv1d(x, x), (4, 30_001, 3)),
}


def error(result, exact):
    return ((result.double() - exact) / exact).abs().max().item()


@pytest.mark.parametrize(
    ("name", "dynamic"),
    [*((name, False) for name in SUMS), *((name, True) for name in ("rows", "whole", "matmul"))],
)
def test_equal_terms_do_not_pile_up_their_errors(name, dynamic):
    """Equal terms are the worst case, since each addition rounds the same way."""
    fn, shape = SUMS[name]
    x = torch.full(shape, 0.1)
    sizes = ((dict.fromkeys(range(x.ndim), torch.export.Dim.DYNAMIC),),) if dynamic else None
    compiled = quantir.compile(Fn(lambda m, x: fn(x)), (x,), dynamic_shapes=sizes)
    exact = fn(x.double())
    assert error(compiled(x), exact) <= max(2 * error(fn(x), exact), 4 * torch.finfo(x.dtype).eps)


def test_infinities_and_nan_pass_through_the_compensation():
    def fn(m, x):
        return x.sum(0), x.T.contiguous().sum(1), x.cumsum(0)

    x = torch.ones(5000, 4)
    x[7] = torch.tensor([torch.inf, -torch.inf, torch.nan, torch.inf])
    x[4000, 3] = -torch.inf
    torch.testing.assert_close(quantir.compile(Fn(fn), (x,))(x), fn(None, x), rtol=0, atol=0, equal_nan=True)


def test_a_running_product_is_as_accurate_as_eager_and_keeps_special_values():
    x = torch.full((200_000, 5), 1 + 2.0**-20)
    x[7, 1:] = torch.tensor([-torch.inf, torch.nan, -0.0, 1e38])
    result = quantir.compile(Fn(lambda m, x: x.cumprod(0)), (x,))(x)
    torch.testing.assert_close(result[:, :4], x.cumprod(0)[:, :4], rtol=2e-7, atol=0, equal_nan=True)
    assert result[7:, 3].signbit().all() and result[:, 4].isfinite().all()
