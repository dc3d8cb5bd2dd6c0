"""Each op is folded in NumPy and lowered to linalg. Both must agree, and with NumPy's own function."""

import numpy as np
import pytest

from quantir import graph
from quantir.arithmetic.functions import FUNCTIONS, kind_of
from quantir.dialects.emitter import IrBuilder
from quantir.errors import ShapeError
from quantir.graph import (
    Builder,
    Value,
    attention,
    composites,
    control_flow,
    movement,
    ordering,
    pooling,
    reductions,
)
from quantir.graph.casts import cast
from test import modules

DTYPES = ("float32", "int8", "uint8", "int64", "bool")
EDGES = np.array([0, 1, -1, 2, 7, 8, 100, -100, -127, 0.5, -0.25, 1.5, np.inf, -np.inf, np.nan])
RNG = np.random.default_rng(0)


def compiled(function, *arrays, dynamic=False):
    def body(*arguments):
        g = IrBuilder()
        results = function(g, *(g.wrap(x, array.dtype) for x, array in zip(arguments, arrays, strict=True)))
        return [g.unwrap(result) for result in results]

    return modules.run(body, *arrays, dynamic=dynamic)


def folded(function, *arrays):
    g = Builder(folds_all=True)
    return [result.contents() for result in function(g, *map(g.constant, arrays))]


def assert_close(actual, expected, names):
    for got, wanted, name in zip(actual, expected, names, strict=True):
        assert got.shape == wanted.shape, name
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(got, wanted, rtol=3e-6, atol=3e-7, err_msg=str(name))
        else:
            np.testing.assert_array_equal(got.view(wanted.dtype), wanted, err_msg=str(name))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_function_is_lowered_to_what_is_folded(dtype):
    is_float = dtype == "float32"
    a = (EDGES if is_float else EDGES[:9].astype(np.int64)).astype(dtype)[:, None]
    b = a.T if is_float or dtype == "bool" else a.T[:, 1:]  # An integer division by zero fails.
    names = [name for name, function in FUNCTIONS.items() if kind_of(a.dtype) in function.kinds]

    def every(g, *operands):
        return [g.map(name, *operands[: FUNCTIONS[name].arity]) for name in names]

    assert_close(compiled(every, a, b), folded(every, a, b), names)


@pytest.mark.parametrize("source", ["float64", "int8", "uint8", "uint32", "bool"])
def test_a_cast_is_numpys(source):
    x = (
        np.array([0, 1, 100, 127.9] if source == "float64" else [0, 1, 100, -1, -128])
        .astype(np.int64)
        .astype(source)
    )
    targets = ("float32", "float64", "int8", "uint8", "int32", "uint32", "int64", "uint64", "bool")

    def casts(g, x):
        return [cast(g, x, target) for target in targets]

    for results in (compiled(casts, x), folded(casts, x)):
        assert_close(results, [x.astype(target) for target in targets], targets)


@pytest.mark.parametrize("dynamic", [False, True])
def test_movement_reductions_and_pools_equal_numpy(dynamic):
    x, at = RNG.integers(0, 255, (3, 6, 5)).astype(np.uint8), RNG.integers(0, 6, (3, 2, 5))
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 0)]), 3, 2)[:, :, ::2]
    cases = {
        "take": (lambda g, x, at: movement.take(g, x, at, 1), np.take(x, at, 1)),
        "take_along": (lambda g, x, at: movement.take_along(g, x, at, 1), np.take_along_axis(x, at, 1)),
        "backwards": (lambda g, x, at: movement.narrow(g, x, 1, 4, 3, -2), x[:, 4::-2]),
        "maximum": (
            lambda g, x, at: reductions.reduce(g, "maximum", x, [0, 2]),
            x.max((0, 2), keepdims=True),
        ),
        "minimum": (lambda g, x, at: reductions.reduce(g, "minimum", x, [1], keep=False), x.min(1)),
        "pool": (
            lambda g, x, at: pooling.pool(g, "maximum", x, [pooling.Axis(x.shape[2], 3, 2, low=1)]),
            windows.max(3),
        ),
        "scan": (lambda g, x, at: reductions.scan(g, "add", x, 1), x.cumsum(1, dtype=np.uint8)),
        "running_maximum": (
            lambda g, x, at: reductions.scan(g, "maximum", x, 1),
            np.maximum.accumulate(x, 1),
        ),
        "arg_scan": (
            lambda g, x, at: movement.take_along(g, x, ordering.arg_scan(g, "minimum", x, 1), 1),
            np.minimum.accumulate(x, 1),
        ),
        "top_k": (lambda g, x, at: ordering.top_k(g, x, 1, 2, False), x.argsort(1, stable=True)[:, :2]),
        "rank": (lambda g, x, at: ordering.position_at_rank(g, x, 1, 3), x.argsort(1, stable=True)[:, 3:4]),
        "search": (
            lambda g, x, at: ordering.search_sorted(g, g.constant(np.arange(0, 250, 9), np.uint8), x, True),
            np.arange(0, 250, 9).searchsorted(x, "right"),
        ),
        "argsort": (lambda g, x, at: reductions.argsort(g, x, 2, False), x.argsort(2, stable=True)),
    }

    def every(g, *operands):
        return [build(g, *operands) for build, _ in cases.values()]

    expected = [array for _, array in cases.values()]
    assert_close(compiled(every, x, at, dynamic=dynamic), expected, cases)
    assert_close(folded(every, x, at), expected, cases)


