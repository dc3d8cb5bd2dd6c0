"""Opsets before 7. ONNX Runtime has few of their kernels, so the oracle is NumPy."""

import numpy as np
import pytest

import quantir
from e2e_tests.onnx_builders import Dynamic, randn, use
from test.frontend.onnx.oracles import compiled_results

X, ROW = randn(3, 3, 3), randn(3, seed=1)


def test_old_attributes_keep_their_meaning():
    column = ROW[:, None]
    cases = [
        (use("Add", Dynamic(X), ROW, broadcast=1, axis=1), X + column),
        (use("Mul", X, ROW, broadcast=1, consumed_inputs=[0, 0]), X * ROW),
        (use("Less", X, ROW, broadcast=1, axis=0), column[:, None] > X),
        (use("PRelu", X, ROW), np.where(X < 0, X * column, X)),
        (use("Gemm", X[0], X[1], ROW, broadcast=1), X[0] @ X[1] + ROW),
        (use("Concat", X, X), np.concatenate([X, X], 1)),
        (use("Reshape", X, shape=[0, -1]), X.reshape(3, 9)),
        (use("Cast", X, to="INT32"), X.astype(np.int32)),
        (use("Dropout", X, is_test=1), X),
        (use("Selu", X), 1.0507 * np.where(X > 0, X, 1.6732 * np.expm1(X))),
    ]
    for ours, (_, expected) in zip(compiled_results(*(one for one, _ in cases), opset=1), cases, strict=True):
        np.testing.assert_allclose(ours, expected, 1e-5, 1e-6, strict=True)


def test_training_and_unclear_versions_are_refused():
    with pytest.raises(quantir.UnsupportedError, match=r"Dropout .*training mode.*\n.*Tile .*from opset 6"):
        compiled_results(use("Dropout", X), use("Tile", X, X, X), opset=5)
