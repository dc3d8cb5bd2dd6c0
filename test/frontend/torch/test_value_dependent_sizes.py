"""Sizes that depend on the values in a tensor. The calls of each model keep some, no and all rows."""

import math
import resource
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import quantir
from e2e_tests.builders import randn
from test.frontend.torch.eager import compiled_from

W = randn(3, 4)
CALLS = [
    (randn(6, 4) + shift, torch.tensor(numbers))
    for shift, numbers in [(0, [1, 2, 3, 3, 1, 1]), (-9, [4, 0, 2, 0, 0, 3]), (9, [2, 2, 2, 1, 4, 0])]
]


def write_through_masks(x, i):
    y = x.clone()
    y[y > 0] = y[y > 0] * 2
    y[i > 1] = W[0]
    y[:, x[0] > 0] += 1
    return y, x.masked_scatter(x[:, :1] > 0, -x[x[:, 0] > 0])


def on_rows(function):
    return lambda x, i: function(x[x[:, 0] > 0], x)


def by_numbers(x, i):
    n, m = i[0].item(), i[1].item()
    return x[:n] * n, x[n:m], x[n - 3 :: 2], x[n], torch.zeros(n + 1), torch.arange(n), n * m


def mask_in_a_branch(x, i):
    rows = x[x[:, 0] > 0]
    return torch.cond((x[:, 0] > 0).any(), lambda y: y[y > 1], lambda y: y.sum(0), (rows,)).sin()


QUICK = {
    "linear": on_rows(lambda y, x: (F.linear(y, W).relu(), y.shape[0])),
    "nonzero": lambda x, i: ((x > 0).nonzero(), x[0].masked_select(x > 0)),
}
SLOW = {
    "numbers": by_numbers,
    "where": lambda x, i: (torch.where(x > 0), x.argwhere(), i[0].nonzero(), x[i > 1, 1]),
    "writes": write_through_masks,
    "unique": lambda x, i: (i.unique(True, True, True), (x > 0).unique(dim=0, return_inverse=True)),
    "consecutive": lambda x, i: (i.unique_consecutive(True, True), (x > 0).unique_consecutive(dim=1)),
    "bincount": lambda x, i: (i.bincount(), i.bincount(x[:, 0], 7), i[i > 3].bincount()),
    "repeat": lambda x, i: (
        x.repeat_interleave(i, 0),
        x.repeat_interleave(i[1]),
        i.repeat_interleave(i[1].item()),
    ),
    "split": lambda x, i: (
        x.tensor_split(i[:2]),
        x.split([i[0].item(), 6 - i[0].item()]),
        x.narrow(0, i[0], 2),
    ),
    "respelled": lambda x, i: (F.one_hot(i), torch.equal(i, i.flip(0)), x.allclose(x), torch.combinations(i)),
    "floats": lambda x, i: (torch.ones(math.ceil(x.abs().max().item())), torch.arange(x.abs().max().item())),
    "reductions": on_rows(lambda y, x: (y.sum(0), y.mean(), y.cumsum(0), y.softmax(0), y.sort(0), y.max(1))),
    "movement": on_rows(
        lambda y, x: (torch.cat([y, x]), y.flip(0), y[1:], y[-2:], y.reshape(-1, 2), y.tril())
    ),
    "products": on_rows(lambda y, x: (y @ y.t(), y.t() @ y, F.conv1d(y[:, None], W[:, None]))),
    "padding": on_rows(lambda y, x: F.pad(y, (0, 0, 1, 3 - y.shape[0]))),
    "twice": on_rows(lambda y, x: (y[y[:, 1] > 0], y + x[x[:, 0] > 0], y[y > 0].unique())),
    "branch": mask_in_a_branch,
}


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_like_eager(name):
    function = (QUICK | SLOW)[name]
    compiled = compiled_from(function, *CALLS[0])
    for args in CALLS:
        torch.testing.assert_close(compiled(*args), function(*args), rtol=1e-4, atol=1e-4, equal_nan=True)


def at_most_four(x, i):
    n = i[0].item()
    torch._check(n <= 4)
    return x.new_ones(n)


@pytest.mark.parametrize(
    ("function", "bad", "message"),
    [
        (at_most_four, [5, 0], "must satisfy"),
        pytest.param(at_most_four, [-1, 0], "must satisfy", marks=pytest.mark.slow),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (lambda x, i: x.repeat_interleave(i), [3, -1], "negative"),
                (lambda x, i: i.bincount(), [3, -1], "negative"),
                (lambda x, i: x[i > 0].max(), [0, 0], "must satisfy"),
                (lambda x, i: x[i > 0][0], [0, 0], "must satisfy"),
                (lambda x, i: x[i > 0] + x[i > -9], [0, 0], "must satisfy"),
                (lambda x, i: x.split(i.tolist()), [1, 2], "must satisfy"),
                (lambda x, i: (torch._assert_async(i[0] > 0, "too small"), x + 1)[1], [0, 1], "too small"),
            ]
        ),
    ],
)
def test_values_that_eager_mode_rejects_are_an_error(function, bad, message):
    x, good = randn(2), torch.tensor([1, 1])
    compiled = compiled_from(function, x, good)
    with pytest.raises(RuntimeError if function is at_most_four else (RuntimeError, IndexError)):
        function(x, torch.tensor(bad))
    with pytest.raises(quantir.InputError, match=message):
        compiled(x, torch.tensor(bad))
    torch.testing.assert_close(compiled(x, good), function(x, good))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_flat_while_the_sizes_vary():
    def resident():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * resource.getpagesize()

    x = randn(50_000, 4)
    shapes = (({0: Dim("n")}, None),)
    compiled = compiled_from(
        lambda x, least: F.linear(x[x[:, 0] > least], W), x, x[0, 0], dynamic_shapes=shapes
    )
    for _ in range(20):
        compiled(x, x.min())
    before = resident()
    for least in randn(2000):
        assert len(compiled(x, least)) == (x[:, 0] > least).sum()
    assert resident() - before < 20 << 20  # Its results alone come to 600 MB.
