"""Branches, loops and recurrent layers, against eager mode."""

import pytest
import torch
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch.ao import quantization as ao
from torch.export import Dim

import quantir
from e2e_tests.builders import Fn, randn, seeded

slow = pytest.mark.slow
STEPS = ({1: Dim("steps")},)


def assert_matches_eager(model, calls, dynamic_shapes=None, atol=1e-5):
    compiled = quantir.compile(model.eval(), calls[0], dynamic_shapes=dynamic_shapes, cache=False)
    with torch.no_grad():
        for args in calls:
            torch.testing.assert_close(compiled(*args), model(*args), rtol=1e-4, atol=atol)
    return compiled


def test_while_loop_runs_as_often_as_the_values_ask():
    def halve_until_small(m, x):
        start = (torch.zeros((), dtype=torch.int64), x)
        return tuple(torch.while_loop(lambda n, v: v.abs().max() > 1, lambda n, v: (n + 1, v / 2), start))

    assert_matches_eager(Fn(halve_until_small), [(scale * randn(6),) for scale in (50, 0.01, 1e6)])


@slow
def test_a_loop_counts_in_python_numbers_and_shares_a_weight_with_what_follows():
    def function(m, x):
        _, y = torch.while_loop(
            lambda n, v: n < x.shape[0], lambda n, v: (n + 1, (v @ m.w).tanh() * n), (1, x)
        )
        return y @ m.w

    assert_matches_eager(
        Fn(function, w=randn(4, 4)), [(randn(n, 4),) for n in (3, 1, 6)], (({0: Dim("n")},),)
    )


@slow
def test_branches_may_differ_in_size():
    def function(m, x):
        return (
            torch.cond(x.sum() > 0, lambda x: torch.cat([x, x]) @ m.w, lambda x: x[:1] + 1, (x,)).relu() @ m.w
        )

    assert_matches_eager(Fn(function, w=randn(4, 4)), [(randn(3, 4) + shift,) for shift in (2, -2)])


@slow
def test_scan_and_map():
    def function(m, x):
        last, rows = scan(lambda total, row: (total / 2 + row, (total * row).tanh()), torch.ones(4), x)
        return last, map_rows(lambda row, other: row.flip(0) + other, rows, last)

    assert_matches_eager(Fn(function), [(randn(n, 4),) for n in (3, 7)], (({0: Dim("n")},),))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.GRU(5, 8, num_layers=2, batch_first=True),
        pytest.param(lambda: nn.LSTM(5, 8, 2, batch_first=True, bidirectional=True, proj_size=3), marks=slow),
        pytest.param(lambda: nn.RNN(5, 8, batch_first=True, bias=False, bidirectional=True), marks=slow),
        pytest.param(lambda: nn.RNN(5, 8, batch_first=True, nonlinearity="relu"), marks=slow),
    ],
)
def test_a_recurrent_layer_takes_any_number_of_steps(make):
    assert_matches_eager(seeded(make()), [(randn(2, steps, 5),) for steps in (6, 1, 300)], STEPS)


@slow
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
def test_an_exported_program_holds_pytorchs_own_op(layer):
    model, x = seeded(layer(5, 8, bidirectional=True)).eval(), randn(4, 5)
    torch.testing.assert_close(quantir.compile(torch.export.export(model, (x,)))(x), model(x))


@slow
@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_a_dynamically_quantized_layer(layer, dtype):
    """Quantization moves the results by about 1e-2, so a lost step would show."""
    model = nn.Sequential(seeded(layer(16, 16, 2, batch_first=True, bidirectional=True)))
    calls = [(randn(2, steps, 16),) for steps in (3, 1)]
    compiled = assert_matches_eager(ao.quantize_dynamic(model, dtype=dtype), calls, STEPS)
    assert [each.integer for each in compiled.report().contractions] == [dtype == torch.qint8] * 8


@slow
@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_a_dynamically_quantized_cell(cell):
    assert_matches_eager(ao.quantize_dynamic(nn.Sequential(seeded(cell(16, 16)))), [(randn(3, 16),)])
