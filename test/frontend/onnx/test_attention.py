"""The corners of ONNX Runtime's attention and embedding operators."""

import functools

import numpy as np
import pytest

from e2e_tests.onnx_builders import Dynamic, i32, i64, randn, runtime, use
from test.frontend.onnx.oracles import assert_like, assert_rejected

contrib = functools.partial(use, domain="com.microsoft")
TABLES = np.cos(randn(16, 8)), np.sin(randn(16, 8))


def test_unidirectional_attention_starts_after_the_past():
    def attention(queries, keys, past):
        new = [Dynamic(randn(2, n, 8, seed=i), (1,)) for i, n in enumerate((queries, keys, keys))]
        more = [None] * 3 + [randn(2, 2, past, 4, seed=i) for i in (3, 4)] if past else []
        return contrib(
            "MultiHeadAttention", *new, *more, outputs=3 if past else 1, num_heads=2, unidirectional=1
        )

    assert_like(runtime, attention(3, 5, 0), attention(1, 5, 0), attention(4, 2, 0), attention(2, 3, 2))


def test_a_mask_with_one_entry_for_all_keys_changes_nothing():
    assert_like(
        runtime, contrib("Attention", randn(2, 3, 8), randn(8, 24), randn(24), i32([[1], [0]]), num_heads=2)
    )


def group_query(length, past, ends, positions=None):
    new = [randn(2, length, width, seed=i) for i, width in enumerate((32, 16, 16))]
    cache = [randn(2, 1, past, 16, seed=i) if past else None for i in (3, 4)]
    inputs = [*new, *cache, i32(ends), i32(past + length), *TABLES, positions]
    return contrib("GroupQueryAttention", *inputs, outputs=3, num_heads=2, kv_num_heads=1, do_rotary=1)


def test_group_query_attention_reads_only_the_first_position_id_of_a_prompt():
    prompt = group_query(3, 0, [2, 2], i64([[4, 2, 7], [1, 3, 5]]))
    assert_like(runtime, prompt, group_query(1, 3, [3, 3], i64([[9], [5]])))


def test_the_scale_of_a_rotary_embedding_changes_nothing():
    assert_like(runtime, contrib("RotaryEmbedding", randn(1, 2, 16), i64([[3, 1]]), *TABLES, scale=2.0))


@pytest.mark.parametrize(
    ("one", "cause"),
    [
        (group_query(1, 3, [3, 4]), "seqlens_k"),
        (contrib("RotaryEmbedding", randn(1, 2, 16), i64([[-1, 1]]), *TABLES), "out of range"),
        (
            contrib(
                "EmbedLayerNormalization", i32([[0, -1]]), None, *TABLES, None, randn(8), randn(8), outputs=2
            ),
            "out of range",
        ),
    ],
)
def test_what_onnx_runtime_rejects_is_rejected(one, cause):
    assert_rejected(one, cause)
