"""Resize, and the operators of detection models, in forms that the onnx package's own tests leave out."""

import numpy as np
import pytest

import quantir
from e2e_tests.onnx_builders import Dynamic, Fixed, f32, i64, ints, randn, reference, runtime, u8, use
from test.frontend.onnx.oracles import assert_like, assert_rejected, compiled_results

pytestmark = pytest.mark.slow

IMAGE = randn(2, 4, 9, 11)
BOXES = f32([[0, 0, 9, 7], [2.2, 1.3, 3.1, 8.4], [-6, -5, 30, 4], [5, 5, 5, 5], [20, 20, 24, 29]])
OWNERS = i64([0, 1, 1, 0, 1])


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("exclude_outside", [0, 1])
def test_antialiasing(mode, exclude_outside):
    options = {"mode": mode, "antialias": 1, "exclude_outside": exclude_outside, "axes": [2, 3]}
    assert_like(
        reference,
        use("Resize", IMAGE, None, Fixed(f32([0.3, 1.7])), **options),
        use("Resize", Dynamic(IMAGE), None, None, Fixed(i64([4, 1])), **options),
        use(
            "Resize", IMAGE, None, f32([0.5, 0.75]), coordinate_transformation_mode="align_corners", **options
        ),
        use("Resize", ints(u8, 1, 1, 9, 11), None, None, Fixed(i64([4, 7])), **options),
    )


def test_crops_and_aspect_ratios():
    crop = {
        "coordinate_transformation_mode": "tf_crop_and_resize",
        "extrapolation_value": 3.0,
        "axes": [3, 2],
    }
    roi, kept = f32([-0.2, 0.9, 0.7, 0.1]), {"mode": "linear", "axes": [2, 3]}
    assert_like(
        reference,
        *(
            use("Resize", IMAGE, roi, None, i64([5, 1]), mode=m, **crop)
            for m in ("nearest", "linear", "cubic")
        ),
        use("Resize", IMAGE, Fixed(roi), None, Fixed(i64([11, 9])), mode="linear", **crop),
        use(
            "Resize",
            Dynamic(IMAGE),
            None,
            None,
            Fixed(i64([5, 5])),
            keep_aspect_ratio_policy="not_larger",
            **kept,
        ),
        use("Resize", IMAGE, None, None, i64([20, 5]), keep_aspect_ratio_policy="not_smaller", **kept),
    )


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample_beyond_the_edges(padding):
    grid = randn(2, 5, 6, 2, seed=1)
    modes = [(mode, corners) for mode in ("nearest", "cubic") for corners in (0, 1)]
    assert_like(
        runtime,
        *(use("GridSample", IMAGE, grid, mode=m, align_corners=c, padding_mode=padding) for m, c in modes),
    )


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("ratio", [0, 2])
def test_roi_align(mode, ratio):
    options = {
        "mode": mode,
        "sampling_ratio": ratio,
        "output_height": 2,
        "output_width": 3,
        "spatial_scale": 0.9,
    }
    assert_like(
        reference,
        use("RoiAlign", IMAGE, BOXES, OWNERS, **options),
        use(
            "RoiAlign",
            *map(Dynamic, (IMAGE, BOXES, OWNERS)),
            coordinate_transformation_mode="output_half_pixel",
            **options,
        ),
        use("RoiAlign", IMAGE, Dynamic(BOXES[:0]), Dynamic(OWNERS[:0]), **options),
    )


def test_max_roi_pool():
    regions = np.column_stack([OWNERS.astype(f32), BOXES])
    assert_like(runtime, use("MaxRoiPool", IMAGE, Dynamic(regions), pooled_shape=[2, 3], spatial_scale=0.5))


def test_bad_regions_fail_the_call():
    assert_rejected(use("RoiAlign", IMAGE, BOXES, OWNERS + 1), "batch index is out of range")
    with pytest.raises(quantir.InputError, match="not finite"):
        compiled_results(use("RoiAlign", IMAGE, BOXES * f32(np.nan), OWNERS))


def test_deformable_convolution():
    window = {"strides": [2, 3], "dilations": [2, 1], "pads": [1, 0, 0, 2], "group": 2, "offset_group": 4}
    weight, offsets, mask = (
        randn(6, 2, 2, 3, seed=1),
        2 * randn(2, 48, 4, 4, seed=2),
        randn(2, 24, 4, 4, seed=3),
    )
    assert_like(
        reference,
        use("DeformConv", IMAGE, Fixed(weight), offsets, randn(6), mask, **window),
        use("DeformConv", Dynamic(IMAGE), weight, Dynamic(offsets), **window),
    )


def test_windows():
    window = {
        "kernel_shape": [3, 2],
        "strides": [2, 3],
        "dilations": [2, 3],
        "pads": [2, 0, 1, 1],
        "ceil_mode": 1,
    }
    blocks = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 2]}
    assert_like(
        runtime,
        use("AveragePool", Dynamic(IMAGE), **window),
        *(use("LpPool", Dynamic(IMAGE), p=p, **window) for p in (1, 3)),
        use("Col2Im", Dynamic(randn(2, 12, 9)), Fixed(i64([5, 5])), Fixed(i64([2, 3])), **blocks),
        use(
            "MaxUnpool",
            Dynamic(randn(2, 1, 2)),
            i64([[[0, 2]], [[4, 5]]]),
            kernel_shape=[2],
            strides=[2],
            pads=[1, 0],
        ),
    )


def test_a_nan_stays_in_its_channel_when_the_scales_are_an_input():
    x = np.ones((1, 2, 3, 3), np.float32)
    x[0, 1] = np.nan
    assert_like(runtime, use("Resize", x, None, f32([1, 1, 2, 2]), mode="linear"))
