"""`requantize`, folded and compiled, against exact fractions."""

import math
from fractions import Fraction

import numpy as np
import pytest

from quantir.arithmetic.fixed_point import quantize_multiplier
from quantir.graph.fixed_point import requantize
from test.graph.test_ops import compiled, folded

HALF = Fraction(1, 2)


def away(x):
    return int(math.copysign(math.floor(abs(x) + HALF), x))


def twice(x, multiplier, shift):
    raised = ((x << max(shift, 0)) + 2**31) % 2**32 - 2**31
    return away(Fraction(math.floor(Fraction(raised * multiplier, 2**31) + HALF), 2 ** max(-shift, 0)))


def once(x, multiplier, shift):
    reduced = min(math.floor(Fraction(multiplier, 2**16) + HALF), 2**15 - 1)
    return math.floor(Fraction(x * reduced, 2 ** (15 - shift)) + HALF)


@pytest.mark.parametrize(("dtype", "exact"), [("int32", twice), ("int64", once)])
def test_ties_and_extremes_round_as_the_op_says(dtype, exact):
    x = np.array([*range(-9, 10), 2**31 - 1, -(2**31), 123456789, -987654321], dtype)[:, None]
    pairs = [(m, s) for m in (2**30, 2**31 - 1, -(2**30), 1518500250, 0) for s in (-31, -9, -2, -1, 0, 1, 14)]
    multipliers, shifts = np.array(pairs, np.int32).T.copy()
    expected = np.array([[exact(int(each), *pair) for pair in pairs] for each in x[:, 0]])

    def both(g, x, *factors):
        return [requantize(g, x, factors), requantize(g, x, factors, np.uint8, 7, (3, 250))]

    for run in (folded, compiled):
        wide, codes = run(both, x.repeat(len(pairs), 1), multipliers, shifts)
        np.testing.assert_array_equal(wide, expected.clip(-(2**31), 2**31 - 1))
        np.testing.assert_array_equal(codes.view(np.uint8), (expected + 7).clip(3, 250))


def test_a_multiplier_has_31_bits():
    multipliers, shifts = quantize_multiplier([0.75, -3, 1 - 2.0**-40, 2.0**-33, 0, 2.0**40])
    assert multipliers.tolist() == [3 << 29, -3 << 29, 1 << 30, 0, 0, 2**31 - 1]
    assert shifts.tolist() == [0, 2, 1, 0, 0, 30]
