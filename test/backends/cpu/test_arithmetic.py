"""The ops that the back end expands or approximates, against NumPy and SciPy in double precision."""

import ml_dtypes
import numpy as np
import pytest
from scipy import special

from quantir.errors import InputError
from test.backends.cpu.harness import Built, elementwise

SPECIALS = np.float32([0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 1e-45, 3.4e38, -3.4e38])
WITHIN_ONE_ULP = "sin cos tan sinh cosh asinh acosh atanh exp2 expm1 log1p log2 log10"


def spread():
    """Every 4099th float32, which covers all exponents and both signs."""
    return np.concatenate([np.arange(0, 2**32, 4099).astype(np.uint32).view(np.float32), SPECIALS])


@pytest.mark.parametrize("target", [None, "x86-64-v2"])
@pytest.mark.parametrize(
    ("name", "oracle", "ulps"),
    [
        ("exp", np.exp, 2),
        ("log", np.log, 3),
        ("tanh", np.tanh, 6),
        ("erf", special.erf, 7),
        ("erfc", special.erfc, 1),
        *((name, getattr(np, name), 2) for name in ("asin", "acos", "atan")),
        *((name, getattr(np, name), 1) for name in WITHIN_ONE_ULP.split()),
    ],
)
def test_approximations_are_within_a_few_ulps(target, name, oracle, ulps):
    x = spread()
    got = Built(elementwise(f"%y = math.{name} %x0 : f32", "f32", "f32"), target=target)(x)
    with np.errstate(all="ignore"):
        expected = oracle(x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(got, expected, rtol=ulps * 2.0**-23, atol=2.0**-126)
    assert (np.signbit(got) == np.signbit(expected))[expected == 0].all()


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_angles_next_to_multiples_of_a_right_angle_lose_no_digits(name):
    x = np.float32(np.arange(0, 2**24, 7) * (np.pi / 2))
    got = Built(elementwise(f"%y = math.{name} %x0 : f32", "f32", "f32"))(x)
    np.testing.assert_allclose(got, np.float32(getattr(np, name)(np.float64(x))), rtol=2.0**-23)


@pytest.mark.parametrize(("name", "oracle", "ulps"), [("powf", np.power, 1), ("atan2", np.atan2, 2)])
def test_functions_of_two_numbers_are_within_a_few_ulps(name, oracle, ulps):
    usual = np.random.default_rng(0).normal(0, 4, 300)
    values = np.float32([*spread()[::4001], *SPECIALS, *usual, *range(-40, 40), 1 + 2**-23, 2**24 - 1])
    a, b = (grid.ravel() for grid in np.meshgrid(values, values))
    got = Built(elementwise(f"%y = math.{name} %x0, %x1 : f32", "f32", "f32", 2))(a, b)
    with np.errstate(all="ignore"):
        expected = np.float32(oracle(np.float64(a), np.float64(b)))
    np.testing.assert_allclose(got, expected, rtol=ulps * 2.0**-23, atol=2.0**-148)
    assert (np.signbit(got) == np.signbit(expected))[expected == 0].all()


def test_whole_powers_and_logarithms_are_exact():
    n, ten = np.arange(11, dtype=np.float32), np.full(11, 10, np.float32)
    powers = Built(elementwise("%y = math.powf %x0, %x1 : f32", "f32", "f32", 2))(ten, n)
    assert powers.tolist() == [10**i for i in range(11)]
    np.testing.assert_array_equal(Built(elementwise("%y = math.log10 %x0 : f32", "f32", "f32"))(powers), n)
    np.testing.assert_array_equal(Built(elementwise("%y = math.log2 %x0 : f32", "f32", "f32"))(2**-n), -n)


@pytest.mark.parametrize("target", [None, "x86-64-v2"])
@pytest.mark.parametrize(("name", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_half_precision_conversions_are_exact(target, name, dtype):
    halves = np.arange(2**16).astype(np.uint16).view(dtype)
    widen = Built(elementwise(f"%y = arith.extf %x0 : {name} to f32", name, "f32"), target=target)
    narrow = Built(elementwise(f"%y = arith.truncf %x0 : f32 to {name}", "f32", name), target=target)
    with np.errstate(all="ignore"):
        wide = halves.astype(np.float32)
        x = np.concatenate([spread(), wide[:-1] / 2 + wide[1:] / 2])
        np.testing.assert_array_equal(widen(halves), wide)
        np.testing.assert_array_equal(
            narrow(x).view(dtype).astype(np.float32), x.astype(dtype).astype(np.float32)
        )


def test_maximum_keeps_nan():
    a, b = (grid.ravel() for grid in np.meshgrid(SPECIALS, SPECIALS))
    got = Built(elementwise("%y = arith.maximumf %x0, %x1 : f32", "f32", "f32", 2))(a, b)
    np.testing.assert_array_equal(got, np.maximum(a, b))


def test_integer_division_never_traps():
    divide = Built(elementwise("%y = arith.divsi %x0, %x1 : i32", "i32", "i32", 2))
    np.testing.assert_array_equal(
        divide(np.int32([7, -7, -(2**31)]), np.int32([2, 2, -1])), [3, -3, -(2**31)]
    )
    with pytest.raises(InputError, match="divided by zero"):
        divide(np.int32([1, 2]), np.int32([1, 0]))


def test_operands_of_different_lengths_are_refused():
    add = Built(elementwise("%y = arith.addi %x0, %x1 : i32", "i32", "i32", 2))
    with pytest.raises(InputError, match="differ in size"):
        add(np.zeros(100, np.int32), np.zeros(3, np.int32))


@pytest.mark.parametrize("target", [None, "x86-64-v3", "portable"])
@pytest.mark.parametrize(
    ("low", "high", "zero_point"), [(0, 255, 0), (0, 255, 131), (-128, 127, -7), (0, 15, 8)]
)
@pytest.mark.parametrize("length", [7, 4096])
def test_the_short_form_of_quantize_gives_the_same_codes(target, low, high, zero_point, length):
    body = f"""
      %low = arith.constant {low}.0 : f32
      %high = arith.constant {high}.0 : f32
      %zero_point = arith.constant {zero_point}.0 : f32
      %0 = math.roundeven %x0 : f32
      %1 = arith.addf %0, %zero_point : f32
      %2 = arith.cmpf ogt, %1, %low : f32
      %3 = arith.select %2, %1, %low : f32
      %4 = arith.cmpf olt, %3, %high : f32
      %5 = arith.select %4, %3, %high : f32
      %6 = arith.fptosi %5 : f32 to i32
      %y = arith.trunci %6 : i32 to i8"""
    text = (
        elementwise(body, "f32", "i8")
        .replace("tensor.empty(%n)", "tensor.empty()")
        .replace("?x", f"{length}x")
    )
    quantize = Built(text, target=target)
    values = np.concatenate(
        [SPECIALS, np.float32([2**31, -(2**31), 7e4, -7e4]), np.arange(-300, 300, 0.25, np.float32)]
    )
    for x in np.resize(values, (-(-values.size // length), length)):
        expected = np.clip(np.nan_to_num(np.rint(x) + zero_point, nan=low), low, high).astype(np.int32)
        np.testing.assert_array_equal(quantize(x), expected.astype(np.int8))
