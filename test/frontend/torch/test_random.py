"""Random ops. The numbers are not eager mode's, so a large sample of each is compared with one of eager's."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import quantir
from test.frontend.torch.eager import compiled_from

COUNT = 40_000
WEIGHTS = torch.tensor([0.0, 1, 5, 2, 0.5])

QUICK = {
    "rand": lambda x: torch.rand(x.shape),
    "randn_like": torch.randn_like,
    "randint": lambda x: torch.randint(-3, 9, x.shape),
    "dropout": lambda x: F.dropout(x, 0.3),
    "multinomial": lambda x: torch.multinomial(WEIGHTS, x.shape[0], True),
}
SLOW = {
    "rand_half": lambda x: torch.rand_like(x, dtype=torch.float16),
    "randn_double": lambda x: torch.randn(x.shape, dtype=torch.float64),
    "randint_like": lambda x: torch.randint_like(x, 7),
    "randint_wide": lambda x: torch.randint(-(2**62), 2**62, x.shape),
    "random": lambda x: torch.empty_like(x, dtype=torch.uint8).random_(),
    "random_to": lambda x: torch.empty_like(x).random_(9),
    "randperm": lambda x: torch.randperm(x.shape[0]).diff(),
    "uniform": lambda x: torch.empty_like(x).uniform_(-2, 5),
    "normal": lambda x: torch.empty_like(x).normal_(2, 3),
    "normal_of_tensors": lambda x: torch.normal(x * 4, x),
    "normal_of_numbers": lambda x: torch.normal(1.0, 2.0, x.shape),
    "log_normal": lambda x: torch.empty_like(x).log_normal_(),
    "exponential": lambda x: torch.empty_like(x).exponential_(3),
    "cauchy": lambda x: torch.empty_like(x).cauchy_(1, 2),
    "geometric": lambda x: torch.empty_like(x, dtype=torch.int32).geometric_(0.2),
    "bernoulli": lambda x: torch.bernoulli(x * x) * x,
    "bernoulli_in_place": lambda x: torch.empty_like(x).bernoulli_(0.2) + torch.empty_like(x).bernoulli_(x),
    "without_replacement": lambda x: (
        torch.multinomial(WEIGHTS.expand(x.shape[0], 5), 2) * torch.tensor([5, 1])
    ).sum(1),
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.3, True),
    "feature_dropout": lambda x: F.dropout1d(x[None, :, None].expand(1, -1, 2), 0.3).sum(2)[0],
    "rrelu": lambda x: F.rrelu(x - 0.9, training=True),
    "gumbel_softmax": lambda x: F.gumbel_softmax(torch.stack([x, -x], 1))[:, 0],
}


def assert_same_distribution(ours, theirs, name):
    """The two-sample Kolmogorov-Smirnov test, which a true sample fails once in a million times."""
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), name
    ours, theirs = (x.double().sort().values for x in (ours, theirs))
    below = [torch.searchsorted(x, torch.cat([ours, theirs]), right=True) for x in (ours, theirs)]
    assert (below[0] - below[1]).abs().max() / len(ours) < 2.7 * math.sqrt(2 / len(ours)), name


@pytest.mark.parametrize("ops", [QUICK, pytest.param(SLOW, marks=pytest.mark.slow)], ids=["common", "others"])
def test_each_op_has_the_distribution_of_eager_mode(ops):
    def draw(x):
        return {name: op(x) for name, op in ops.items()}

    torch.manual_seed(0)
    x = torch.arange(1, COUNT + 1) / 2**16
    compiled = compiled_from(draw, x[:9], dynamic_shapes=(({0: Dim.DYNAMIC},),), seed=0)
    first, second, expected = compiled(x), compiled(x), draw(x)
    for name in ops:
        assert_same_distribution(first[name], expected[name], name)
        assert not torch.equal(first[name], second[name]), name
    compiled.seed(0)
    torch.testing.assert_close(compiled(x), first, rtol=0, atol=0)


@pytest.mark.slow
def test_equal_ops_and_the_iterations_of_a_loop_draw_different_numbers():
    def step(count, rows):
        return count + 1, torch.cat([rows[1:], torch.rand(1, 8)])

    def draw(rows):
        _, looped = torch.while_loop(lambda count, _: count < 3, step, (torch.tensor(0), rows))
        return torch.cat([looped, torch.rand(1, 8), torch.rand(1, 8)])

    assert compiled_from(draw, torch.zeros(3, 8), seed=1)(torch.zeros(3, 8)).unique().numel() == 40


@pytest.mark.slow
def test_bad_probabilities_are_an_error():
    compiled = compiled_from(lambda p: torch.multinomial(p, 1), WEIGHTS)
    for bad, message in [(-WEIGHTS, "negative"), (WEIGHTS / 0, "NaN"), (WEIGHTS * 0, "all zero")]:
        with pytest.raises(quantir.InputError, match=message):
            compiled(bad)


@pytest.mark.slow
def test_a_generator_of_the_models_own_is_refused():
    generator = torch.Generator()
    with pytest.raises(quantir.UnsupportedError, match="pass `seed`"):
        compiled_from(lambda x: x + torch.randn(2, generator=generator), torch.zeros(2))


@pytest.mark.slow
def test_torch_compile_takes_its_seed_from_pytorch():
    compiled, results = torch.compile(lambda x: x + torch.randn_like(x), backend="quantir"), []
    for seed in (3, 3, 4):
        torch.manual_seed(seed)
        results.append(compiled(torch.zeros(4)))
    assert torch.equal(results[0], results[1]) and not torch.equal(results[0], results[2])
