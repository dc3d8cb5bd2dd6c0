"""IR that an earlier release printed still compiles, at each of its stages."""

from pathlib import Path

import numpy as np
import pytest

import quantir
from e2e_tests.builders import randn
from test.frontend.mlir.saved_model import MODEL


@pytest.mark.parametrize("stage", ["imported", pytest.param("optimized", marks=pytest.mark.slow)])
def test_ir_with_torch_and_linalg_ops_gives_the_models_answer(stage):
    compiled = quantir.compile(Path(__file__).parent / "saved" / f"{stage}.mlir")
    x = randn(3, 2, 6, 6)
    for actual, expected in zip(compiled(x.numpy()), MODEL(x), strict=True):
        np.testing.assert_allclose(actual, expected, atol=4e-3 if actual.dtype == np.float16 else 2e-5)
    assert compiled.program.contractions[0].integer
