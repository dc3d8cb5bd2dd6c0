"""`as_strided` addresses the storage under a view, and not the view's own elements."""

import pytest
import torch

import quantir
from test.frontend.torch.eager import assert_like_eager, compiled_from


def _windows(x):
    grid = (x * 2).view(3, 4)
    return {
        "offset": torch.as_strided_copy(x[2:], (2, 2), (2, 1), 3),
        "offset_of_the_view": x[2:].as_strided((2, 2), (2, 1)),
        "before_the_view": x[6:].as_strided((3,), (2,), 0),
        "past_the_view": x[:2].as_strided((3,), (4,)),
        "transposed": grid.t().as_strided((2, 3), (1, 2), 1),
        "computed_from_a_transpose": (grid.t() + 1).as_strided((5,), (2,)),
        "one_of_several": grid.split(1)[1].as_strided((2,), (3,)),
        "nested": x.as_strided((4,), (2,), 3).as_strided((2,), (1,)),
    }


def test_an_offset_counts_from_the_start_of_the_storage():
    assert_like_eager(_windows, torch.arange(12.0))


@pytest.mark.slow
def test_an_offset_counts_from_the_same_place_when_the_model_writes_to_a_view():
    def function(x):
        y = x.clone()
        y[2:].mul_(-1)
        return {"written": y, **_windows(y)}

    assert_like_eager(function, torch.arange(12.0))


@pytest.mark.slow
def test_torch_compile_reads_the_same_windows():
    def function(x):
        return x[2:].as_strided((2, 2), (2, 1), 3) + 1, x[6:].as_strided((3,), (2,)) + 1

    x = torch.arange(12.0)
    torch.testing.assert_close(torch.compile(function, backend="quantir", fullgraph=True)(x), function(x))


@pytest.mark.parametrize("x", [torch.arange(12.0)[2:], torch.arange(12.0).view(3, 4).t()])
def test_the_storage_under_an_input_that_is_a_view_is_refused(x):
    with pytest.raises(quantir.UnsupportedError, match="Pass the whole tensor"):
        compiled_from(lambda x: x.as_strided((2,), (1,), 3), x)
