"""Ops with random parameters against LiteRT's reference kernels."""

import struct

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import OpResolverType

import quantir
from quantir.frontend.onnx.walker import new_builder
from quantir.frontend.tflite.reader import read_model
from quantir.frontend.tflite.walker import Walker
from test.frontend.tflite.cases import CASES, CODES, add_case, fractions
from test.frontend.tflite.writer import Graph, assert_same, check, litert

CONTRACTIONS = ["conv", "depthwise_conv", "transposed_conv", "fully_connected", "batch_matmul"]


def graph_of(names, dtype, seed, count=1):
    g = Graph(dtype, seed)
    for name in [name for name in names if dtype in CASES[name][1]] * count:
        add_case(g, name)
    return g


@pytest.mark.parametrize("dtype", [*CODES, "float32", "int32", "bool"])
def test_ops_fold_to_what_litert_gives(tmp_path, dtype, monkeypatch):
    """Folding is the ops' meaning in NumPy, and takes a fraction of the time of compiling them."""
    monkeypatch.setattr("quantir.graph.builder._DEEPEST_FOLD", 200)
    g = graph_of(
        [name for name in CASES if name not in [*CONTRACTIONS, "batch_matmul_to_sums", "sizes_and_logic"]],
        dtype,
        seed=1,
    )
    path, builder = g.save(tmp_path), new_builder({}, None)
    builder._folds_all = True
    results = Walker(builder, read_model(path)).run(0, [builder.constant(x) for x in g.arrays])
    for number, result, expected in zip(g.outputs, results, litert(path)(*g.arrays), strict=True):
        tolerance = 2e-5 * (expected.dtype.kind == "f")
        name = g.tensors[number].name
        np.testing.assert_allclose(
            result.contents(), expected, tolerance, tolerance, err_msg=name, strict=True
        )


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_contractions_have_litert_s_bits(tmp_path, dtype):
    compiled = check(graph_of(CONTRACTIONS, dtype, seed=2), tmp_path)
    assert [row.integer for row in compiled.report()] == [True] * len(CONTRACTIONS)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), [(name, dtype) for name in CASES for dtype in CASES[name][1]])
def test_a_compiled_op_gives_what_litert_does(tmp_path, name, dtype):
    check(graph_of([name], dtype, seed=3, count=4), tmp_path)


@pytest.mark.parametrize("dtype", ["int8", pytest.param("uint8", marks=pytest.mark.slow)])
def test_multipliers_are_worked_out_in_float64(tmp_path, dtype):
    """Each ratio of scales would be 1/8 in float32. It is a little less, so that ties go the other way."""
    g, (a, b) = Graph(dtype), np.float32([0.17, 0.1])
    assert float(a) * float(b) < float(a * b)
    zero = 128 * (dtype == "uint8")
    x, w = (
        g.input(shape, (g.rng.integers(-9, 9, shape) + zero).astype(dtype), scale=scale, zero_point=zero)
        for shape, scale in [((1, 20, 4, 4), a), ((1, 1, 4, 4), b)]
    )
    bias = g.constant(np.zeros(1, np.int32), scale=a * b)
    weight = g.move("RESHAPE", [w, [1, 1, 4, 4]])
    strides = {"strideH": 1, "strideW": 1}
    ops = [("MUL", [x, w], None), ("PRELU", [x, w], None), ("CONV_2D", [x, weight, bias], strides)]
    ops += [("TRANSPOSE_CONV", [[1, 20, 4, 1], w, x], strides)]
    ops += [("BATCH_MATMUL", [x, w], None)] * (dtype == "int8")
    check(g, tmp_path, *(g.op(*op, scale=8 * a * b, zero_point=zero) for op in ops))


def test_add_softmax_and_fully_connected_round_as_their_kernels_do(tmp_path):
    """The first rounds three times in fixed point, and the last once in float64."""
    g = Graph()
    total = g.op("ADD", [g.input([200, 10], scale=0.05), g.input([200, 10], scale=0.031)], scale=0.07)
    shares = g.op("SOFTMAX", [total], {"beta": 1.0}, **fractions(g))
    check(g, tmp_path, total, shares, g.op("FULLY_CONNECTED", [total, *g.weights(total, [16, 10])]))


