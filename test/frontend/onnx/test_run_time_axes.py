"""Axes, steps and pads that are inputs of the model, against ONNX Runtime."""

import itertools

import numpy as np
import pytest

import quantir
from e2e_tests.onnx_builders import Dynamic, Fixed, f32, i32, i64, randn, runtime, side_by_side, use
from quantir.frontend.onnx import import_onnx
from quantir.ir.traversal import walk
from test.frontend.onnx.oracles import assert_like, assert_rejected

X = randn(2, 3, 4)
LOWEST, HIGHEST = np.iinfo(i64).min, np.iinfo(i64).max


def assert_like_on_each(one, calls):
    model, _ = side_by_side([one])
    compiled, oracle = quantir.compile(model, cache=False), runtime(model)
    for args in calls:
        np.testing.assert_allclose(compiled(*args)[0], oracle(*args)[0], 1e-5, 1e-6, strict=True)


@pytest.mark.parametrize("noop", [0, 1])
def test_one_reduction_serves_any_number_of_axes(noop):
    one = use("ReduceL1", Dynamic(X), Dynamic(i64([0])), noop_with_empty_axes=noop)
    choices = ([], [0], [-1], [2, 0], [0, 1, 2])
    assert_like_on_each(one, [(x, i64(axes)) for x in (X, X[:, :1], X[:, :0]) for axes in choices])


def test_reduced_axes_are_dropped():
    calls = [(X, i64(axes)) for axes in itertools.permutations((0, -2, 2), 2)]
    assert_like_on_each(use("ReduceMean", *calls[0], keepdims=0), calls)


def test_a_slice_takes_any_number_of_axes_and_extreme_bounds():
    bounds = (LOWEST, -4, -1, 0, 2, 9)
    rows = [
        [[start], [end], [-2], [step]] for start in bounds for end in bounds for step in (-2, -1, 1, 2**40)
    ]
    rows += [[[1, -1], [HIGHEST, LOWEST], [2, 0], [2, -1]]]
    calls = [(x, *i64(row)) for x in (X, X[:, :0]) for row in rows]
    assert_like_on_each(use("Slice", *map(Dynamic, calls[0])), calls)


def test_axes_are_added_and_removed_in_any_order():
    assert_like_on_each(use("Unsqueeze", X, i64([0, 0])), [(X, i64(a)) for a in ([0, 1], [4, 1], [-1, -5])])
    x = X.reshape(1, 6, 1, 1, 4)
    assert_like_on_each(use("Squeeze", x, i64([0, 0])), [(x, i64(a)) for a in ([0, 2], [-2, 0], [3, 2])])


@pytest.mark.slow
def test_each_operator_with_each_way_to_give_its_lists():
    kinds = ("L2", "LogSumExp", "Max", "Min", "Prod", "Sum", "SumSquare")
    assert_like(
        runtime,
        *(use(f"Reduce{kind}", X, i64([-1, 0]), keepdims=i % 2) for i, kind in enumerate(kinds)),
        use("ReduceMean", (X * 99).astype(i32), i64([1])),
        *(
            use("Pad", X, i64([1, 2, 2, 0]), f32(7), i32([-1, 1]), mode=m)
            for m in ("constant", "edge", "reflect", "wrap")
        ),
        use("Pad", X, Dynamic(i64([1, -1])), None, Dynamic(i64([1]))),
        use("Pad", X, Dynamic(i64([0, 1, 0, 2, 0, 1]))),
        use("Slice", X, i32([2, 0]), i32([-9, 4]), Fixed(i32([1, 2])), i32([-1, 3])),
        use("Slice", X, i64([1]), i64([9]), None, i64([1])),
        use("Slice", X, Dynamic(i64([1, 1])), Dynamic(i64([2, 3]))),
    )


@pytest.mark.parametrize(
    ("one", "cause"),
    [
        (use("Unsqueeze", X, i64([1, -4])), "named twice"),
        (use("ReduceSum", X, i64([3])), "out of range for rank 3"),
        (use("Squeeze", X, i64([1])), "must have size 1"),
        (use("Slice", X, *i64([[0], [1], [0], [0]])), "step cannot be 0"),
    ],
)
def test_bad_lists_fail_the_call(one, cause):
    assert_rejected(one, cause)


def test_a_rank_that_only_a_run_can_tell_is_refused():
    model, _ = side_by_side([use("ReduceSum", X, Dynamic(i64([0])), keepdims=0)])
    with pytest.raises(quantir.UnsupportedError, match="number of its axes must be fixed"):
        import_onnx(model)


def test_the_graph_is_linear_in_the_rank():
    def ops(rank):
        model, _ = side_by_side([use("ReduceSum", randn(*[2] * rank), i64([0, 1]))])
        return sum(1 for _ in walk(import_onnx(model).module))

    assert ops(12) < 3 * ops(4)