@pytest.mark.parametrize(("dynamic", "causal"), [(False, False), (False, True), (True, True)])
def test_composites_equal_their_formulas(dynamic, causal):
    q, k, v = (RNG.normal(size=(2, heads, 5, 8)).astype(np.float32) for heads in (1, 3, 3))
    bias = RNG.normal(size=(1, 5)).astype(np.float32)
    scores = np.tanh(q.astype(np.float64) @ k.mT * 0.3 / 2) * 2 + bias
    powers = np.exp(np.where(np.tri(5, dtype=bool) | (not causal), scores, -np.inf))
    expected = [
        powers / powers.sum(-1, keepdims=True) @ v,
        (k - k.mean((2, 3), keepdims=True)) / np.sqrt(k.var((2, 3), keepdims=True) + 0.5),
        k - np.log(np.exp(k.astype(np.float64)).sum(2, keepdims=True)),
        k / np.sqrt((k * k).mean(-1, keepdims=True) + 0.5),
    ]

    def every(g, q, k, v, bias):
        return [
            attention.attend(g, [q, k, v], [bias], scale=0.3, softcap=2, causal=causal),
            composites.normalize(g, k, [2, 3], 0.5),
            composites.softmax(g, k, [2], log=True),
            composites.normalize(g, k, [-1], 0.5, centre=False),
        ]

    for results in (compiled(every, q, k, v, bias, dynamic=dynamic), folded(every, q, k, v, bias)):
        assert_close(results, expected, ["attention", "layer_norm", "log_softmax", "rms_norm"])


@pytest.mark.parametrize("taken", [False, True])
def test_a_branch_runs_the_arm_that_is_taken(taken):
    x = np.arange(3, dtype=np.float32)

    def choose(g, flag, x):
        return control_flow.branch(
            g, flag, lambda: [movement.concatenate(g, [x, x], 0)], lambda: [g.map("add", x, 1)]
        )

    (result,) = compiled(choose, np.array(taken), x, dynamic=True)
    np.testing.assert_array_equal(result, np.tile(x, 2) if taken else x + 1)


def test_what_fails_at_run_time_is_not_folded():
    g = Builder()
    table = g.constant([10, 20])
    assert movement.take(g, table, g.constant([1, 0]), 0).contents().tolist() == [20, 10]
    assert not movement.take(g, table, g.constant([2]), 0).is_known
    assert not movement.take(g, table, g.constant([-1]), 0).is_known
    assert not g.map("divide", table, 0).is_known


@pytest.mark.parametrize(
    ("op", "shapes", "message"),
    [
        (graph.elementwise.Elementwise("exp"), [(2,), (2,)], "no function 'exp' of 2 operands"),
        (graph.elementwise.Elementwise("add"), [(2, 3), (3,)], "rank 0 or the result's"),
        (graph.elementwise.Elementwise("xor"), [(2,), (2,)], "not defined on float32"),
        (reductions.Reduce("add", (1, 0)), [(2, 3)], "must ascend"),
        (reductions.Reduce("subtract", (0,)), [(2, 3)], "must be one of add"),
        (composites.Softmax((2,)), [(2, 3)], "out of range"),
        (attention.Attention(), [(4, 2, 8), (3, 2, 8), (3, 2, 8)], "4 query heads do not divide among 3"),
        (attention.Attention(), [(2, 8), (3, 8), (3, 8), (2, 2)], "mask has shape"),
    ],
)
def test_a_shape_rule_refuses(op, shapes, message):
    with pytest.raises(ShapeError, match=message):
        op.infer(*(Value(np.dtype(np.float32), shape) for shape in shapes))
