"""Float sums over long axes, folded and compiled, against sums in float64."""

import numpy as np
import pytest

from e2e_tests.onnx_builders import Fixed, f16, f32, i64, use
from test.frontend.onnx.oracles import compiled_results

ROWS = 500_000


@pytest.mark.parametrize("given", [Fixed, np.asarray], ids=["folded", "compiled"])
def test_sums_means_and_running_sums_lose_only_their_last_bits(given):
    x, first = np.full((ROWS, 2), 0.1, f32), Fixed(i64([0]))
    exact = np.arange(1, ROWS + 1)[:, None] * x.astype(np.float64)
    total, mean, running, halves = compiled_results(
        use("ReduceSum", given(x), first),
        use("ReduceMean", given(x), first),
        use("CumSum", given(x), Fixed(i64(0))),
        use("Einsum", given(np.ones((5000, 2), f16)), equation="ij->j"),
    )
    for ours, theirs in ((total, exact[-1:]), (mean, x[:1]), (running, exact)):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6)
    assert halves.tolist() == [5000, 5000]
