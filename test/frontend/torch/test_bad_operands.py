"""An index or divisor that eager mode rejects is an `InputError`, except in a branch that is not taken."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import quantir
from e2e_tests.builders import randn
from test.frontend.torch.eager import compiled_from

X, GOOD = randn(4, 4), torch.tensor([1, 3, 2, 1])
OPERANDS = [0, 3, -1, -4, -5, 4, 16, -17, -100, 2**32, 2**32 + 1, -(2**32) + 1, 2**63 - 1, -(2**63)]

QUICK = {
    "one_hot": lambda x, i: F.one_hot(i, 4),
    "embedding": lambda x, i: F.embedding(i, x),
    "gather": lambda x, i: x.gather(1, i[:, None]),
    "index": lambda x, i: x[i],
    "scatter": lambda x, i: x.scatter(1, i[:, None], x),
    "index_put": lambda x, i: x.index_put((i, i), x[0], accumulate=True),
    "nll_loss": lambda x, i: F.nll_loss(x, i),
    "floor_divide": lambda x, i: (i - 7) // i,
}
SLOW = {
    "one_hot_of_one_class": lambda x, i: F.one_hot(i[-1:], 1),
    "index_select": lambda x, i: x.index_select(1, i),
    "index_select_of_one": lambda x, i: x[:1].index_select(0, i[-1:]),
    "index_select_of_equal_rows": lambda x, i: x[0].expand(4, 4).index_select(0, i),
    "index_of_a_filled_tensor": lambda x, i: torch.ones(4)[i],
    "gather_of_a_filled_tensor": lambda x, i: torch.ones(4).gather(0, i),
    "index_of_a_range": lambda x, i: torch.arange(4)[i],
    "index_on_two_axes": lambda x, i: x[i.flip(0).clamp(0, 3), i],
    "index_by_a_number": lambda x, i: x[i[-1].item()],
    "take": lambda x, i: x.take(i),
    "take_along_dim": lambda x, i: x.take_along_dim(i[:, None], 1),
    "embedding_bag": lambda x, i: F.embedding_bag(i.view(2, 2), x),
    "scatter_value": lambda x, i: x.scatter(1, i[:, None], 2.0),
    "scatter_add": lambda x, i: x.scatter_add(0, i[None], x),
    "scatter_mean": lambda x, i: x.scatter_reduce(0, i[None], x, "mean"),
    "scatter_max": lambda x, i: x.scatter_reduce(0, i[None], x, "amax", include_self=False),
    "index_reduce": lambda x, i: x.index_reduce(0, i, x, "prod"),
    "put": lambda x, i: x.put(i, x[0], accumulate=True),
    "index_put_on_one_axis": lambda x, i: x.index_put((i,), x[0]),
    "index_add": lambda x, i: x.index_add(0, i, x),
    "index_copy": lambda x, i: x.index_copy(0, i[-1:], x[:1]),
    "index_fill": lambda x, i: x.index_fill(0, i, 2.0),
    "max_unpool": lambda x, i: F.max_unpool1d(x[:1, :1], i[None, -1:], 4),
    "cross_entropy": lambda x, i: F.cross_entropy(x, i, x[0].abs(), label_smoothing=0.1),
    "nll_loss_of_images": lambda x, i: F.nll_loss(x.view(1, 4, 2, 2), i.view(1, 2, 2), ignore_index=4),
    "multi_margin_loss": lambda x, i: F.multi_margin_loss(x, i),
    "multilabel_margin_loss": lambda x, i: F.multilabel_margin_loss(x[0], i),
    "searchsorted": lambda x, i: torch.searchsorted(x[0] * 0, x[1], sorter=i),
    "masked_scatter": lambda x, i: x[0].masked_scatter(i > 0, x[1, :3]),
    "remainder": lambda x, i: 7 % i,
    "fmod": lambda x, i: torch.fmod(i + 1, i),
    "truncating_divide": lambda x, i: torch.div(i + 1, i, rounding_mode="trunc"),
}
OPS = {**QUICK, **SLOW}
each_op = pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)]
)


def _inputs():
    return [(X, torch.cat([GOOD[:-1], torch.tensor([operand])])) for operand in OPERANDS]


def _outcome(function, errors, *inputs):
    try:
        return function(*inputs)
    except errors:
        return None


@each_op
def test_an_operand_is_rejected_exactly_when_eager_mode_rejects_it(name):
    compiled = compiled_from(OPS[name], X, GOOD)
    for inputs in _inputs():
        actual = _outcome(compiled, quantir.InputError, *inputs)
        expected = _outcome(OPS[name], (IndexError, RuntimeError), *inputs)
        assert (actual is None) == (expected is None), f"{inputs[1]} gives {actual}, not {expected}"
        torch.testing.assert_close(actual, expected, equal_nan=True)


def _in_a_branch(op, taken, x, i):
    return torch.cond(taken, lambda x, i: op(x, i).sum().float(), lambda x, i: x.sum() * 0, (x, i))


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(OPS) - {"index_by_a_number"}))
def test_only_the_branch_that_is_taken_can_fail(name):
    yes, no = torch.tensor(True), torch.tensor(False)
    compiled = compiled_from(functools.partial(_in_a_branch, OPS[name]), yes, X, GOOD)
    for inputs in _inputs():
        assert compiled(no, *inputs) == 0
        expected = _outcome(OPS[name], (IndexError, RuntimeError), *inputs)
        assert (_outcome(compiled, quantir.InputError, yes, *inputs) is None) == (expected is None)


def test_nested_branches_guard_an_index_and_a_divisor():
    def divide(x, i):
        return torch.cond(i.min() > 0, lambda x, i: x[i] + 7 // i, lambda x, i: x[i], (x, i))

    def function(x, i):
        return torch.cond(i.max() < 4, divide, lambda x, i: x.new_zeros(i.shape), (x, i))

    x = X[0]
    compiled = compiled_from(function, x, torch.tensor([1, 3]))
    assert torch.equal(compiled(x, torch.tensor([1, 3])), x[[1, 3]] + torch.tensor([7, 2]))
    assert torch.equal(compiled(x, torch.tensor([0, 3])), x[[0, 3]])
    assert torch.equal(compiled(x, torch.tensor([0, 9])), torch.zeros(2))
    with pytest.raises(quantir.InputError):
        compiled(x, torch.tensor([-9, 3]))


@pytest.mark.slow
def test_an_empty_axis_has_no_extreme_unless_its_branch_is_not_taken():
    def function(taken, x):
        return torch.cond(taken, lambda x: x.amax(), lambda x: x.sum(), (x,))

    rows, yes, no = {0: Dim("rows")}, torch.tensor(True), torch.tensor(False)
    with pytest.raises(quantir.InputError, match="rows > 0"):
        compiled_from(lambda x: x.argmax(0), X, dynamic_shapes=((rows,),))(X[:0])
    compiled = compiled_from(function, yes, X, dynamic_shapes=((None, rows),))
    assert (compiled(yes, X), compiled(no, X[:0])) == (X.max(), 0)
    with pytest.raises(quantir.InputError):
        compiled(yes, X[:0])
