"""Python's operators on values are short for the builder's elementwise functions."""

import operator
import weakref

import numpy as np
import pytest

from quantir.graph import Builder

X = np.float32([-2, 0.5, 3, 7])
NAMES = ["add", "sub", "mul", "truediv", "lt", "le", "gt", "ge"]


@pytest.mark.parametrize("function", [getattr(operator, name) for name in NAMES], ids=NAMES)
def test_a_number_may_stand_on_either_side(function):
    g = Builder()
    np.testing.assert_array_equal(function(g.constant(X), 3).contents(), function(X, 3), strict=True)
    np.testing.assert_array_equal(function(3, g.constant(X)).contents(), function(3, X), strict=True)


def test_division_truncates_integers_and_modulo_has_the_divisors_sign():
    g = Builder()
    x = g.constant([-7, 7])
    assert (x / 2).contents().tolist() == [-3, 3]
    assert (x % 4).contents().tolist() == [1, 3]


def test_a_symbolic_size_takes_the_tensors_dtype():
    g = Builder()
    x = g.unknown(np.float32, ["n"])
    assert (x / x.shape[0]).dtype == np.float32
    assert g.extents(g.constant(2) * x.shape[0]) == [2 * x.shape[0]]


def test_values_are_compared_by_identity():
    g = Builder()
    a, b = g.constant(0), g.constant(0)
    assert a and a != b and len({a, b}) == 2
    assert a.equals(b).scalar() is True


def test_a_value_does_not_keep_its_builder_alive():
    g = Builder()
    value, reference = g.constant(1) + 1, weakref.ref(g)
    del g
    assert reference() is None and value.scalar() == 2
