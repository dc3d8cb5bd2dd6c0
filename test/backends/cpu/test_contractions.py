"""Tiled contractions against NumPy's integers, on every target: natively, or else emulated."""

import re

import numpy as np
import pytest

from quantir.backends.cpu import CpuOptions, emit_assembly
from quantir.runtime.targets import TARGETS
from test.backends.cpu.harness import Built, parse, tensor

ALL_TARGETS = [*TARGETS, "portable"]


def codes(dtype, *shape, low=None, high=None, seed=0):
    info = np.iinfo(dtype)
    low, high = info.min if low is None else low, info.max if high is None else high
    return np.random.default_rng(seed).integers(low, high + 1, shape).astype(dtype)


def contraction(
    a, b, out, maps, zero_points=(0, 0), dynamic=((), (), ()), prologue="", lhs="%a", lhs_type=None
):
    """sum((a - za) * (b - zb)) under `maps`, written as "loops: lhs; rhs; result"."""
    loops, _, results = maps.partition(":")
    indexing = ", ".join(f"affine_map<({loops}) -> ({result})>" for result in results.split(";"))
    kept = {name.strip() for name in results.split(";")[2].split(",")}
    iterators = ", ".join(
        '"parallel"' if name.strip() in kept else '"reduction"' for name in loops.split(",")
    )
    ta, tb, to = map(tensor, (a, b, out), dynamic)
    ea, eb, wide = (f"i{8 * x.itemsize}" for x in (a, b, out))
    exts = ["extui" if x.dtype.kind == "u" else "extsi" for x in (a, b)]
    sizes = "%m, %n" if dynamic[2] == (0, 1) else "%m" if dynamic[2] else ""
    return f"""
    func.func @main(%a: {ta}, %b: {tb}) -> {to} {{
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %m = tensor.dim %a, %c0 : {ta}
      %n = tensor.dim %b, %c1 : {tb}
      %zero = arith.constant 0 : {wide}
      %za = arith.constant {zero_points[0]} : {wide}
      %zb = arith.constant {zero_points[1]} : {wide}
      {prologue}
      %e = tensor.empty({sizes}) : {to}
      %f = linalg.fill ins(%zero : {wide}) outs(%e : {to}) -> {to}
      %r = linalg.generic {{indexing_maps = [{indexing}], iterator_types = [{iterators}]}}
          ins({lhs}, %b : {lhs_type or ta}, {tb}) outs(%f : {to})
          attrs = {{quantir.contraction = {{op = "matmul", why = ""}}}} {{
        ^bb0(%x: {ea}, %y: {eb}, %sum: {wide}):
          %0 = arith.{exts[0]} %x : {ea} to {wide}
          %1 = arith.{exts[1]} %y : {eb} to {wide}
          %2 = arith.subi %0, %za : {wide}
          %3 = arith.subi %1, %zb : {wide}
          %4 = arith.muli %2, %3 : {wide}
          %5 = arith.addi %sum, %4 : {wide}
          linalg.yield %5 : {wide}
      }} -> {to}
      return %r : {to}
    }}"""


MATMUL = "m, n, k: m, k; k, n; m, n"


def product(a, b, zero_points=(0, 0), dtype=np.int32):
    return ((a.astype(np.int64) - zero_points[0]) @ (b.astype(np.int64) - zero_points[1])).astype(dtype)


def check_matmul(a, b, target, zero_points=(0, 0), weight=True, dtype=np.int32):
    expected = product(a, b, zero_points, dtype)
    built = Built(contraction(a, b, expected, MATMUL, zero_points), [b] if weight else [], target)
    np.testing.assert_array_equal(built(a) if weight else built(a, b), expected)
    return built.program


@pytest.mark.parametrize("target", ALL_TARGETS)
def test_extreme_codes_do_not_saturate(target):
    a, b = np.full((7, 258), 255, np.uint8), np.tile(np.int8([127, -128, -128, 127, 1]), (258, 7))
    check_matmul(a, b, target)


@pytest.mark.parametrize("target", ALL_TARGETS)
def test_seven_bit_weights_do_not_saturate(target):
    check_matmul(np.full((5, 64), 255, np.uint8), np.tile(np.int8([64, -64]), (64, 9)), target)


