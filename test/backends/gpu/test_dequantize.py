"""On Vulkan and Metal, a weight-only matmul reads its codes, and no buffer holds its weight in floats."""

import math
import re

import pytest
import torch
from torch.nn.functional import conv2d, linear

import quantir
from e2e_tests.builders import Fn
from quantir.backends.gpu import iree_compiler

pytestmark = pytest.mark.usefixtures("vulkan")

slow = pytest.mark.slow


def layer(columns, k, group, dtype=torch.float32, storage=torch.int8, apply=linear):
    """The scales have all their bits, so a weight that is not rounded as in eager mode shows."""
    generator = torch.Generator().manual_seed(0)
    shape = (columns, math.ceil(k / group))
    codes = torch.randint(-120, 120, (columns, k), generator=generator).to(storage)
    zero_points = torch.randint(-8, 8, (*shape, 1), generator=generator, dtype=torch.int8)
    scales = (torch.rand(*shape, 1, generator=generator) + 0.5).to(dtype)

    def forward(m, x):
        weight = (m.codes.view(*shape, -1).to(dtype) - m.zero_points.to(dtype)) * m.scales
        return apply(x, weight.view(columns, k))

    return Fn(forward, codes=codes, zero_points=zero_points, scales=scales)


def picks(rows, k, dtype=torch.float32):
    """Each row subtracts one weight from another, so the order of the sum does not matter."""
    x, row = torch.zeros(rows, k, dtype=dtype), torch.arange(rows)
    x[row, row * 5 % (k - 1)], x[:, -1] = 1, -1
    return x


@pytest.fixture
def check(monkeypatch):
    """Compare a model with eager mode, and the float tensors that its kernels write with its weight."""
    compile_source, written = iree_compiler.compile_source, []

    def spy(source, target, *flags):
        flow = iree_compiler._run(source, target, *flags, "--compile-to=flow").decode()
        written.extend(re.findall(r"(?:writeonly|readwrite):tensor<([\dx?]+)xb?f\d+>", flow))
        return compile_source(source, target, *flags)

    def check(model, x, **options):
        actual = quantir.compile(model, (x,), backend="vulkan", cache=False, **options)(x)
        torch.testing.assert_close(actual, model(x), rtol=0, atol=0)
        sizes = [math.prod(map(int, re.findall(r"\d+", shape))) for shape in written]
        assert 0 < max(sizes) <= actual.numel() < model.codes.numel()

    monkeypatch.setattr(iree_compiler, "compile_source", spy)
    return check


@pytest.mark.parametrize(
    ("rows", "columns", "k", "group", "dtype", "storage"),
    [
        (4, 8, 32, 8, torch.bfloat16, torch.int8),
        pytest.param(16, 256, 64, 16, torch.float32, torch.int8, marks=slow),
        pytest.param(6, 36, 33, 33, torch.float16, torch.int8, marks=slow),
        pytest.param(3, 7, 15, 5, torch.float32, torch.int8, marks=slow),
        pytest.param(1, 32, 32, 32, torch.float32, torch.float8_e4m3fn, marks=slow),
        pytest.param(2, 8, 11008, 128, torch.float32, torch.int8, marks=slow, id="cut"),
        pytest.param(2, 8, 20480, 32, torch.float32, torch.int8, marks=slow, id="compensated"),
    ],
)
def test_a_weight_is_dequantized_in_its_matmul(check, rows, columns, k, group, dtype, storage):
    check(layer(columns, k, group, dtype, storage), picks(rows, k, dtype))


@slow
def test_with_dynamic_rows(check):
    check(layer(32, 64, 16), picks(5, 64), dynamic_shapes=(({0: torch.export.Dim.AUTO},),))


@slow
@pytest.mark.parametrize(
    ("apply", "k"),
    [
        (lambda x, weight: weight @ x.T, 64),
        (lambda x, weight: x @ weight, 32),
        (lambda x, weight: linear(x, weight[4:20, 16:]), 48),
        (lambda x, weight: linear(x, weight.view(16, 128)), 128),
    ],
    ids=["on the left", "groups of columns", "sliced", "reshaped"],
)
def test_through_views(check, apply, k):
    check(layer(32, 64, 16, apply=apply), picks(4, k))


@slow
def test_a_convolution_widens_its_weight_before_it_is_transposed():
    codes = torch.arange(288).to(torch.int8).view(8, 4, 3, 3)
    scales, x = torch.arange(1.0, 9).view(8, 1, 1, 1), torch.arange(1296.0).view(2, 8, 9, 9) % 7
    model = Fn(lambda m, x: conv2d(x, m.codes.float() * m.scales, groups=2), codes=codes, scales=scales)
    torch.testing.assert_close(quantir.compile(model, (x,), backend="vulkan")(x), model(x), rtol=0, atol=0)
