"""The kernels that sum in 16 bits where the activations allow it, against NumPy's integers."""

import re

import numpy as np
import pytest
from torch import nn

import quantir
from e2e_tests.builders import randn, seeded
from e2e_tests.quantizers import pt2e, x86
from quantir.backends.cpu import CpuOptions, emit_assembly
from quantir.backends.cpu.contractions import guarded
from test.backends.cpu.harness import Built, parse
from test.backends.cpu.test_contractions import MATMUL, codes, contraction, product

TARGETS = ["x86-64-v3", "x86-64-v4"]
DYNAMIC_ROWS = [(0,), (), (0,)]


@pytest.fixture
def any_input_qualifies(monkeypatch):
    """So that a test can hand the kernel any codes."""
    monkeypatch.setattr(guarded, "_follows_a_contraction", lambda *_: True)


def build(a, b, target, zero_points=(0, 0), dynamic=((), (), ())):
    return Built(contraction(a, b, product(a, b), MATMUL, zero_points, dynamic), [b], target)


def is_guarded(built):
    return "guarded" in built.program.contractions[-1].kernel


def rectified(rows, k, scale):
    values = np.random.default_rng(scale).laplace(0, scale, (rows, k))
    return values.clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("shape", [(8, 64, 16), (31, 150, 144), (200, 300, 512)])
def test_any_mix_of_runs_that_fit_16_bits_and_runs_that_do_not(any_input_qualifies, target, shape):
    m, n, k = shape
    b = codes(np.int8, k, n)
    built = build(rectified(m, k, 1), b, target, (5, -3))
    assert is_guarded(built)
    for a in [*(rectified(m, k, scale) for scale in (0, 8, 30, 60, 200)), np.full((m, k), 255, np.uint8)]:
        np.testing.assert_array_equal(built(a), product(a, b, (5, -3)))


@pytest.mark.parametrize("target", TARGETS)
def test_totals_on_each_side_of_the_limit(any_input_qualifies, target):
    """256 * -128 is the least 16-bit number. Each call puts a total in two codes of one row."""
    a, b = np.zeros((11, 32), np.uint8), np.tile(np.int8([-128, 127]), (32, 32))
    built = build(a, b, target)
    assert is_guarded(built)
    for first, second in zip(*np.triu_indices(32, 1), strict=True):
        for total in (256, 257, 259):
            a[:] = 0
            a[(first + second) % len(a), [first, second]] = 255, total - 255
            np.testing.assert_array_equal(built(a), product(a, b))


@pytest.mark.parametrize("target", TARGETS)
def test_a_total_that_is_spread_over_a_run(any_input_qualifies, target):
    a, b = np.full((8, 64), 32, np.uint8), np.tile(np.int8([-128, 127]), (64, 32))
    built = build(a, b, target)
    assert is_guarded(built)
    for extra in (np.zeros_like(a), *(np.eye(8, 64, shift, np.uint8) for shift in range(0, 64, 8))):
        np.testing.assert_array_equal(built(a + extra), product(a + extra, b))


@pytest.mark.parametrize("target", TARGETS)
def test_a_few_rows_read_the_same_weights_with_no_guard(any_input_qualifies, target):
    b = np.tile(np.int8([[-128, 127], [-128, 127], [127, -128], [-128, 1]]), (8, 50))
    guarded_weights = build(rectified(8, 32, 8), b, target).program.weights
    for a in (np.full((1, 32), 255, np.uint8), codes(np.uint8, 5, 32)):
        built = build(a, b, target)
        assert "twice" in built.program.contractions[0].kernel
        np.testing.assert_array_equal(built.program.weights, guarded_weights)
        np.testing.assert_array_equal(built(a), product(a, b))


def test_dynamic_rows(any_input_qualifies):
    b = codes(np.int8, 64, 100)
    built = build(rectified(2, 64, 1), b, "x86-64-v3", dynamic=DYNAMIC_ROWS)
    assert is_guarded(built)
    for rows in (0, 1, 7, 64, 1001):
        a = rectified(rows, 64, 50)
        np.testing.assert_array_equal(built(a), product(a, b))


@pytest.mark.parametrize(
    ("shape", "zero_point"), [((7, 64, 64), 0), ((8, 48, 64), 0), ((8, 64, 72), 0), ((8, 64, 64), 128)]
)
def test_near_misses_use_another_kernel(any_input_qualifies, shape, zero_point):
    m, n, k = shape
    assert not is_guarded(build(rectified(m, k, 8), codes(np.int8, k, n), "x86-64-v3", (zero_point, 0)))


def test_a_models_input_is_not_expected_to_be_small():
    assert not is_guarded(build(rectified(8, 64, 8), codes(np.int8, 64, 64), "x86-64-v3"))


@pytest.mark.parametrize(("groups", "expected"), [(1, True), (64, False)], ids=["dense", "depthwise"])
def test_the_layer_before_decides(groups, expected):
    before = [nn.Conv2d(3, 64, 1), nn.ReLU(), nn.Conv2d(64, 64, 3, groups=groups), nn.ReLU()]
    example = pt2e(seeded(nn.Sequential(*before, nn.Conv2d(64, 64, 1))), (randn(1, 3, 14, 14),), x86())
    assert is_guarded(quantir.compile(example.model, example.args, target="x86-64-v3")) == expected


@pytest.mark.parametrize(("target", "register"), [("x86-64-v3", "ymm"), ("x86-64-v4", "zmm")])
def test_assembly_adds_in_16_bits(any_input_qualifies, target, register):
    a, b = rectified(24, 256, 8), codes(np.int8, 256, 64)
    assembly = emit_assembly(*parse(contraction(a, b, product(a, b), MATMUL), [b]), CpuOptions(target))
    multiplies, additions, widenings = (
        len(re.findall(rf"{name}\t.*%{register}", assembly)) for name in ("vpmaddubsw", "vpaddw", "vpmaddwd")
    )
    assert additions >= 24
    assert multiplies >= 2 * widenings
