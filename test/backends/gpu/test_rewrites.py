"""The rewrites for GPUs keep every result. They run on the CPU here, which executes each target's forms."""

import ml_dtypes
import numpy as np
import pytest
from torch_mlir import ir
from torch_mlir.dialects import arith, scf

from e2e_tests.configs.linalg import Main
from quantir import dialects
from quantir.backends.gpu import exact, products
from quantir.backends.gpu.compiler import prepare
from quantir.backends.gpu.dispatches import isolate_reductions
from quantir.backends.gpu.gathers import gather_inserts
from quantir.backends.gpu.long_loops import LoopLimit
from quantir.backends.gpu.matmuls import pack_contraction
from quantir.backends.gpu.structured import Structured
from quantir.backends.gpu.targets import find_target
from quantir.ir import builders, scalars
from quantir.ir.context import entered
from quantir.ir.traversal import entry_function, walk
from quantir.ir.types import shape_of
from quantir.passes.lowering import CONTRACTION
from test.backends.gpu import layers
from test.modules import assert_same_bits, lowered, run


def portable_dp4a(a, b, total):
    byte = ir.IntegerType.get_signless(8)
    for shift in (0, 8, 16, 24):
        x, y = (
            scalars.convert(scalars.convert(scalars.shift_right(word, shift), byte), a.type)
            for word in (a, b)
        )
        total = scalars.add(total, scalars.multiply(x, y))
    return total


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("backend", "kernels"), [("cuda", {"dp4a", "mma.sync"}), ("rocm", {"int8"})])
def test_packed_contractions_are_exact(backend, kernels, dynamic, monkeypatch):
    monkeypatch.setattr(products, "dp4a", portable_dp4a)
    body, inputs, expected = layers.together(
        layers.linear(3, 7, 5),
        layers.linear(33, 31, 32),
        layers.linear(16, 2500, 2, extreme=True),
        layers.attention(2, 17, 9, 3),
        layers.convolution(7, 4, 6, groups=2),
    )
    module = lowered(body, *inputs, dynamic=dynamic)
    with entered(module):
        contractions = [op for op in walk(module, "linalg.generic") if CONTRACTION in op.attributes]
        used = [pack_contraction(Structured.of(op), find_target(backend, None)) for op in contractions]
        assert module.operation.verify()
        for actual, wanted in zip(Main(module)(inputs), expected, strict=True):
            np.testing.assert_array_equal(actual, wanted, strict=True)
    assert {kernel.replace(",", " ").split()[0] for kernel in used} == kernels


@pytest.mark.parametrize(("zero_shape", "packed"), [((), True), ((5,), True), ((7, 1), False)])
def test_a_zero_point_leaves_the_sum_unless_it_varies_along_it(zero_shape, packed):
    def step(a, b, zero, total):
        b, zero = (scalars.convert(each, total.type, signed=False) for each in (b, zero))
        return scalars.add(total, scalars.multiply(scalars.convert(a, total.type), scalars.subtract(b, zero)))

    def body(a, b, zero):
        row, column, k = builders.loops(3)
        init = builders.filled([1, 5], builders.scalar(0, ir.IntegerType.get_signless(32)))
        inputs = [(a, [row, k]), (b, [k, column]), builders.broadcast(zero, [k, column])]
        return builders.generic(inputs, [(init, [row, column])], step, parallel=2, reductions=1).result

    a, b, zero = inputs = [np.asarray(layers.codes(shape, np.int8)) for shape in ((1, 7), (7, 5), zero_shape)]
    module = lowered(body, *inputs)
    with entered(module):
        (op,) = walk(module, "linalg.generic")
        assert bool(pack_contraction(Structured(op), find_target("vulkan", None))) == packed
        assert_same_bits(*Main(module)(inputs), a @ (np.int32(b.view(np.uint8)) - zero.view(np.uint8)))


def cut(module, limit):
    op = walk(module, "linalg.generic")[-1]
    with ir.InsertionPoint(op), op.location:
        actual, zero = (builders.scalar(n, ir.IntegerType.get_signless(64)) for n in (limit, 0))
    return LoopLimit(limit, actual, zero).cut_kernel(op)


@pytest.mark.parametrize("shape", [(2, 1, 43), (2, 3, 20), (2, 11, 3), (2, 2, 3)])
def test_the_pieces_of_a_reduction_keep_its_order_and_its_indices(shape):
    def step(x, total):
        row, column = (scalars.convert(builders.loop_index(loop), x.type) for loop in (1, 2))
        return scalars.add(scalars.multiply(total, 3), scalars.add(scalars.multiply(x, row), column))

    def body(x):
        plane, *summed = builders.loops(3)
        init = builders.filled(builders.sizes(x)[:1], builders.scalar(5, x.type.element_type))
        return builders.generic(
            [(x, [plane, *summed])], [(init, [plane])], step, parallel=1, reductions=2
        ).result

    x = np.int32(layers.codes(shape, np.int8))
    expected = np.full(2, 5, np.int32)
    for row, column in np.ndindex(shape[1:]):
        expected = expected * 3 + x[:, row, column] * row + column
    module = lowered(body, x)
    with entered(module):
        assert all(np.prod(Structured.of(piece).extents[1:]) <= 8 for piece in cut(module, limit=63))
        assert_same_bits(*Main(module)([x]), expected)


