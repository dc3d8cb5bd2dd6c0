"""Operators that read bits, packed blocks and n-grams, against onnx.reference."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

import quantir
from e2e_tests.onnx_builders import (
    Dynamic,
    Fixed,
    f32,
    i32,
    i64,
    ints,
    randn,
    reference,
    runtime,
    side_by_side,
    u8,
    use,
)
from quantir.frontend.onnx.ops.packed import FORMATS
from test.frontend.onnx.oracles import assert_like, compiled_results, saved_bytes

pytestmark = pytest.mark.slow


def assert_same_bits(*uses):
    model, args = side_by_side(uses, 29)
    with np.errstate(all="ignore"):
        expected = reference(model)(*args)
    for output, ours, theirs in zip(
        model.graph.output, compiled_results(*uses, opset=29), expected, strict=True
    ):
        assert ours.dtype == theirs.dtype
        np.testing.assert_array_equal(ours.astype(float), theirs.astype(float), output.name, strict=True)


@pytest.mark.parametrize("given", [np.asarray, Fixed])
def test_packed_formats_are_exact(given):
    assert_same_bits(
        *(
            use(
                "DequantizePacked",
                given(ints(u8, 6 * each.bytes)),
                format=f"gguf:{name}",
                shape=[2, 3 * each.elements],
            )
            for name, each in FORMATS.items()
        )
    )


def packed(name, rows, depth):
    """Random blocks, whose float16 scales are finite, and the matrix that they stand for."""
    data = ints(u8, rows, depth // FORMATS[name].elements * FORMATS[name].bytes) & 0xBB
    model, args = side_by_side(
        [use("DequantizePacked", data.ravel(), format=f"gguf:{name}", shape=[rows, depth])], 29
    )
    return data, reference(model)(*args)[0]


def test_rows_of_packed_tables_are_gathered():
    indices, kinds = Dynamic(i64([[4, 0, -1], [2, 5, 2]])), {2: "q4_0", 13: "q5_k", 14: "q6_k", 23: "iq4_xs"}
    tables = {kind: packed(name, 5, 256)[0] for kind, name in kinds.items()}
    tables[1] = np.float16(randn(5, 256)).view(u8)
    options = {"domain": "com.microsoft", "K": 256, "output_dtype": TensorProto.FLOAT}
    assert_like(
        runtime,
        *(
            use("GatherPacked", Fixed(data), indices, packed_type=kind, **options)
            for kind, data in tables.items()
        ),
    )


@pytest.mark.parametrize(("kind", "name"), [(2, "q4_0"), (13, "q5_k"), (20, "iq4_nl"), (40, "nvfp4")])
def test_packed_weights_stay_narrow_in_a_matmul(kind, name, tmp_path):
    x, (data, weight) = randn(3, 1024), packed(name, 512, 1024)
    options = {"domain": "com.microsoft", "K": 1024, "N": 512, "activation_type": "relu2"}
    compiled = quantir.compile(
        side_by_side([use("MatMulPacked", x, Fixed(data), packed_type=kind, **options)])[0]
    )
    expected = (x @ weight.T).clip(0) ** 2
    np.testing.assert_allclose(compiled(x)[0], expected, rtol=0, atol=1e-5 * expected.max(), strict=True)
    assert saved_bytes(compiled, tmp_path) < 1.1 * data.size + 20_000


@pytest.mark.parametrize("given", [np.asarray, Fixed])
def test_bit_casts_between_narrow_types(given):
    pairs = [("int4", "uint4"), ("float4_e2m1fn", "int4"), ("int4", "float4_e2m1fn"), ("uint2", "int2")]
    pairs += [("float8_e4m3fn", "int8"), ("uint8", "float8_e5m2"), ("bfloat16", "float16")]
    dtypes = [[np.dtype(getattr(ml_dtypes, name, name)) for name in pair] for pair in pairs]
    x, code = f32([0, 1, 3, -2, -6]).astype(i32), helper.np_dtype_to_tensor_dtype
    assert_same_bits(*(use("BitCast", given(x.astype(source)), to=code(to)) for source, to in dtypes))


@pytest.mark.parametrize("given", [np.asarray, Fixed])
def test_e8m0_rounds_as_asked(given):
    x = np.ldexp([[1], [1.25], [1.5], [1.75]], [-130, -128, -127, -126, -1, 0, 126, 127])
    x, codes = np.append(x, [0, np.nan]), np.arange(256, dtype=u8).view(ml_dtypes.float8_e8m0fnu)
    assert_same_bits(
        *(
            use("Cast", given(x.astype(dtype)), to=TensorProto.FLOAT8E8M0, round_mode=mode)
            for dtype in (np.float32, np.float64)
            for mode in ("up", "down", "nearest")
        ),
        use("Cast", given(codes), to=TensorProto.FLOAT),
    )


def test_e8m0_saturates_as_the_standards_table_says():
    x = f32([0, np.inf, np.nan, 3e38, 1e-42])
    casts = [use("Cast", x, to=TensorProto.FLOAT8E8M0, saturate=each) for each in (1, 0)]
    codes = [each.view(u8).tolist() for each in compiled_results(*casts, opset=25)]
    assert codes == [[0, 254, 255, 254, 0], [255] * 5]


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_ngrams_with_weights(mode):
    vocabulary = {
        "pool_int64s": [1, 2, 0, 1, 2, 2, 0, 1, 2],
        "ngram_counts": [0, 2, 6],
        "ngram_indexes": [4, 1, 0, 2, 3],
    }
    options = {
        "min_gram_length": 1,
        "max_gram_length": 3,
        "max_skip_count": 2,
        "weights": [0.5, 2.0, 3.0, 4.0, 5.0],
    }
    rows = ints(i64, 3, 12, lo=0, hi=3)
    assert_like(
        reference,
        *(
            use("TfIdfVectorizer", Dynamic(x), mode=mode, **vocabulary, **options)
            for x in (rows, rows[0, :0])
        ),
    )
