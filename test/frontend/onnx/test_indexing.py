"""Scatters, NonZero, and indices that are out of range."""

import itertools

import numpy as np
import pytest

import quantir
from e2e_tests.onnx_builders import Dynamic, Fixed, f32, i32, i64, randn, reference, runtime, u8, use
from test.frontend.onnx.oracles import assert_like, assert_rejected, compiled_results

X = randn(3, 4)


def test_scatters_reduce_repeated_indices_with_the_sign_of_their_type():
    values = [
        (u8([200, 3, 100]), u8([5, 250, 130])),
        (np.uint64([2**63 + 1, 3, 100]), np.uint64([5, 2**64 - 1, 130])),
        (i32([-7, 3, 100]), i32([5, -250, 130])),
        (np.array([True, False, False]), np.array([True, True, False])),
    ]
    indices = {"ScatterElements": i32([0, 1, -2]), "ScatterND": i64([[0], [1], [-2]])}
    options = itertools.product(indices, values, ("add", "mul", "max", "min"))
    assert_like(reference, *(use(op, x, indices[op], new, reduction=r) for op, (x, new), r in options))


def test_a_scattered_maximum_or_minimum_keeps_nan():
    inputs = f32([np.nan, 1, 2]), i64([[0], [1]]), f32([5, np.nan])
    assert_like(reference, *(use("ScatterND", *inputs, reduction=r) for r in ("max", "min")))


def test_scatters_of_elements_slices_and_nothing():
    assert_like(
        runtime,
        use("ScatterND", X, i64([1, -1]), f32(7)),
        use("ScatterND", Dynamic(X), Dynamic(i64([[[2]], [[0]]]), (0,)), Dynamic(randn(2, 1, 4, seed=1))),
        use("ScatterND", X, np.zeros((0, 2), i64), randn(0)),
        use("ScatterND", Fixed(X), Fixed(i64([[0, 1]])), Fixed(f32([7]))),
        use("ScatterElements", Dynamic(X), Dynamic(i64([[3, -4], [1, 2]])), Dynamic(randn(2, 2)), axis=-1),
    )
    assert_like(runtime, use("Scatter", X, i64([[2, 0]]), f32([[7, 8]])), opset=10)


def test_non_zero():
    sparse = np.where(randn(2, 3, 4) > 0, f32(np.nan), f32(-0.0))
    inputs = [sparse, Dynamic(X > 0), u8([0, 128]), np.zeros((2, 2), i64), randn(2, 0), Fixed(i32([0, 3]))]
    assert_like(runtime, *(use("NonZero", x) for x in inputs))


def test_non_zero_of_a_scalar_has_no_coordinates():
    results = compiled_results(use("NonZero", f32(3)), use("NonZero", f32(0)))
    assert [(result.dtype, result.shape) for result in results] == [(i64, (0, 1)), (i64, (0, 0))]


def test_scatter_nd_rejects_an_index_past_the_end_of_an_inner_axis():
    with pytest.raises(quantir.InputError, match="out of range"):
        compiled_results(use("ScatterND", X, i64([[0, 5]]), randn(1)))


@pytest.mark.parametrize(
    ("one", "cause"),
    [
        (use("ScatterND", X, i64([[-4]]), randn(1, 4), reduction="add"), "out of range"),
        (use("ScatterND", X, i64([[1]]), Dynamic(randn(1, 3))), "must have .1, 4."),
        (use("ScatterElements", X, Fixed(i64([[4]])), randn(1, 1), axis=1), "out of range"),
        (use("ScatterElements", X, i64([[2**32]]), randn(1, 1)), "out of range"),
        (use("ScatterElements", Dynamic(randn(0)), i64([0]), randn(1)), "out of range"),
        (use("Gather", X, i64([3])), "out of range"),
        (use("GatherElements", X, i64([[-5]]), axis=1), "out of range"),
        (use("GatherND", X, i64([[0, 4]])), "out of range"),
        (use("GatherND", X, i64([[0], [1]]), batch_dims=1), "batch axis"),
        (use("Range", f32(0), f32(1), f32(0)), "delta is 0"),
    ],
)
def test_what_onnx_runtime_rejects_is_rejected(one, cause):
    assert_rejected(one, cause)