def trained(*shape):
    """Small weights, with an extreme pair here and there along the first axis."""
    weights = codes(np.int8, *shape, low=-64, high=64)
    pairs = np.random.default_rng(1).integers(0, shape, (weights.size // 400, len(shape)))
    for number, (first, *rest) in enumerate(pairs):
        pair = weights[first & ~1 :, *rest][:2]
        pair[:] = [(127, 127), (-128, -128), (65, 64), (-1, -128), (127, 1)][number % 5][: len(pair)]
    return weights


@pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v4"])
@pytest.mark.parametrize("shape", [(8, 64, 260), (31, 150, 131), (100, 17, 1000)])
def test_large_pairs_get_steps_of_their_own(target, shape):
    m, n, k = shape
    a = codes(np.uint8, m, k, low=253)
    assert "vpmaddubsw-split" in check_matmul(a, trained(k, n), target, (3, 0)).contractions[0].kernel


@pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v4"])
def test_large_pairs_in_a_convolution(target):
    x, w = codes(np.uint8, 2, 9, 8, 22, low=250), trained(22, 3, 3, 80).T
    assert "vpmaddubsw-split" in check_convolution(x, w, 2, target)


def test_large_pairs_in_each_batch():
    a, b = codes(np.uint8, 3, 20, 96, low=250), trained(96, 3, 70).swapaxes(0, 1)
    expected = product(a, b)
    built = Built(contraction(a, b, expected, "g, m, n, k: g, m, k; g, k, n; g, m, n"), [b], "x86-64-v3")
    assert "vpmaddubsw-split" in built.program.contractions[0].kernel
    np.testing.assert_array_equal(built(a), expected)


def test_large_pairs_that_the_sample_of_columns_misses():
    b = codes(np.int8, 68, 1024, low=-65, high=63)
    b[:, 1::2] = 127
    assert "vpmaddubsw-split" in check_matmul(codes(np.uint8, 9, 68), b, "x86-64-v3").contractions[0].kernel


@pytest.mark.parametrize("target", ALL_TARGETS)
@pytest.mark.parametrize("weight", [True, False])
def test_both_zero_points_and_opposite_signs(target, weight):
    check_matmul(codes(np.int8, 13, 37), codes(np.uint8, 37, 67, seed=1), target, (-7, 131), weight)


@pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v4-vnni", "armv8-i8mm"])
@pytest.mark.parametrize(
    "shape", [(1, 64, 4), (5, 15, 3), (6, 16, 8), (7, 17, 9), (25, 63, 1), (49, 65, 130)]
)
def test_sizes_around_the_tile(target, shape):
    m, n, k = shape
    check_matmul(codes(np.uint8, m, k), codes(np.int8, k, n, seed=1), target, (3, 0))


@pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v4-vnni", "armv8-i8mm"])
@pytest.mark.parametrize(("rows", "low"), [(1, -8), (200, -8), (9, 0)])
def test_four_bit_weights_take_half_a_byte(target, rows, low):
    b = codes(np.int8, 256, 128, low=low, high=low + 15)
    assert check_matmul(codes(np.uint8, rows, 256), b, target).weights.size < 0.6 * b.size


@pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v4-vnni"])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_sixteen_bit_activations(target, dtype):
    check_matmul(codes(np.uint16, 9, 100), codes(np.int8, 100, 20), target, (40000, 0), dtype=dtype)


@pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v4-vnni", "armv8-dotprod", "armv8-i8mm"])
@pytest.mark.parametrize(("lhs", "rhs", "k"), [(np.uint8, np.int8, 140_001), (np.int16, np.int8, 1500)])
def test_sums_past_32_bits_use_the_32_bit_kernels_in_chunks(target, lhs, rhs, k):
    a, b = (
        np.full((5, k), max(np.iinfo(lhs).min, np.iinfo(lhs).max, key=abs), lhs),
        np.full((k, 9), -128, rhs),
    )
    assert abs(product(a, b, dtype=np.int64)).min() > 2**32
    assert "i32" not in check_matmul(a, b, target, dtype=np.int64).contractions[0].kernel


def test_two_sixteen_bit_operands():
    check_matmul(codes(np.uint16, 9, 100), codes(np.int16, 100, 20), None, (40000, -5), dtype=np.int64)


@pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v4-vnni", "armv8-i8mm"])
def test_every_size_dynamic(target):
    a, b = codes(np.uint8, 2, 2), codes(np.int8, 2, 2)
    built = Built(contraction(a, b, product(a, b), MATMUL, (9, -3), [(0, 1)] * 3), target=target)
    for m, n, k in [(1, 1, 1), (7, 33, 5), (70, 64, 16), (3, 130, 67), (0, 4, 4), (4, 4, 0)]:
        a, b = codes(np.uint8, m, k), codes(np.int8, k, n)
        np.testing.assert_array_equal(built(a, b), product(a, b, (9, -3)))


def check_convolution(x, w, stride, target):
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=100)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))[:, ::stride, ::stride]
    expected = np.einsum("nhwcij,fijc->nhwf", windows.astype(np.int32) - 100, w.astype(np.int32))
    pad = f"""%fill = arith.constant 100 : i8
      %p = tensor.pad %a low[0, 1, 1, 0] high[0, 1, 1, 0] {{
        ^bb0(%i0: index, %i1: index, %i2: index, %i3: index):
          tensor.yield %fill : i8
      }} : {tensor(x)} to {tensor(padded)}"""
    maps = f"n, h, w, f, i, j, c: n, h * {stride} + i, w * {stride} + j, c; f, i, j, c; n, h, w, f"
    text = contraction(x, w, expected, maps, (100, 0), prologue=pad, lhs="%p", lhs_type=tensor(padded))
    built = Built(text, [w], target)
    np.testing.assert_array_equal(built(x), expected)
    return built.program.contractions[0].kernel


@pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v4-vnni", "armv8-dotprod", "armv8-i8mm"])
@pytest.mark.parametrize(("size", "channels", "stride"), [(9, 3, 2), (6, 20, 1), (7, 64, 2)])
def test_padded_convolution(target, size, channels, stride):
    check_convolution(
        codes(np.uint8, 2, size, size + 1, channels), codes(np.int8, 48, 3, 3, channels), stride, target
    )


@pytest.mark.parametrize(("size", "transform"), [(6, "F(2,3)"), (27, "F(4,3)")])
def test_winograd_is_exact(size, transform):
    x, w = codes(np.uint8, 3, size, size, 70), codes(np.int8, 44, 3, 3, 70)
    assert transform in check_convolution(x, w, 1, "x86-64-v3")


@pytest.mark.parametrize(("channels", "transform"), [(176, "F(4,3)"), (192, "F(2,3)")])
def test_winograd_keeps_the_bits_that_the_largest_sums_need(channels, transform):
    """155 * 128 * 9 * channels passes 2**25 between these two."""
    x, w = np.full((1, 24, 24, channels), 255, np.uint8), np.full((32, 3, 3, channels), -128, np.int8)
    assert transform in check_convolution(x, w, 1, "x86-64-v3")


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ("x86-64-v2", "pmaddwd"),
        ("x86-64-v3", r"vpmaddwd\t.*%ymm"),
        ("x86-64-v3-vnni", r"\{vex\}\tvpdpbusd\t.*%ymm"),
        ("x86-64-v4", r"vpmaddwd\t.*%zmm"),
        ("x86-64-v4-vnni", r"vpdpbusd\t.*%zmm"),
        ("armv8", r"smlal\t.*\.h\[3\]"),
        ("armv8-dotprod", r"sdot\t.*\.4b\[3\]"),
        ("armv8-i8mm", "smmla"),
    ],
)
def test_assembly_uses_the_targets_instruction(target, instruction):
    a, b = codes(np.uint8, 24, 256), codes(np.int8, 256, 64)
    assembly = emit_assembly(*parse(contraction(a, b, product(a, b), MATMUL), [b]), CpuOptions(target))
    assert len(re.findall(instruction, assembly)) >= 8
