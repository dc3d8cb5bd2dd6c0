"""The convolutions that have an algorithm of their own, against eager mode in float64."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import quantir
from quantir.api.lowering import emit
from quantir.runtime.targets import find_target, runs_here
from test.backends.cpu.test_contractions import codes
from test.backends.cpu.test_requantizing import model_of
from test.frontend.torch.eager import compiled_from


def check_integers(x, w, zero_points, stride=1, dilation=1, last=False):
    """With `last`, the input and the output have their channels last."""
    groups, pad, kind = x.shape[1] // w.shape[1], w.shape[-1] // 2, x.dtype.name
    given = x.transpose(0, 2, 3, 1).copy() if last else x
    first, back = ("0, 3, 1, 2", "0, 2, 3, 1") if last else ("0, 1, 2, 3",) * 2
    text = f"""({kind}{list(given.shape)} x) => (int32[?, ?, ?, ?] y) {{
        planes = Transpose <perm = [{first}]> (x)
        sums = ConvInteger <group = {groups}, pads = {[pad] * 4}, strides = {[stride] * 2},
                            dilations = {[dilation] * 2}> (planes, w, zx, zw)
        y = Transpose <perm = [{back}]> (sums)
    }}"""
    model = model_of(text, w=w, zx=x.dtype.type(zero_points[0]), zw=w.dtype.type(zero_points[1]))
    sides = (
        torch.from_numpy(side.astype(np.float64) - zero)
        for side, zero in zip((x, w), zero_points, strict=True)
    )
    expected = F.conv2d(*sides, None, stride, pad, dilation, groups).numpy()
    (actual,) = quantir.compile(model, cache=False)(given)
    np.testing.assert_array_equal(actual, expected.transpose(0, 2, 3, 1) if last else expected)
    return emit(model, form="loops")


@pytest.mark.parametrize("last", [True, False])
@pytest.mark.parametrize(
    ("channels", "taps", "stride", "dtype"),
    [(32, 3, 1, np.uint8), (144, 2, 2, np.int8), (65, 7, 1, np.uint8)],
)
def test_depthwise_taps_in_pairs(channels, taps, stride, dtype, last):
    x, w = codes(dtype, 1, channels, 7, 32), codes(dtype, channels, 1, taps, taps, seed=1)
    loops = check_integers(x, w, (99, 5), stride, last=last)
    assert ("dot_pairs" in loops) == runs_here(find_target("x86-64-v3"))


@pytest.mark.parametrize("taps", [3, 5])
@pytest.mark.parametrize("zero_point", [0, 255])
def test_depthwise_sums_of_every_weight_at_the_largest_code(taps, zero_point):
    """All the taps of a channel are equal, which makes the 16-bit sums of their digits largest."""
    w = np.arange(256, dtype=np.uint8).repeat(taps**2).reshape(256, 1, taps, taps)
    check_integers(np.full((1, 256, 6, 6), 255, np.uint8), w, (0, zero_point), last=True)


@pytest.mark.parametrize(
    ("channels", "taps", "stride", "dilation"), [(3, 7, 2, 1), (1, 5, 1, 1), (5, 3, 3, 1), (3, 3, 1, 2)]
)
def test_a_row_of_a_window_with_few_channels_is_one_run(channels, taps, stride, dilation):
    x, w = codes(np.uint8, 2, channels, 11, 13), codes(np.uint8, 24, channels, taps, taps, seed=1)
    check_integers(x, w, (114, 130), stride, dilation)


def float_convolution(channels, size):
    generator = torch.Generator().manual_seed(size)
    w = torch.randn(40, channels, 3, 3, generator=generator)
    x = torch.randn(2, channels, size, size + 1, generator=generator).relu()
    return x, w, compiled_from(lambda x: F.conv2d(x, w, padding=1), x)


@pytest.mark.parametrize(("channels", "size", "transform"), [(70, 27, "F(4,3)"), (200, 9, "F(2,3)")])
def test_float_winograd_is_as_accurate_as_stated(channels, size, transform):
    x, w, compiled = float_convolution(channels, size)
    assert transform in compiled.program.contractions[0].kernel
    expected = F.conv2d(x.double(), w.double(), padding=1)
    assert (compiled(x) - expected).std() < 1e-6 * expected.std()


def test_float_winograd_spreads_no_nan_and_overflows_no_sooner():
    x, w, compiled = float_convolution(70, 27)
    x[0, 3, 0, 0], x[0, 5, 9, 14], x[0, 69, 26, 27], x[1, 0, 13, 13] = torch.nan, torch.inf, -torch.inf, 5e37
    actual, expected = compiled(x), F.conv2d(x.double(), w.double(), padding=1).float()
    torch.testing.assert_close(actual[0], expected[0], rtol=0, atol=1e-3, equal_nan=True)
    assert actual[1].isfinite().all()


def test_narrow_weights_stay_narrow():
    w = torch.ones(64, 64, 3, 3, dtype=torch.float16)
    compiled = compiled_from(lambda x: F.conv2d(x, w), torch.ones(1, 64, 30, 30, dtype=torch.float16))
    assert "Winograd" not in compiled.program.contractions[0].kernel
