"""GroupQueryAttention's sinks and kinds of cache, against ONNX Runtime."""

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn

import quantir
from e2e_tests.onnx_builders import Dynamic, Fixed, f32, i8, i32, ints, randn, runtime, side_by_side, u8, use
from test.frontend.onnx.oracles import assert_like, assert_rejected, compiled_results

_INPUTS = "q k v past_k past_v last total cos sin positions bias sinks k_scale v_scale q_norm k_norm counts"
TABLES = {"cos": np.cos(randn(32, 8)), "sin": np.sin(randn(32, 8)), "do_rotary": 1}
SINKS = Fixed(f32([-1, 0.5, 2, 4]))


def attention(length, ends, past=0, outputs=3, **more):
    """Four heads of 16 in two groups. `ends` counts tokens, and `more` has inputs and attributes."""
    inputs = {
        name: randn(len(ends), length, 64 if name == "q" else 32, seed=i) for i, name in enumerate("qkv")
    }
    inputs |= {f"past_{name}": randn(len(ends), 2, past, 16, seed=ord(name)) for name in "kv" if past}
    inputs |= {"last": i32(ends) - 1, "total": i32(max(ends))}
    given = [more.pop(name, inputs.get(name)) for name in _INPUTS.split()]
    while given[-1] is None:
        given.pop()
    heads = {"num_heads": 4, "kv_num_heads": 2, "domain": "com.microsoft"}
    return use("GroupQueryAttention", *given, outputs=outputs, **heads, **more)


def quantized(bits, kind, past, batch=1):
    scales = 1 + abs(randn(2, *((1, 2, 1, 16) if kind == "PER_CHANNEL" else (1,))))
    options = {"kv_cache_bit_width": bits}
    for i, name in enumerate("kv"):
        codes = ints(i8 if bits == 8 else u8, batch, 2, past, 2 * bits, seed=i)
        options |= {f"past_{name}": Dynamic(codes, (2,)), f"{name}_quant_type": kind}
        options[f"{name}_scale"] = Fixed(scales[i] * 2 / 2**bits)
    return options


def test_sinks_join_the_softmax():
    assert_like(
        runtime,
        attention(5, [5], sinks=SINKS),
        attention(1, [7, 7], 6, sinks=SINKS, softcap=2.0, local_window_size=3, bias=randn(1, 4, 1, 7)),
        attention(3, [3], smooth_softmax=1),
    )


def test_a_quantized_cache_is_read_and_extended():
    assert_like(
        runtime,
        attention(1, [4], **quantized(8, "PER_CHANNEL", 3)),
        attention(3, [5], sinks=SINKS, **quantized(4, "PER_TENSOR", 2)),
    )


@pytest.mark.slow
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("kind", ["PER_TENSOR", "PER_CHANNEL"])
def test_a_quantized_cache_from_the_prompt_on(bits, kind):
    steps = [(5, 5, 0), (1, 6, 5)]
    assert_like(
        runtime,
        *(attention(n, [end] * 2, **TABLES, **quantized(bits, kind, past, 2)) for n, end, past in steps),
    )


@pytest.mark.slow
def test_a_float8_cache_gives_what_its_values_give():
    options, past = quantized(8, "PER_TENSOR", 3), randn(1, 2, 3, 16).astype(float8_e4m3fn)
    options |= {"past_k": past, "past_v": past, "k_scale": f32([0.5]), "v_scale": f32([0.5])}
    new = randn(1, 1, 32)
    results = compiled_results(attention(1, [4], k=new, v=new, **options))
    new, past = f32((2 * new).astype(float8_e4m3fn)) / 2, f32(past) / 2
    model, args = side_by_side([attention(1, [4], k=new, v=new, past_k=past, past_v=past)])
    y, keys, _ = runtime(model)(*args)
    np.testing.assert_allclose(results[0], y, atol=1e-5)
    np.testing.assert_array_equal(results[1], (2 * keys).astype(float8_e4m3fn), strict=True)


@pytest.mark.slow
def test_the_scores_may_be_a_result():
    options = {
        "outputs": 4,
        "softcap": 2.0,
        "local_window_size": 3,
        "bias": randn(1, 1, 2, 6),
        "sinks": SINKS,
    }
    assert_like(runtime, *(attention(2, [6], 4, qk_output=stage, **options) for stage in (1, 2)))


@pytest.mark.slow
def test_queries_and_keys_are_normalized_before_they_turn():
    q, k, weight = randn(1, 3, 4, 16), randn(1, 3, 2, 16, seed=1), randn(16)
    (y, *_) = compiled_results(
        attention(3, [3], q_norm=weight, k_norm=-weight, qk_norm_epsilon=0.1, **TABLES)
    )
    q, k = ((x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.1) * weight).reshape(1, 3, -1) for x in (q, -k))
    model, args = side_by_side([attention(3, [3], q=q, k=k, **TABLES)])
    np.testing.assert_allclose(y, runtime(model)(*args)[0], atol=1e-5)


@pytest.mark.slow
def test_padded_chunks_match_in_their_valid_rows():
    ends, counts = [7, 2, 4], [3, 2, 0]
    model, args = side_by_side([attention(3, ends, 8, total=i32(8), counts=i32(counts), **TABLES)])
    (y, *cache), (wanted, *wanted_cache) = quantir.compile(model)(*args), runtime(model)(*args)
    for row, (end, count) in enumerate(zip(ends, counts, strict=True)):
        np.testing.assert_allclose(y[row, :count], wanted[row, :count], atol=1e-5)
        for ours, theirs in zip(cache, wanted_cache, strict=True):
            np.testing.assert_allclose(ours[row, :, :end], theirs[row, :, :end], atol=1e-5)


def test_more_valid_rows_than_tokens_are_rejected():
    assert_rejected(attention(2, [4], 8, counts=i32([3])), "query_seqlens")


@pytest.mark.slow
@pytest.mark.parametrize(("length", "end", "kept"), [(1, 3, 3), (1, 6, 3), (1, 11, 5), (4, 10, 4), (9, 9, 3)])
def test_a_sliding_cache_drops_old_positions(length, end, kept):
    options = {"sliding_window_cache": 1, "local_window_size": 3, "bias": randn(1, 1, length, end), **TABLES}
    model, args = side_by_side([attention(length, [end], 5, **options)])
    (y, *cache), (wanted, *wanted_cache) = quantir.compile(model)(*args), runtime(model)(*args)
    np.testing.assert_allclose(y, wanted, atol=1e-5)
    for ours, theirs in zip(cache, wanted_cache, strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours[:, :, :kept], theirs[:, :, :kept], atol=1e-5)
