"""Autocast around `compile`, or in a region of the model, gives eager mode's dtypes and values."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from e2e_tests.builders import randn, seeded
from test.frontend.torch.eager import assert_like_eager, compiled_from

HALF_ROUNDING = {"rtol": 0.02, "atol": 0.02}
slow = pytest.mark.slow


def _ops(x):
    """Ops that autocast narrows, widens, promotes, or reaches through their decompositions."""
    half = x @ x
    return {
        "matmul": half,
        "einsum": torch.einsum("bij,bkj->bik", x, x),
        "tensordot": torch.tensordot(x, x, ([2], [2])),
        "linear": F.linear(x, x[0], x[0, 0]),
        "convolution": F.conv1d(x, x[..., :2]),
        "attention": F.scaled_dot_product_attention(x, x, x),
        "prelu": F.prelu(x, x[0, 0]),
        "loss": F.mse_loss(half, x),
        "prod": half.prod(-1),
        "softmax": half.softmax(-1),
        "norm": F.layer_norm(half, [4]),
        "cat": torch.cat([half, x]),
        "constants": torch.ones(2, 2) @ torch.ones(2, 2),
        "pad": F.pad(half, (1, 1), "reflect"),
        "adaptive_pool": [F.adaptive_avg_pool3d(half[None], size) for size in (1, 3)],
        "inner": torch.inner(x, x),
        "bilinear": F.bilinear(x[0], x[0], x),
    }


def test_a_model_compiled_under_autocast_follows_it():
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert_like_eager(seeded(nn.Conv2d(2, 2, 3)), randn(1, 2, 5, 5), **HALF_ROUNDING)


def test_a_region_ends_and_can_be_switched_off():
    def function(x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            inside = torch.einsum("bij,bkj->bik", x, x)
            with torch.autocast("cpu", enabled=False):
                off = x @ x
        return inside, off, x @ x

    assert_like_eager(function, randn(2, 4, 4), **HALF_ROUNDING)


@slow
@pytest.mark.parametrize(("dtype", "writes_to_a_view"), [(torch.float16, False), (torch.bfloat16, True)])
def test_each_kind_of_op_is_cast_as_in_eager_mode(dtype, writes_to_a_view):
    """A write to a view makes the importer trace the program again."""

    def function(x):
        if writes_to_a_view:
            x = x.clone()
            x[0] *= 0.5
        return _ops(x)

    x = randn(2, 4, 4) / 2
    assert_like_eager(torch.autocast("cpu", dtype=dtype)(function), x, **HALF_ROUNDING)
    with torch.autocast("cpu", dtype=dtype):
        assert_like_eager(function, x, **HALF_ROUNDING)


@slow
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, nn.GRUCell])
def test_recurrent_layers_follow_autocast(layer):
    if layer is nn.LSTM and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("eager mode has no bfloat16 LSTM for this CPU")
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert_like_eager(seeded(layer(4, 3)), randn(2, 4), **HALF_ROUNDING)


def test_a_compiled_model_ignores_the_autocast_of_its_caller():
    x = randn(4, 4)
    compiled = compiled_from(lambda x: x @ x, x)
    with torch.autocast("cpu"):
        assert compiled(x).dtype == torch.float32


@slow
def test_torch_compile_follows_autocast_and_a_region_without_it():
    def function(x):
        with torch.autocast("cpu", enabled=False):
            off = x @ x
        return off, x @ x

    x = randn(4, 4)
    with torch.autocast("cpu"):
        results = torch.compile(function, backend="quantir", fullgraph=True)(x)
        torch.testing.assert_close(results, function(x), **HALF_ROUNDING)
