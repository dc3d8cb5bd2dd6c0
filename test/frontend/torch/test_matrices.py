"""Factorizations and solvers, at symbolic sizes and on matrices that they must reject."""

import pytest
import torch
from torch import linalg
from torch.export import Dim

import quantir
from e2e_tests.builders import randn
from test.frontend.torch.eager import assert_like_eager, compiled_from

BATCH, ROWS = Dim("batch"), Dim("rows")


@pytest.mark.slow
def test_square_matrices_of_any_size():
    def function(a):
        spread = a @ a.mT + torch.eye(a.shape[-1])
        return linalg.inv(a), linalg.det(a), linalg.cholesky(spread), linalg.matrix_exp(a), linalg.eigvalsh(a)

    compiled = compiled_from(
        function, randn(2, 3, 3).double(), dynamic_shapes=(({0: BATCH, 1: ROWS, 2: ROWS},),)
    )
    for shape in (3, 2, 2), (1, 17, 17), (2, 1, 1):
        a = randn(*shape).double()
        torch.testing.assert_close(compiled(a), function(a), rtol=1e-9, atol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, -1])
def test_tall_and_wide_matrices_of_any_size(order):
    def function(a):
        return *linalg.qr(a), *linalg.lu(a), linalg.svdvals(a), linalg.pinv(a)

    compiled = compiled_from(
        function, randn(*(4, 3)[::order]).double(), dynamic_shapes=(({0: Dim.AUTO, 1: Dim.AUTO},),)
    )
    for shape in (9, 4), (31, 30), (3, 2):
        a = randn(*shape[::order]).double()
        torch.testing.assert_close(compiled(a), function(a), rtol=1e-9, atol=1e-10)


@pytest.mark.slow
def test_singular_matrices():
    def function(a):
        return {
            "det": linalg.slogdet(a),
            "lu": linalg.lu_factor_ex(a),
            "minor": linalg.cholesky_ex(a).info,
            "qr": linalg.qr(a[:2]),
            "pinv": linalg.pinv(a),
            "rank": linalg.matrix_rank(a),
        }

    a = torch.tensor([[[0.0] * 3] * 3, [[1, 0, 2], [0, 0, 0], [3, 0, 1]], [[1, 2, 4], [2, 4, 8], [4, 8, 16]]])
    assert_like_eager(function, a, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "message"),
    [(linalg.inv, "singular"), (linalg.cholesky, "not positive definite"), (linalg.svdvals, "not finite")],
)
def test_a_call_fails_where_eager_mode_raises(function, message):
    compiled = compiled_from(function, torch.eye(3))
    with pytest.raises(quantir.Error, match=message):
        compiled(torch.full((3, 3), torch.nan if function is linalg.svdvals else 1.0))


def test_singular_vectors_are_refused():
    with pytest.raises(quantir.UnsupportedError, match="signs of its singular vectors"):
        compiled_from(linalg.svd, randn(3, 3))
