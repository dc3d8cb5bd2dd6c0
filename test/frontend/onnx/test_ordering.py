"""Running sums, the largest elements, and the positions of maxima."""

import itertools

import numpy as np
import pytest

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

TIES = ints(i8, 2, 2, 5, 6, lo=0, hi=3).astype(f32)


def test_cumsum_in_each_direction_is_untouched_by_the_element_it_leaves_out():
    inputs = [
        (f32([1, 1e9, np.inf, 2]), Fixed(i64(0))),
        (Dynamic(ints(i32, 2, 3, 2, lo=-9, hi=9)), Fixed(i32(-2))),
        (randn(2, 3), i64(-1)),
        (Dynamic(randn(2, 0)), Fixed(i64(1))),
    ]
    options = itertools.product(inputs, (0, 1), (0, 1))
    assert_like(runtime, *(use("CumSum", *x, exclusive=e, reverse=r) for x, e, r in options))


def test_top_k_keeps_the_order_of_ties_and_the_sign_of_its_type():
    inputs = [
        (TIES[0], Fixed(i64([2]))),
        (Dynamic(TIES[0]), i64([5])),
        (np.uint64([[1, 2**63, 5], [2**64 - 1, 0, 5]]), Fixed(i64([1]))),
        (u8([[200, 3, 100], [1, 255, 100]]), Fixed(i64([2]))),
    ]
    options = itertools.product(inputs, (0, 1))
    assert_like(reference, *(use("TopK", *x, outputs=2, axis=-2, largest=largest) for x, largest in options))
    assert_like(runtime, use("TopK", TIES[0], outputs=2, k=3), opset=9)


@pytest.mark.parametrize("opset", [11, 13])
def test_before_opset_13_an_axis_stands_for_all_from_it_on(opset):
    options = itertools.product(("Hardmax", "Softmax", "LogSoftmax"), ({}, {"axis": 0}, {"axis": -2}))
    assert_like(runtime, *(use(op, Dynamic(TIES), **axis) for op, axis in options), opset=opset)


def test_max_pool_indices_count_through_batches_and_channels():
    windows = [
        (TIES, {"kernel_shape": [2, 2], "strides": [2, 2]}),
        (Dynamic(TIES), {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 2, 1], "ceil_mode": 1}),
        (ints(i8, 2, 2, 5, 6, hi=-126), {"kernel_shape": [2, 3], "dilations": [2, 1], "pads": [1, 1, 1, 1]}),
        (ints(u8, 2, 3, 7), {"kernel_shape": [2], "auto_pad": "SAME_LOWER"}),
        (randn(2, 2, 3, 4, 5), {"kernel_shape": [2, 2, 3], "strides": [1, 2, 1]}),
    ]
    options = itertools.product(windows, (0, 1))
    assert_like(runtime, *(use("MaxPool", x, outputs=2, storage_order=o, **w) for (x, w), o in options))


def test_the_position_of_a_maximum_that_is_nan_is_that_of_the_nan():
    x = f32([[[1, np.nan, 3, 2]]])
    pool = use("MaxPool", x, outputs=2, kernel_shape=[2], strides=[2])
    maxima, positions, top, order = compiled_results(pool, use("TopK", x, Fixed(i64([2])), outputs=2))
    np.testing.assert_array_equal([maxima, top], [[[[np.nan, 3]]]] * 2)
    np.testing.assert_array_equal([positions, order], [[[[1, 2]]]] * 2)


@pytest.mark.parametrize(
    ("one", "cause"),
    [
        (use("TopK", Dynamic(randn(2, 3)), Fixed(i64([5])), outputs=2), "k must be from 0"),
        (use("TopK", randn(2, 3), i64([-1]), outputs=2), "k must be from 0"),
        (use("CumSum", randn(2, 3), i64(2)), "axis is out of range"),
        (use("ArgMax", Dynamic(randn(2, 0)), axis=1, keepdims=0), "axis 1 is empty"),
    ],
)
def test_what_onnx_runtime_rejects_is_rejected(one, cause):
    assert_rejected(one, cause)
