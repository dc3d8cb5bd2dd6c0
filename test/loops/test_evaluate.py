"""Constants are read through views where the index is linear, and through arrays of indices elsewhere."""

import numpy as np
import pytest

from quantir.loops import evaluate as evaluation
from quantir.loops.expr import BF16, BOOL, I8, I32, Reduce, at_least, const, guard
from quantir.loops.index import Var, index
from quantir.loops.tensors import Constant

DATA = np.random.default_rng(0).integers(-9, 9, (6, 10))
ROWS, COLUMNS = np.ogrid[:5, :3]


@pytest.fixture(autouse=True)
def several_slabs(monkeypatch):
    monkeypatch.setattr(evaluation, "_SLAB", 7)


@pytest.mark.parametrize("dtype", [I8, BF16, BOOL])
@pytest.mark.parametrize(
    "at",
    [
        lambda i, j: (j, i),
        lambda i, j: (i + 1, j * 3 + 2),
        lambda i, j: (i * -1 + 5, j * -2 + 9),
        lambda i, j: (j, i + j),
        lambda i, j: (2, j),
        lambda i, j: (4, 7),
        lambda i, j: (i // 2, j * i),
    ],
    ids=["transposed", "strided", "reversed", "overlapping", "broadcast", "one element", "not linear"],
)
def test_a_load_reads_what_numpy_does(at, dtype):
    data, (i, j) = DATA.astype(dtype), (Var(5), Var(3))
    result = evaluation.evaluate([i, j], Constant(data)[at(index(i), index(j))])
    np.testing.assert_array_equal(result, np.broadcast_to(data[at(ROWS, COLUMNS)], (5, 3)), strict=True)


def test_a_guarded_load_may_lie_out_of_bounds():
    i, data = Var(9), DATA.astype(I32)
    padded = guard(at_least(i, 3), Constant(data)[index(i) - 3, 1], const(0, I32))
    np.testing.assert_array_equal(evaluation.evaluate([i], padded), np.pad(data[:, 1], (3, 0)))


@pytest.mark.parametrize("length", [0, 1, 10])
def test_a_sum_over_a_view(length):
    i, k, data = Var(6), Var(length), DATA.astype(I32)
    total = Reduce("arith.addi", (k,), Constant(data)[i, k], const(0, I32))
    np.testing.assert_array_equal(evaluation.evaluate([i], total), data[:, :length].sum(1))
