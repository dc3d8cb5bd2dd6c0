"""Interning makes equal expressions one object, and keeps none of them alive."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from quantir.loops.index import Symbol, Var, index, substitute
from quantir.loops.tensors import Constant


def test_weights_are_freed_with_the_last_expression_that_reads_them():
    i, weights = Var(8), Constant(np.ones(8, np.float32))
    expr, alive = substitute(weights[(i,)] * 2 + 1, {i: 3}), weakref.ref(weights)
    del weights
    assert alive() is not None
    del expr
    assert alive() is None


def test_threads_that_build_equal_expressions_get_one_object():
    i = Var(1000)
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(lambda _: [(index(i) + n) // 7 for n in range(300)], range(4))
    assert all(a is b for other in others for a, b in zip(first, other, strict=True))


def test_the_order_of_terms_does_not_depend_on_the_garbage_collector():
    """Else a kernel's text would change from run to run, and miss the cache."""
    n = index(Symbol("n"))
    text = str(n // 3 + n // 5)
    gc.collect()
    assert str(n // 5 + n // 3) == text
