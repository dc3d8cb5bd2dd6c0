"""The corners of arithmetic, data movement and resampling: signs, old opsets and empty tensors."""

import itertools

import numpy as np
import onnx
import pytest

import quantir
from e2e_tests.onnx_builders import (
    Dynamic,
    Fixed,
    f32,
    i8,
    i32,
    i64,
    ints,
    randn,
    reference,
    runtime,
    u8,
    use,
)
from test.frontend.onnx.oracles import assert_like, assert_rejected, compiled_results


def test_shifts_bring_in_zeros_and_lose_every_bit_past_the_width():
    def shifts(dtype):
        bits, top = np.iinfo(dtype).bits, np.iinfo(dtype).max
        x, counts = (
            np.array([[top], [top // 2 + 1], [4]], dtype),
            np.array([0, 1, bits - 1, bits, top], dtype),
        )
        return [use("BitShift", x, counts, direction=direction) for direction in ("LEFT", "RIGHT")]

    assert_like(reference, *shifts(u8), *shifts(np.uint32), *shifts(np.uint64))


def test_a_float_remainder_is_exact():
    a, b = np.float64([[1e18], [-1e17], [1.0], [-0.0], [np.inf]]), np.float64([3.7, -0.1, 0, -np.inf])
    results = compiled_results(use("Mod", a, b, fmod=1), use("Mod", a, b), opset=28)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(results, [np.fmod(a, b), np.mod(a, b)])


def test_products_of_plain_integers_wrap():
    a, b = ints(i32, 2, 3, 4), ints(i32, 4, 5, seed=2)
    small = [ints(i64, *shape, lo=-99, hi=99) for shape in ((4, 3), (5, 4), (5,))]
    assert_like(
        reference,
        *(use("MatMul", *pair) for pair in ((a, b), (a[0, 0], b), (a, b[:, 0]), (Dynamic(a), Dynamic(b)))),
        use("MatMul", a.astype(np.uint64), b.astype(np.uint64)),
        use("Gemm", *small, transA=1, transB=1, alpha=0.5, beta=2.0),
    )


def test_integer_powers_keep_every_bit_and_the_sign():
    bases, exponents = [3, -3, 2, 0, 0, -1, 1, -1, 2], [39, 39, 62, 64, 0, 2**40 + 1, -5, -3, -1]
    exact, real = compiled_results(
        use("Pow", i64(bases), i64(exponents)), use("Pow", f32([-1, -1, -2]), i64([2**25 + 1, 2**25, 5]))
    )
    assert exact.tolist() == [3**39, -(3**39), 2**62, 0, 1, -1, 1, -1, 0]
    assert real.tolist() == [-1, 1, -32]


def test_the_largest_integers_do_not_overflow_on_the_way():
    x, top = randn(3, 4), np.iinfo(i64).max
    assert_like(
        runtime,
        use("ReduceMean", i32([[2**31 - 1, 2**31 - 1, 5]])),
        use("Trilu", x, i64(top)),
        use("Slice", Dynamic(x), *map(Fixed, i64([[0], [9], [1], [top]]))),
        use("Slice", Dynamic(x), *map(Fixed, i64([[top], [-top], [1], [-top - 1]]))),
    )


def test_a_symbolic_size_is_scaled_in_float32():
    scales = [Fixed(f32([1, scale])) for scale in (0.7, 1.3, 0.9999, 1 / 3)]
    assert_like(
        runtime, *(use("Resize", Dynamic(randn(1, 90)), None, s, nearest_mode="floor") for s in scales)
    )


def test_a_quantized_average_pool_counts_the_padding_of_ceil_mode():
    """Its codes are multiples of every window's size, so that no mean is rounded."""

    def pool(rank, **options):
        x, parameters = 216 * ints(u8, *[3] * (2 + rank), hi=1), [Fixed(f32(0.5)), Fixed(u8(0))] * 2
        window = {"kernel_shape": [3] * rank, "strides": [2] * rank, "pads": [1] * rank + [0] * rank}
        return use(
            "QLinearAveragePool", x, *parameters, domain="com.microsoft", ceil_mode=1, **window, **options
        )

    options = itertools.product((1, 2, 3), (0, 1), (0, 1))
    assert_like(runtime, *(pool(rank, count_include_pad=i, channels_last=last) for rank, i, last in options))


def test_empty_tensors():
    assert_like(
        runtime,
        use("Tile", Dynamic(randn(2, 3)), Fixed(i64([0, 1]))),
        use("Tile", randn(2, 3), i64([2, 0])),
        use("Split", randn(0, 4), outputs=2, axis=1, num_outputs=2),
        use("Split", Dynamic(randn(0, 4)), Fixed(i64([0, 4])), outputs=2, axis=1),
        use("Concat", randn(0, 2), randn(0, 3), axis=1),
        use("Slice", randn(0, 4), *map(Fixed, i64([[1], [3], [1]]))),
        use("Pad", randn(0, 2), Fixed(i64([1, 0, 0, 1]))),
        use("Gather", randn(0, 4), Fixed(i64(2)), axis=1),
        use("Transpose", randn(0, 2, 3)),
        use("Reshape", Dynamic(randn(0, 4)), Fixed(i64([2, 0])), allowzero=1),
        use("ReduceSum", randn(2, 0), Fixed(i64([1]))),
        use("MatMul", randn(2, 0), randn(0, 3)),
        use("Softmax", randn(2, 0)),
        use("Hardmax", randn(0, 2)),
        use("TopK", randn(2, 3), Fixed(i64([0])), outputs=2),
    )


def test_a_backward_slice_from_before_the_start_takes_the_first_element():
    bounds = i64([[-9], [-20], [0], [-1]])
    assert_like(runtime, *(use("Slice", x, *map(Fixed, bounds)) for x in (randn(4), Dynamic(randn(4)))))


def test_nearest_resize_at_opset_10_shrinks_as_onnx_runtime_does():
    options = itertools.product(("nearest", "linear"), (Fixed, np.asarray), ([0.6, 0.6], [1.5, 0.4]))
    uses = [use("Resize", randn(1, 1, 5, 7), given(f32([1, 1, *s])), mode=mode) for mode, given, s in options]
    assert_like(runtime, *uses, opset=10)


def test_grid_sample_reads_nothing_outside_and_interpolates_integers():
    grid = f32([[[[-3, -3], [0.25, 0.5], [3, 0.1]]]])
    images = f32([[[[np.inf, 1, 1], [1, 2, 3], [4, 5, 6]]]]), i32([[[[0, 100], [200, 300]]]])
    real, integer = compiled_results(*(use("GridSample", image, grid) for image in images))
    assert (real.ravel().tolist(), integer.ravel().tolist()) == ([0, 4.625, 0], [0, 275, 0])


def test_attributes_of_old_opsets():
    x, statistics = randn(2, 3, 4), [Fixed(np.abs(randn(3, 4, seed=i))) for i in range(4)]
    assert_like(
        runtime,
        use("BatchNormalization", x, *statistics, spatial=0, momentum=0.5),
        use("Clip", x, min=-0.5),
        use("Pad", x, pads=[0, 1, 0, 0, 0, 2], mode="edge", value=3.0),
        use("Upsample", randn(1, 1, 2, 3), scales=[1.0, 1.0, 1.5, 2.0]),
        use("Dropout", x, ratio=0.3),
        use("GlobalLpPool", x, p=3),
        use("MaxPool", x, kernel_shape=[2], auto_pad="VALID", pads=[1, 1]),
        opset=7,
    )


def test_per_axis_quantization_along_a_symbolic_axis_can_be_unsqueezed():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21]>
        requantize (float[2, channels] x) => (int8[1, 2, channels] y)
        <float[3] scales = {0.125, 0.25, 0.5}, int8[3] zeros = {1, 2, 3}, float scale = {0.125},
         int8 zero = {0}, int64[1] axes = {0}>
        {
            codes = QuantizeLinear<axis = 1>(x, scales, zeros)
            real = DequantizeLinear<axis = 1>(codes, scales, zeros)
            batch = Unsqueeze(real, axes)
            y = QuantizeLinear(batch, scale, zero)
        }
    """)
    np.testing.assert_array_equal(
        quantir.compile(model)(randn(2, 3)), runtime(model)(randn(2, 3)), strict=True
    )


@pytest.mark.parametrize(
    ("one", "cause", "opset"),
    [
        (use("Expand", randn(3), i64([2])), "does not broadcast", 21),
        (use("Tile", randn(3), i64([-1])), "negative", 21),
        (use("Split", randn(5), outputs=2), "equal parts", 13),
        (use("Div", ints(i8, 2), i8([1, 0])), "divided by zero", 21),
        (use("Div", Fixed(i32([1, 2])), Fixed(i32([1, 0]))), "divided by zero", 21),
        (use("Mod", Dynamic(i32([1, 2])), Fixed(i32(0))), "divided by zero", 21),
        (use("Pad", randn(2), Fixed(i64([1, 0])), i32(1)), "padding is int32", 21),
        (use("Conv", randn(1, 1, 5), randn(1, 1, 3), kernel_shape=[2]), "kernel_shape", 21),
        (use("DepthToSpace", randn(1, 4, 1, 1), blocksize=2, mode="RCD"), "mode is 'RCD'", 21),
        (use("Resize", randn(2, 2), None, Fixed(f32([1, 0]))), "positive", 21),
        (use("Resize", randn(2, 2), None, Fixed(f32([1, 2])), Fixed(i64([2, 3]))), "both", 21),
    ],
)
def test_what_onnx_runtime_rejects_is_rejected(one, cause, opset):
    assert_rejected(one, cause, opset)
