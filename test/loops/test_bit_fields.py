import numpy as np
import pytest

from quantir.loops.bit_fields import WIDTHS, BitFields, packed_rows
from quantir.loops.evaluate import evaluate
from quantir.loops.expr import I8, I32
from quantir.loops.index import Var
from quantir.loops.tensors import tensors_read


def codes(bits, signed, *shape):
    low = -(2 ** (bits - 1)) * signed
    return np.random.default_rng(bits).integers(low, low + 2**bits, shape).astype(I8)


@pytest.mark.parametrize("word", [I8, I32])
@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("bits", WIDTHS)
def test_codes_come_back_from_just_their_bits(bits, signed, word):
    data = codes(bits, signed, 3, 64, 5)
    fields, at = BitFields.of(data, 1, word), list(map(Var, data.shape))
    assert fields.words.data.nbytes * 8 == data.size * bits
    np.testing.assert_array_equal(evaluate(at, fields[at]), data, strict=True)


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize(
    ("bits", "length", "stored"), [(2, 12, 2), (3, 384, 3), (3, 6, 4), (5, 16, 5), (5, 20, 6)]
)
def test_rows_take_the_next_width_that_fills_bytes(bits, length, stored, signed):
    data = codes(bits, signed, 50, length)
    element = packed_rows(data)(at := list(map(Var, data.shape)))
    assert tensors_read(element)[0].data.nbytes * 8 == data.size * stored
    np.testing.assert_array_equal(evaluate(at, element), data, strict=True)


@pytest.mark.parametrize("data", [codes(7, True, 9, 64), codes(4, True, 9, 7), np.zeros((4, 64), np.int32)])
def test_what_would_not_shrink_is_left(data):
    assert packed_rows(data) is None