def test_sparse_weights_are_made_dense(tmp_path):
    g = Graph("float32")
    kept = g.rng.random((6, 3)) < 0.5
    segments, indices = (
        np.append(0, kept.sum(1).cumsum()).astype(np.int32),
        kept.nonzero()[1].astype(np.uint8),
    )
    kinds = schema.SparseIndexVector
    rows = schema.DimensionMetadataT(
        1,
        0,
        kinds.Int32Vector,
        schema.Int32VectorT(segments),
        kinds.Uint8Vector,
        schema.Uint8VectorT(indices),
    )
    levels = [schema.DimensionMetadataT(0, 6), rows, schema.DimensionMetadataT(0, 4)]
    sparsity = schema.SparsityParametersT([0, 1, 2], [1], levels)
    stored = g.constant(g.random([kept.sum(), 4], "float32"), [6, 12], sparsity=sparsity)
    check(g, tmp_path, g.op("ADD", [g.input([6, 12]), g.op("DENSIFY", [stored])]))


@pytest.mark.slow
def test_a_softmax_of_many_equal_scores_is_computed(tmp_path):
    """LiteRT stops the process on the first row, where each share is a twentieth of a step."""
    g, x = Graph(), np.zeros((2, 5000), np.int8)
    x[1, 7] = 127
    path = g.save(tmp_path, g.op("SOFTMAX", [g.input(x.shape, scale=0.1)], {"beta": 1.0}, **fractions(g)))
    ((flat, peaked),) = quantir.compile(path)(x)
    assert (flat == -128).all()
    np.testing.assert_array_equal(peaked, litert(path)(x[[1, 1]])[0][1])


def test_weights_may_lie_behind_the_flatbuffer(tmp_path):
    g = Graph("int32")
    y = g.op("ADD", [g.input([3]), [0, 0, 0]])
    g.model.buffers[1] = schema.BufferT(offset=4096, size=12)
    path = g.save(tmp_path, y, y, g.inputs[0])
    path.write_bytes(g.bytes().ljust(4096, b"\0") + np.int32([1, 2, 3]).tobytes())
    compiled = quantir.compile(path)
    assert [spec.name for spec in compiled.signature.outputs] == ["output0", "output1", "output2"]
    np.testing.assert_array_equal(compiled(np.int32([5, 5, 5])), [[6, 7, 8], [6, 7, 8], [5, 5, 5]])


@pytest.mark.parametrize(("padding", "kernel", "sizes"), [(1, 2, [10, 6]), (1, 3, [10, 6]), (2, 3, [11, 8])])
def test_mediapipe_s_transposed_convolution_gives_what_xnnpack_does(tmp_path, padding, kernel, sizes):
    """LiteRT has no reference kernel for it."""
    g = Graph("float32")
    x, y = g.input([1, 5, 6, 4]), g.tensor([1, *sizes, 3])
    operands = [x, *g.weights(x, [3, kernel, kernel, 4])]
    g.add("Convolution2DTransposeBias", operands, [y], custom=struct.pack("<3i", padding, 1, 2))
    compiled = quantir.compile(path := g.save(tmp_path, y))
    assert_same(compiled, compiled(*g.arrays), litert(path, OpResolverType.AUTO)(*g.arrays))


@pytest.mark.parametrize("reader", [None, "EXP"])
def test_a_complex_tensor_must_become_floats(tmp_path, reader):
    g = Graph("float32")
    z = g.op("RFFT2D", [g.input([1, 8]), [1, 8]], dtype="complex64", name="bins")
    message = "`EXP_.* not supported on complex tensors" if reader else "the output 'bins' is complex"
    with pytest.raises(quantir.UnsupportedError, match=message):
        quantir.compile(g.save(tmp_path, g.op(reader, [z]) if reader else z))
