"""Operators whose results have sizes that depend on values."""

import itertools

import numpy as np
import pytest

import quantir
from e2e_tests.configs.linalg import Main
from e2e_tests.onnx_builders import Dynamic, Fixed, f32, i64, make_model, node, randn, reference, runtime, use
from quantir.ir.context import entered
from test.frontend.onnx.oracles import assert_like, assert_rejected


def detections(images, classes, count):
    """Corners in any order, and scores with ties."""
    corners = randn(images, count, 2, seed=count) * 2
    boxes = np.concatenate([corners, corners + randn(images, count, 2, seed=1) * 3], -1)
    return {"boxes": boxes, "scores": randn(images, classes, count, seed=2).round(1)}


def suppression(feeds, shapes=None, **attributes):
    nodes = [node("NonMaxSuppression", list(feeds), ["y"], **attributes)]
    return make_model(nodes, feeds, shapes=shapes)


@pytest.mark.parametrize(
    ("center", "floor"), [(0, {"floor": f32([0.2])}), pytest.param(1, {}, marks=pytest.mark.slow)]
)
def test_suppression_of_any_number_of_boxes_with_limits_given_at_run_time(center, floor):
    def feeds(sizes, most, overlap):
        return detections(*sizes) | {"most": i64([most]), "overlap": f32([overlap])} | floor

    shapes = {"boxes": ["b", "n", 4], "scores": ["b", "c", "n"]}
    model = suppression(feeds((1, 1, 1), 1, 0), shapes, center_point_box=center)
    compiled, oracle = quantir.compile(model, cache=False, threads=2), runtime(model)
    for case in itertools.product([(1, 1, 1), (2, 3, 70), (1, 2, 900)], [0, 3, 2**63 - 1], [0, 0.3, 1]):
        inputs = feeds(*case).values()
        np.testing.assert_array_equal(compiled(*inputs)[0], oracle(*inputs)[0], str(case), strict=True)
    assert compiled(*feeds((1, 2, 0), 5, 0.5).values())[0].shape == (0, 3)
    with pytest.raises(quantir.InputError, match="iou_threshold"):
        compiled(*feeds((1, 1, 4), 5, 1.5).values())


def test_stock_passes_run_the_lowering_of_suppression():
    feeds = detections(2, 2, 20) | {"most": i64([6]), "overlap": f32([0.1]), "floor": f32([-0.5])}
    model = suppression(feeds)
    with entered(module := quantir.lower(model)):
        (chosen,) = Main(module)(list(feeds.values()))
    np.testing.assert_array_equal(chosen, runtime(model)(*feeds.values())[0])


def test_suppression_without_a_limit_keeps_nothing_and_needs_a_score_for_each_box():
    boxes, scores = detections(1, 2, 5).values()
    assert_like(runtime, use("NonMaxSuppression", boxes, scores))
    assert_rejected(use("NonMaxSuppression", boxes, scores[..., :4], Fixed(i64([2]))), "number of boxes")


def test_compaction_across_blocks():
    model = make_model([node("NonZero", ["x"], ["y"])], {"x": np.ones(1, bool)}, shapes={"x": ["n"]})
    compiled = quantir.compile(model, cache=False, threads=2)
    for size, floor in itertools.product([0, 1, 2047, 2048, 2049, 20_000], [-9, 0, 3, 9]):
        mask = randn(size) > floor
        np.testing.assert_array_equal(compiled(mask)[0], np.flatnonzero(mask)[None])


def test_routines_take_sizes_that_are_zero_at_run_time():
    nodes = [
        node("TopK", ["x", "k"], ["top", "at"]),
        node("CumSum", ["x", "zero"], ["down"]),
        node("CumSum", ["x", "one"], ["across"]),
        node("Unique", ["x"], ["distinct"]),
    ]
    outputs, feeds = ["top", "at", "down", "across", "distinct"], {"x": randn(2, 3), "k": i64([1])}
    model = make_model(nodes, feeds, outputs, {"x": ["m", "n"]}, zero=i64(0), one=i64(1))
    compiled = quantir.compile(model, cache=False)
    for rows, size, k in [(0, 5, 2), (3, 0, 0), (3, 5, 0), (1, 1, 1)]:
        x = randn(rows, size)
        order = (-x).argsort(stable=True)[:, :k]
        expected = np.take_along_axis(x, order, 1), order, x.cumsum(0), x.cumsum(1), np.unique(x)
        for ours, theirs in zip(compiled(x, i64([k])), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, 1e-5, strict=True)


def test_compress_takes_a_short_condition():
    x, mask = randn(3, 4), np.array([False, True, True])
    assert_like(runtime, use("Compress", Dynamic(x), Dynamic(mask), axis=-1), use("Compress", x, mask))


@pytest.mark.parametrize("ordered", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_unique_elements_and_rows(ordered):
    x = (randn(40, 9) > 1.3).astype(i64) - 1
    assert_like(
        runtime,
        use("Unique", Dynamic(randn(5, 60).round(1)), outputs=4, sorted=ordered),
        use("Unique", x[:, :2], outputs=4, sorted=ordered, axis=0),
        use("Unique", Dynamic(x.T.copy()), outputs=4, sorted=ordered, axis=-1),
    )


def test_unique_of_nothing_and_of_nans():
    assert_like(reference, *(use("Unique", x, outputs=4) for x in (randn(0), f32([np.nan, 1, np.nan, 0]))))
