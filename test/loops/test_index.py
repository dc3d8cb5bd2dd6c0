"""The index algebra against Python's integers."""

import itertools
import random

import pytest

from quantir.loops.index import (
    Symbol,
    Var,
    delinearize,
    index,
    is_nonnegative,
    linearize,
    substitute,
)
from quantir.loops.node import rewrite
from quantir.loops.reindex import invert, merge_loops


def random_formula(rng, depth):
    """A function that does the same arithmetic on indices as on integers."""
    if depth == 0:
        leaf, number = rng.randrange(5), rng.randint(-9, 9)
        return lambda *values: (*values, values[0] * 0 + number)[leaf]
    a, b, kind = random_formula(rng, depth - 1), random_formula(rng, depth - 1), rng.randrange(5)
    factor, symbolic = rng.choice([2, 3, 4, 6, 8, 12]), rng.random() < 0.3

    def formula(*values):
        x, y, c = a(*values), b(*values), values[3] * factor if symbolic else factor
        return [x * c + y, x - y, x // c, x % c, (x * c + y) // (c * 2)][kind]

    return formula


@pytest.mark.parametrize("seed", range(4))
def test_simplification_and_bounds_are_sound(seed):
    rng, symbol = random.Random(seed), Symbol("n")
    variables = [Var(4), Var(3), Var(index(symbol))]
    for _ in range(40):
        formula = random_formula(rng, rng.randint(1, 3))
        simplified = formula(*map(index, variables), index(symbol))
        for n in (1, 3):
            fixed = [
                rewrite(x, lambda node, n=n: index(n) if node is symbol else None)
                for x in (simplified, *(simplified.bounds or ()))
            ]
            for point in itertools.product((0, 1, 3), (0, 2), range(n)):
                expected = formula(*point, n)
                assert substitute(fixed[0], dict(zip(variables, point, strict=True))).static == expected
                assert len(fixed) == 1 or fixed[1].static <= expected <= fixed[2].static
                assert expected >= 0 or not is_nonnegative(simplified)


def test_a_reshape_and_its_inverse_cancel():
    sizes = [index(Symbol("batch")), index(12), index(Symbol("length")), index(32)]
    variables = [Var(size) for size in sizes]
    assert delinearize(linearize(variables, sizes), sizes) == tuple(map(index, variables))
    flat = index(Var(sizes[0] * sizes[1] * sizes[2] * sizes[3]))
    assert linearize(delinearize(flat, sizes), sizes) is flat


def test_lanes_of_an_aligned_vector_share_a_quotient():
    vector, lane = Var(24), Var(16)
    assert lane not in ((index(vector) * 16 + lane) // 32).vars


def test_loops_merge_only_where_nothing_tells_them_apart():
    h, w, c = Var(5), Var(7), Var(8)
    loops, _ = merge_loops([h, w, c], [index(h) * 56 + index(w) * 8 + c, index(c)])
    assert [var.size.static for var in loops] == [35, 8]


def test_only_a_bijection_inverts():
    i, j, target = Var(4), Var(6), Var(24)
    inverse = invert([i, j], [index(j) * 4 + i], [target])
    assert substitute(index(j) * 4 + i, inverse) is index(target)
    assert invert([i, j], [index(j) * 3 + i], [target]) is None