def test_a_loop_that_cannot_be_counted_is_checked():
    def count_up(x):
        loop = scf.ForOp(builders.index(0), scalars.convert(x, ir.IndexType.get()), builders.index(1), [x])
        with ir.InsertionPoint(loop.body):
            scf.YieldOp([scalars.multiply(loop.inner_iter_args[0], 3)])
        return loop.result

    module = lowered(lambda x: builders.elementwise([x], x.type.element_type, count_up), np.int32([1, 2]))
    with entered(module):
        cut(module, limit=65535)
        assert len(walk(module, "cf.assert")) == 1


def test_a_strided_insert_reads_nothing_of_an_empty_source():
    def body(source, into):
        return builders.insert_slice(source, into, [1], [2])

    into = np.arange(6, dtype=np.int32)
    module = lowered(body, into[:2], into, dynamic=True)
    with entered(module):
        gather_inserts(entry_function(module))
        assert [read.operation.parent.name for read in walk(module, "tensor.extract")] == ["scf.if"] * 2
        main = Main(module)
        assert_same_bits(*main([into[:0], into]), into)
        assert_same_bits(*main([into[4:], into]), np.int32([0, 4, 2, 5, 4, 5]))


@pytest.mark.parametrize("scale_shape", [(1, 1), (1, 3), (5, 1)])
def test_a_kernel_that_feeds_a_reduction_has_no_broadcast_axis(scale_shape):
    """IREE's crash on one depends on the layout of its memory, so compiling would not always show it."""

    def body(x, scale):
        row, column = builders.loops(2)
        broadcast = [0 if size == 1 else loop for size, loop in zip(scale_shape, (row, column), strict=True)]
        zero = builders.scalar(0, x.type.element_type)
        scaled = builders.generic(
            [(x, [column, row]), (scale, broadcast)],
            [(builders.filled([5, 3], zero), [row, column])],
            lambda a, b, _: scalars.multiply(a, b),
            parallel=2,
        ).result
        accesses = [(scaled, [row, column])], [(builders.filled([5], zero), [row])]
        return builders.generic(*accesses, scalars.add, parallel=1, reductions=1).result

    x, scale = (np.int32(layers.codes(shape, np.int8)) for shape in ((3, 5), scale_shape))
    module = lowered(body, x, scale)
    module.context.allow_unregistered_dialects = True
    with entered(module):
        isolate_reductions(entry_function(module), None)
        assert module.operation.verify()
        product, _ = map(Structured.of, walk(module, "linalg.generic"))
        assert product.op.parent.name == "flow.dispatch.region"
        assert shape_of(product.inputs[1]) == tuple(size for size in scale_shape if size != 1)


@pytest.mark.parametrize("backend", ["vulkan", "cuda"])
def test_a_named_matmul_keeps_its_body(backend):
    """One that adds to a tensor is not raised, and reaches the back end as it is."""
    module = dialects.parse("""
    func.func @main(%a: tensor<3x4xf32>, %b: tensor<4xf32>, %c: tensor<3xf32>) -> tensor<3xf32> {
      %y = linalg.matvec ins(%a, %b : tensor<3x4xf32>, tensor<4xf32>)
                         outs(%c : tensor<3xf32>) -> tensor<3xf32>
      return %y : tensor<3xf32>
    }""")
    assert b"linalg.matvec" in prepare(module, find_target(backend, None)).source


def random_floats(seed):
    return np.random.default_rng(seed).integers(0, 1 << 32, 200_000, np.uint32).view(np.float32)


@pytest.mark.parametrize("ulps", [0, 3, -3, 7, -7])
def test_division_is_corrected_on_a_device_that_is_off_by(ulps):
    def sloppy(a, b):
        bits = arith.bitcast(ir.IntegerType.get_signless(32), arith.divf(a, b))
        return arith.bitcast(a.type, scalars.add(bits, ulps))

    edges = np.float32([1, np.nextafter(np.float32(1), 2), np.nextafter(np.float32(2), 1), 3, 0.1, -255])
    a, b = np.append(random_floats(0), edges.repeat(6)), np.append(random_floats(1), np.tile(edges, 6))
    (result,) = run(
        lambda *v: builders.elementwise(v, ir.F32Type.get(), lambda *x: exact.divide(*x, sloppy)), a, b
    )
    with np.errstate(all="ignore"):
        expected = a / b
        normal = np.all([np.isfinite(x) & (abs(x) > 1.2e-38) for x in (a, b, expected)], 0) | (ulps == 0)
    assert normal.mean() > 0.5
    assert_same_bits(result[normal], expected[normal])


def test_roundings():
    x = np.append(random_floats(2), np.float32([0.49999997, 0.5, -2.5, 8388609, 1.00390625, 1.01171875]))

    def body(x):
        through_bfloat16 = lambda v: exact.widen_bfloat16(exact.round_to_bfloat16(v))  # noqa: E731
        return [
            builders.elementwise([x], ir.F32Type.get(), f) for f in (exact.round_half_away, through_bfloat16)
        ]

    away, half = run(body, x)
    with np.errstate(all="ignore"):
        assert_same_bits(away, np.float32(np.copysign(np.floor(abs(np.float64(x)) + 0.5), x)))
        assert_same_bits(half, np.float32(x.astype(ml_dtypes.bfloat16)))
