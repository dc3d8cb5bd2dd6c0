"""The portable bodies of the ops that the CPU back end has routines for."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import quantir
from e2e_tests.onnx_builders import f32, i64, runtime
from test.backends.gpu.test_vulkan import assert_like_eager, on_vulkan
from test.frontend.onnx.test_selection import detections, suppression

pytestmark = [pytest.mark.usefixtures("vulkan"), pytest.mark.slow]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: (*x.topk(3), *x.median(1)),
        lambda x: (*x.cummax(1), *x.cummin(0)),
        lambda x: (torch.searchsorted(x.abs().cumsum(1), x * 9), torch.isin(x, x[0])),
    ],
)
def test_ranks_scans_and_searches(function, dynamic):
    assert_like_eager(
        function, torch.randn(5, 40, generator=torch.Generator().manual_seed(0)), dynamic=dynamic
    )


def test_a_running_log_sum_exp():
    x = torch.randn(5, 40, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(on_vulkan(lambda x: x.logcumsumexp(1), x)(x), x.logcumsumexp(1))


def test_embedding_bags():
    inputs = torch.arange(20) * 7 % 11, torch.arange(55.0).reshape(11, 5) - 30, torch.tensor([0, 3, 3, 9])
    assert_like_eager(lambda *x: [F.embedding_bag(*x, mode=mode) for mode in ("mean", "max")], *inputs)


def test_suppression():
    feeds = detections(2, 2, 20) | {"most": i64([6]), "overlap": f32([0.1]), "floor": f32([-0.5])}
    model = suppression(feeds)
    (chosen,) = quantir.compile(model, backend="vulkan", cache=False)(*feeds.values())
    np.testing.assert_array_equal(chosen, runtime(model)(*feeds.values())[0])
