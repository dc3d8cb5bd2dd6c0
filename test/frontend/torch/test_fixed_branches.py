"""An `if` on a tensor compiles when the model's own tensors decide it, and only then."""

import pytest
import torch
from torch import nn

import quantir


class Flagged(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.function = forward
        self.step = nn.Parameter(torch.tensor([0.5, 2.0]))
        self.register_buffer("calls", torch.ones(1))

    def forward(self, x):
        return self.function(self, x)


def on_state(m, x):
    if m.calls == 0 or not torch.allclose(m.step * 2, torch.tensor([1.0, 4.0]).type_as(x)):
        return -x
    return x * m.step if (m.step > 0).all() else x


def counting_afterwards(m, x):
    y = x * 2 if m.calls > 1 else x
    m.calls[:1].add_(1)
    return y


def counting_first(m, x):
    m.calls += 1
    return x * 2 if m.calls > 2 else x


def assigning(m, x):
    y = x * 2 if m.calls > 1 else x
    m.calls = m.calls + 1
    return y


@pytest.mark.parametrize("calls", [0, 1])
def test_a_branch_on_parameters_and_buffers_follows_their_values(calls):
    model, x = Flagged(on_state), torch.tensor([3.0, 5.0])
    model.calls.fill_(calls)
    torch.testing.assert_close(quantir.compile(model, (x,))(x), model(x), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        (counting_afterwards, "branches on `calls` and also writes to it"),
        (assigning, "branches on `calls` and also writes to it"),
        (counting_first, "depend on the values"),
        (lambda m, x: x if (x * m.step).sum() > 0 else -x, "depend on the values"),
        (lambda m, x: x if torch.rand(()) < m.calls else -x, "depend on the values"),
    ],
)
def test_a_branch_that_may_go_another_way_later_is_refused(forward, words):
    model = Flagged(forward)
    with pytest.raises(quantir.UnsupportedError, match=words):
        quantir.compile(model, (torch.ones(2),))
    assert model.calls == 1
