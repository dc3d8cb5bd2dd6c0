"""Symbolic sizes, against Python's integers: the printed form of a size is a Python expression."""

import itertools
import operator
import random

import numpy as np
import pytest

from quantir.errors import ShapeError
from quantir.shape_library.movement import (
    broadcast_extent,
    may_stretch,
    reshape_groups,
    reshape_shape,
    slice_range,
)
from quantir.shape_library.symbolic import at_most, bounds, exact_quotient, maximum, minimum, symbol

a, b, e = symbol("a"), symbol("b"), symbol("e", signed=True)


def evaluate(size, **values):
    return eval(str(size), {"min": min, "max": max}, values)


def random_expression(rng, depth):
    """A size, and the same arithmetic as a function of integers."""
    if depth == 0:
        name = rng.choice(["a", "b", "e", rng.randint(-6, 9)])
        return {"a": a, "b": b, "e": e}.get(name, name), lambda values: values.get(name, name)
    (x, f), (y, g) = random_expression(rng, depth - 1), random_expression(rng, rng.randrange(depth))
    divisor = rng.choice([-3, 2, 3, 4, 6])
    ours, python = rng.choice(
        [
            *((op, op) for op in (operator.add, operator.sub, operator.mul)),
            (minimum, min),
            (maximum, max),
            (lambda p, q: p // divisor,) * 2,
            (lambda p, q: p % divisor,) * 2,
            (lambda p, q: p // maximum(q, 1), lambda p, q: p // max(q, 1)),
        ]
    )
    return ours(x, y), lambda values: python(f(values), g(values))


def test_simplified_sizes_keep_their_value_and_stay_within_their_bounds():
    rng = random.Random(0)
    for _ in range(600):
        size, python = random_expression(rng, rng.randint(1, 4))
        low, high = bounds(size)
        for _ in range(8):
            values = {"a": rng.randint(0, 9), "b": rng.randint(0, 3), "e": rng.randint(-9, 9)}
            assert low <= evaluate(size, **values) == python(values) <= high, (size, values)


@pytest.mark.parametrize(
    ("size", "text"),
    [
        (a * b * 384 // (b * 12), "32*a"),
        ((a + 2 - 3) // 2 + 1, "(a + 1)//2"),
        (((a + 1) // 2 + 1) // 2, "(a + 3)//4"),
        (b * (a + b) * 4 // (a + b), "4*b"),
        (maximum(a, minimum(a, 512)), "a"),
        (minimum(512, a, a + 1), "min(a, 512)"),
        (a - a + 3, "3"),
    ],
)
def test_sizes_are_simplified(size, text):
    assert str(size) == text


def test_only_what_holds_for_every_value_is_proven():
    assert at_most(minimum(a, 9), a)
    assert not at_most(1, a)
    assert not at_most(0, e)
    assert exact_quotient(a * a + 1, a) is None


def test_slices_agree_with_python():
    ends = [-(2**63), -7, -2, -1, 0, 1, 2, 5, 2**63 - 1]
    for start, end, step, n in itertools.product(ends, ends, (1, 3, -1, -2), range(7)):
        for size in (n, a):
            first, length, needs_an_element = slice_range(size, start, end, step)
            if n or not needs_an_element:
                first, length = evaluate(first, a=n), evaluate(length, a=n)
                assert [first + i * step for i in range(length)] == list(range(n))[start:end:step]
    first, length, _ = slice_range(a, e, b, 1)
    for n, start, end in itertools.product(range(5), range(-6, 7), range(7)):
        assert evaluate(length, a=n, e=start, b=end) == len(range(n)[start:end])


def test_the_first_and_last_element_of_a_symbolic_axis_are_one_long():
    assert slice_range(a, 0, 1, 1) == (0, 1, True)
    assert slice_range(a, -1, 2**63 - 1, 1) == (a - 1, 1, True)
    assert slice_range(a, 1, 2**63 - 1, 1) == (1, a - 1, True)


@pytest.mark.parametrize(
    "target", [(-1,), (4, -1), (2, 2, 6), (-1, -1), (5, -1), (7, 2), (-2, 12), (24, 1, -1)]
)
def test_reshape_takes_and_refuses_what_numpy_does(target):
    try:
        expected = np.empty((2, 3, 4)).reshape(target).shape if min(target) >= -1 else None
    except ValueError:
        expected = None
    if expected is None:
        with pytest.raises(ShapeError):
            reshape_shape((2, 3, 4), target)
    else:
        assert reshape_shape((2, 3, 4), target) == expected


def test_a_reshape_target_read_at_run_time_may_be_zero_or_minus_one():
    shape = reshape_shape((a, 6), [e, 6])
    assert [evaluate(shape[0], a=4, e=value) for value in (4, 0, -1)] == [4, 4, 4]


def test_reshape_groups_are_as_short_as_the_symbols_allow():
    groups = reshape_groups((a, b, 12, 32), (a * b, 384, 1))
    assert [(list(x), list(y)) for x, y in groups] == [([0, 1], [0]), ([2, 3], [1, 2])]


def test_a_size_stretches_unless_the_symbols_rule_it_out():
    assert may_stretch(a, broadcast_extent(a, b))
    assert may_stretch(a, 5)
    assert not may_stretch(a + 2, 5)
    assert not may_stretch(minimum(a, 512), broadcast_extent(a, minimum(a, 512)))
