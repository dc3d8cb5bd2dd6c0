"""The torch ops that Quantir lowers or mends by itself equal eager PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch_mlir import fx

from e2e_tests.configs.linalg import Main
from quantir import dialects, pipeline
from quantir.errors import UnsupportedError
from quantir.ir.context import entered
from quantir.passes.options import PipelineOptions
from quantir.runtime.tensors import to_numpy


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def lower(function, x, dynamic=()):
    """Import with torch-mlir's own importer, so that every op reaches the pass as it was written."""
    shapes = (dict.fromkeys(dynamic, torch.export.Dim.AUTO),)
    program = torch.export.export(Function(function), (x,), dynamic_shapes=shapes).run_decompositions({})
    imported = fx.export_and_import(program, decomposition_table={}, output_type="raw")
    module = dialects.parse(imported.operation.get_asm(enable_debug_info=True))
    pipeline.run_passes(module, ["lower-torch", "check-contract"], PipelineOptions())
    return module


def check(function, x, *others, dynamic=(), tolerance=0):
    module = lower(function, x, dynamic)
    with entered(module):
        main = Main(module)
        for example in (x, *others):
            pairs = zip(main([to_numpy(example)]), map(to_numpy, function(example)), strict=True)
            for position, (actual, expected) in enumerate(pairs):
                assert (actual.shape, actual.itemsize) == (expected.shape, expected.itemsize), position
                actual, expected = np.float64(actual.view(expected.dtype)), np.float64(expected)
                np.testing.assert_allclose(
                    actual, expected, tolerance, tolerance, err_msg=f"result {position}"
                )


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def test_casts():
    def casts(x):
        unsigned = x.to(torch.uint8)
        targets = (torch.int32, torch.int64, torch.float32, torch.float16, torch.bool)
        return unsigned, x.bool().float(), (-x).to(torch.int16), *(unsigned.to(dtype) for dtype in targets)

    check(casts, torch.arange(0, 255, 0.75))


@pytest.mark.parametrize("dtype", [torch.uint8, pytest.param(torch.int8, marks=pytest.mark.slow)])
def test_byte_arithmetic(dtype):
    def arithmetic(x):
        y = x.flip(0)
        return (
            *(
                torch.where(x > 7, x - 16, x),
                x >> 4,
                x & 15,
                x << 1,
                x * 3,
                x + y,
                x * 0.5,
                x / 3,
                x // 3,
                x % 7,
            ),
            *(x < y, x.clamp(3, 100), x.abs(), torch.maximum(x, y), x.amax(1), x.argmin(1), x.sum(0)),
            *(x + y.int(), torch.cat([x, y.float()]), x.sort(1).values, F.max_pool2d(x[None], 3, 2, 1)),
        )

    check(arithmetic, (torch.arange(256) * 37 % 256).to(dtype).reshape(16, 16))


def test_half_precision_ops_round_once():
    def ops(x):
        x = x.half()
        return (
            x * 0.1,
            x / 0.3,
            x.sum(1),
            x.mean(0),
            torch.add(x, x.flip(0), alpha=0.5),
            x.sum(dtype=torch.float32),
        )

    check(ops, (random(8, 64) * 64).round() / 16)


def test_gelu_has_the_right_constant():
    check(lambda x: [F.gelu(x, approximate="tanh")], torch.linspace(-6, 6, 99), tolerance=5e-7)


@pytest.mark.parametrize("dynamic", [pytest.param((), marks=pytest.mark.slow), (0, 1)])
def test_views(dynamic):
    def views(x):
        batch, length, _ = x.shape
        return (
            *(
                x.view(-1, 12),
                x.view(batch, length, 3, 4),
                x.view(batch * length, -1),
                x.view(length, batch, 12),
            ),
            *(
                x.view(-1),
                x.view(1, batch, -1, 2, 1),
                x.sum().view(1, 1).view(()),
                x.flatten(1),
                x[:, :0].reshape(0, 3),
            ),
            *(x[:, :1].expand(2, -1, length, 12), x.unflatten(2, (2, 6)), x.repeat(1, 2, 1)),
        )

    x = torch.arange(72.0).view(2, 3, 12)
    check(views, x, *([torch.arange(240.0).view(5, 4, 12)] if dynamic else []), dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [pytest.param((), marks=pytest.mark.slow), (2, 3)])
def test_pooling(dynamic):
    def pools(x):
        return (
            *(
                F.max_pool2d(x, 3, 2, 1),
                F.max_pool2d(x, 2, ceil_mode=True),
                F.max_pool2d(x, 2, 1, dilation=2),
            ),
            *(F.avg_pool2d(x, 2), F.avg_pool2d(x, 3, 2, 1, count_include_pad=False)),
            *(F.avg_pool2d(x, (3, 2), 2, 1, ceil_mode=True), F.avg_pool2d(x, 3, divisor_override=5)),
            *(F.avg_pool1d(x[0], 3, 2, 1), F.max_pool3d(x, 2), F.avg_pool3d(x, 2, 1, 1)),
            *(
                F.adaptive_avg_pool2d(x, 1),
                F.adaptive_avg_pool2d(x, (3, 4)),
                F.adaptive_avg_pool2d(x, (3, 2)),
            ),
        )

    check(
        pools,
        random(1, 2, 9, 10),
        *([random(1, 2, 12, 7)] if dynamic else []),
        dynamic=dynamic,
        tolerance=1e-6,
    )


@pytest.mark.parametrize("dynamic", [pytest.param((), marks=pytest.mark.slow), (0, 1)])
def test_scans_sorts_and_scatters(dynamic):
    def ops(x):
        order, rows = x.argsort(dim=1, stable=True), (x[:, 0] > 0).long()
        return (
            *(
                x.cumsum(1),
                (x > 0).cumsum(0),
                x.cumprod(0),
                *x.sort(dim=1, descending=True, stable=True),
                order,
            ),
            *(x.topk(2, 0).values, x.scatter(1, order, x), x.scatter_add(0, (x > 0).long(), x)),
            x.index_put((rows,), x, accumulate=True),
        )

    x = (random(4, 6) * 2).round()
    x[1, 2] = torch.nan
    check(ops, x, *([random(3, 9).round()] if dynamic else []), dynamic=dynamic)


def test_every_unsupported_op_is_named():
    def model(x):
        return torch.special.zeta(x, x).relu(), torch.fft.fft(x).real, torch.rand_like(x)

    with pytest.raises(UnsupportedError) as raised:
        lower(model, random(4))
    message = str(raised.value)
    assert all(name in message for name in ("zeta", "fft", "rand_like"))
    assert "relu" not in message and "constant" not in message
