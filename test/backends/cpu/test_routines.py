"""Sorts, scans, scatters and bags against eager mode, at the sizes where their routines change course."""

import numpy as np
import pytest
import torch
from torch.export import Dim
from torch.nn import functional as F

import quantir
from quantir.api.lowering import emit
from test.frontend.torch.eager import assert_like_eager, compiled_from, module_of

LENGTHS = (2, 16, 17, 33, 64, 65, 140, 141, 513, 2049, 5000)


def rows_of(length, dtype):
    """Spread out, with many ties, in order, in reverse order, crowded near zero, and with special values."""
    generator = torch.Generator().manual_seed(length)
    normal = torch.randn(length, generator=generator, dtype=torch.float64)
    ramp, special = torch.arange(length).double() - 9, normal.clone()
    if dtype.is_floating_point:
        special[::3] = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf, 0.0, -0.0]).repeat(length)[
            :length:3
        ]
        special[1::7] = -0.0
    rows = torch.stack([normal * 1e3, normal.round(), ramp, -ramp, normal**15, special])
    rows = rows if dtype.is_floating_point else rows.long()
    if dtype == torch.int64:
        rows[-1, 0], rows[-1, -1] = torch.iinfo(dtype).max, torch.iinfo(dtype).min
    return rows.to(dtype)


def assert_same(actual, expected, **tolerances):
    torch.testing.assert_close(actual, expected, **{"rtol": 0, "atol": 0, **tolerances}, equal_nan=True)


def of_any_size(function, *examples):
    dims = tuple(dict.fromkeys(range(x.ndim), Dim.AUTO) for x in examples)
    return compiled_from(function, *examples, dynamic_shapes=(dims,), threads=2)


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


@pytest.mark.parametrize(
    "dtype", [torch.float32, *slow(torch.int64, torch.float64, torch.bfloat16, torch.uint8, torch.int16)]
)
def test_every_rank_is_that_of_a_stable_sort(dtype):
    def ranks(x):
        half = (x.shape[1] + 1) // 2
        return x.argsort(stable=True), x.topk(2)[1], x.topk(half)[1], x.kthvalue(half)[1]

    compiled = of_any_size(ranks, rows_of(9, dtype))
    for length in LENGTHS[1:]:
        x, half = rows_of(length, dtype), (length + 1) // 2
        up, down = x.argsort(stable=True), x.argsort(descending=True, stable=True)
        assert_same(compiled(x), (up, down[:, :2], down[:, :half], up[:, half - 1]))


def test_top_k_of_a_fixed_count_along_an_outer_axis():
    x, counts = rows_of(3000, torch.float32).T.contiguous(), (0, 1, 32, 33, 200)
    results = compiled_from(lambda x: [x.topk(k, 0, largest=False)[1] for k in counts], x)(x)
    assert_same(results, [x.argsort(dim=0, stable=True)[:k] for k in counts])


def test_order_statistics_and_searches():
    def statistics(x, ids):
        ordered = x.sort()[0]
        return {
            "median": x.median(1)[0],
            "nanmedian": x.nanmedian(1)[0],
            "mode": ids.mode(1)[0],
            "left": torch.searchsorted(ordered, x),
            "right": torch.searchsorted(ordered, x, right=True),
            "bucketize": torch.bucketize(ids, ordered[0], out_int32=True),
            "isin": torch.isin(x, x[-2:, ::2]),
            "isin_few": torch.isin(ids, ids[1, :3], invert=True),
        }

    assert_like_eager(statistics, rows_of(300, torch.float32), rows_of(300, torch.int64))


@pytest.mark.parametrize("axis", [1, *slow(0)])
def test_scans_of_any_size(axis):
    def scans(x, ids):
        small = x.clamp(-9, 9)
        return (
            *x.cummax(axis),
            *ids.cummin(axis),
            ids.cumsum(axis),
            small.cumsum(axis),
            small.logcumsumexp(axis),
        )

    compiled = of_any_size(scans, rows_of(9, torch.float32), rows_of(9, torch.uint8))
    for length in (2, 17, 8266):
        inputs = rows_of(length, torch.float32), rows_of(length, torch.uint8)
        assert_same(compiled(*inputs), scans(*inputs), rtol=1e-6, atol=1e-6)


def test_scatters_keep_the_order_of_updates_that_meet():
    def scatters(x, at, rows, updates):
        return {
            "along_rows": x.scatter_add(1, at, updates),
            "along_columns": x.scatter_reduce(0, at % 7, updates, "amax"),
            "fewer_rows": x.scatter(1, at[:5], updates),
            "whole_rows": x.index_add(0, rows, updates[:, :37]),
        }

    generator = torch.Generator().manual_seed(0)
    x, updates = torch.randn(2, 300, 37, generator=generator)
    at, rows = (
        torch.randint(37, (300, 37), generator=generator),
        torch.randint(9, (300,), generator=generator),
    )
    assert_like_eager(scatters, x, at, rows, updates)


def test_threads_share_the_columns_of_a_scatter_along_the_first_axis():
    generator = torch.Generator().manual_seed(0)
    x, updates = torch.randn(2, 200, 96, generator=generator)
    inputs = x, torch.randint(9, (200, 96), generator=generator), updates
    module = module_of(lambda x, at, updates: x.scatter_add(0, at, updates))
    assert "parallel i0 < 3 by 1" in emit(module, inputs, form="loops", threads=4)
    assert_same(compiled_from(module, *inputs, threads=4)(*inputs), module(*inputs))


def bags(ids, table, offsets):
    weights, options = table[ids.clamp(0, 5), 0], [{"mode": mode} for mode in ("sum", "mean", "max")]
    options += [{"mode": "sum", "per_sample_weights": weights}, {"mode": "mean", "padding_idx": 3}]
    return [F.embedding_bag(ids, table, offsets, **each) for each in options]


def test_embedding_bags_may_be_empty_and_check_their_positions():
    ids, offsets = torch.arange(40) * 7 % 11, torch.tensor([0, 0, 3, 3, 4, 40])
    table = torch.randn(11, 19, generator=torch.Generator().manual_seed(0))
    compiled = of_any_size(bags, ids, table, offsets)
    for inputs in ((ids, table, offsets), (ids[:9], -table, offsets[:4])):
        assert_same(compiled(*inputs), bags(*inputs), rtol=1e-5, atol=1e-5)
    for bad in ((ids + 1, offsets), (ids - 1, offsets), (ids, offsets.flip(0)), (ids, offsets * 2)):
        with pytest.raises(quantir.InputError, match="out of range"):
            compiled(bad[0], table, bad[1])


def test_linalg_keeps_the_name_of_a_sort_and_compiles_to_its_routine():
    x = rows_of(100, torch.float32)
    module = quantir.lower(module_of(lambda x: x.argsort(stable=True)), (x,))
    assert 'name = "argsort"' in str(module)
    assert "while" in emit(module, form="loops")
    np.testing.assert_array_equal(quantir.compile(module, cache=False)(x.numpy())[0], x.argsort(stable=True))
