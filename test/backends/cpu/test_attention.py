"""Fused attention against eager mode in float64, at the sizes where its blocks begin and end."""

import re

import pytest
import torch
from torch.export import Dim
from torch.nn import functional as F

from quantir.api.lowering import emit
from quantir.runtime.cpu import CpuExecutable, Guard
from test.frontend.torch.eager import compiled_from, module_of


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def operands(queries, keys, depth=8, width=8, heads=(2, 2), batch=2):
    return (
        2 * randn(batch, heads[0], queries, depth),
        randn(batch, heads[1], keys, depth).flip(-1),
        randn(batch, heads[1], keys, width),
    )


def check(compiled, function, inputs, atol=3e-6):
    """It runs between guard pages."""
    assert [each.kernel for each in compiled.program.contractions] == ["fused-attention"] * 2
    guarded = CpuExecutable(compiled.program, compiled.signature, Guard.AFTER)
    (actual,) = guarded.run([x.contiguous().numpy() for x in inputs], 2)
    expected = function(*(x.double() if x.is_floating_point() else x for x in inputs))
    torch.testing.assert_close(torch.from_numpy(actual).double(), expected, rtol=0, atol=atol, equal_nan=True)


def check_static(function, *inputs, **options):
    check(compiled_from(function, *inputs, **options), function, inputs)


def in_pieces(q, k, v, mask):
    """With NaN for a query that sees no key."""
    scores = q @ k.mT / 3
    return (scores + mask if mask.is_floating_point() else scores.masked_fill(~mask, -torch.inf)).softmax(
        -1
    ) @ v


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


@pytest.mark.parametrize(
    "sizes",
    [(1, 300, 64, 64), (2, 5, 3, 9), (3, 1, 1, 1), (17, 97, 20, 5), (64, 96, 32, 12), (50, 200, 8, 24)],
)
def test_sizes_round_the_blocks(sizes):
    check_static(F.scaled_dot_product_attention, *operands(*sizes))


@pytest.mark.parametrize("target", ["x86-64-v2", "portable"])
def test_narrower_vectors(target):
    check_static(causal, *operands(40, 110, 16, 16), target=target)


@pytest.mark.parametrize(("queries", "keys"), [(2, 9), (200, 200), (130, 20), (20, 130)])
def test_causal(queries, keys):
    check_static(causal, *operands(queries, keys))


@pytest.mark.parametrize("queries", [2, 33])
@pytest.mark.parametrize("heads", [(6, 2), (3, 1)])
def test_heads_that_share_keys(queries, heads):
    check_static(
        lambda *inputs: F.scaled_dot_product_attention(*inputs, enable_gqa=True),
        *operands(queries, 21, heads=heads),
    )


@pytest.mark.parametrize("shape", [(2, 1, 1, 200), (19, 200), (2, 2, 19, 1), (200,)])
@pytest.mark.parametrize("boolean", [True, False])
def test_masks_that_hide_whole_blocks_and_whole_rows(shape, boolean):
    visible = randn(*shape) > -0.5
    visible[..., 1:150] = False
    visible[(0,) * max(len(shape) - 1, 1)] = False
    check_static(in_pieces, *operands(19, 200), visible if boolean else visible.float().log())


def test_the_least_float_hides_a_key_unless_it_is_on_all():
    mask = torch.zeros(20, 120)
    mask[0], mask[1:, :100] = (torch.finfo(torch.float32).min,) * 2
    check_static(in_pieces, *operands(20, 120), mask)


def test_a_mask_that_is_a_formula_is_never_stored():
    def banded(q, k, v, positions, padding):
        return in_pieces(q, k, v, ((positions[:, None] - positions).abs() < 30) & padding[:, None, None])

    inputs = (*operands(333, 333), torch.arange(333), randn(2, 333) > -1)
    check_static(banded, *inputs)
    shapes = re.findall(r"= \w+\[([\d, ]+)\]", emit(module_of(banded), inputs, form="loops"))
    assert max(torch.Size(map(int, shape.split(","))).numel() for shape in shapes) < 333 * 333 // 8


@pytest.mark.parametrize("queries", [2, 16])
def test_scores_that_are_huge_or_not_numbers(queries):
    q, k, v = operands(queries, 100)
    q[0, 0, 0, 0], q[0, 1, 1], k[1, 0, 98, 0] = torch.nan, 1e6 * q[0, 1, 1], torch.inf
    check_static(in_pieces, q, k, v, torch.zeros(100))


def test_every_size_dynamic():
    def function(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, scale=0.3)

    examples = (*operands(10, 11, 4, 5, (3, 3)), randn(10, 11))
    dims = tuple(dict.fromkeys(range(x.ndim), Dim.AUTO) for x in examples)
    compiled = compiled_from(function, *examples, dynamic_shapes=(dims,))
    for sizes in [(1, 200, 16, 6), (2, 3, 2, 3), (3, 96, 5, 11), (37, 193, 9, 12)]:
        check(compiled, function, (*operands(*sizes, (4, 4), 3), randn(*sizes[:2])))


def with_a_past(q, old_k, k, old_v, v):
    return causal(q, torch.cat([old_k, k], -2), torch.cat([old_v, v], -2))


def past_operands(queries, past, new):
    q, k, v = operands(queries, past + new)
    return q, *k.split([past, new], -2), *v.split([past, new], -2)


def test_a_past_of_any_length_is_read_in_place():
    examples = tuple(x.contiguous() for x in past_operands(5, 7, 6))
    dims = (({2: Dim.AUTO},) * 5,)
    compiled = compiled_from(with_a_past, *examples, dynamic_shapes=dims)
    assert "f32[2, 2, 13, 8]" not in emit(module_of(with_a_past), examples, form="loops")
    for sizes in [(2, 200, 2), (150, 97, 100), (40, 3, 9), (20, 96, 2)]:
        check(compiled, with_a_past, past_operands(*sizes))


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize(
    "join",
    [
        lambda a, b: (torch.cat([a, b], -2), torch.cat([b, a], -2)),
        lambda a, b: (torch.cat([a, b], -2)[..., 105:, :],) * 2,
        lambda a, b: (torch.cat([a, b], -2)[..., :50, :],) * 2,
        lambda a, b: (torch.cat([a, b], -2).flip(-2),) * 2,
        lambda a, b: (torch.cat([b, a, -b], -2),) * 2,
        lambda a, b: (torch.cat([a[..., 5:], a[..., :5]], -1),) * 2,
    ],
    ids=["other seams", "past the seam", "before the seam", "reversed", "three parts", "along channels"],
)
def test_other_concatenations(queries, join):
    def function(q, a, b):
        return F.scaled_dot_product_attention(q, *join(a, b))

    check_static(function, *past_operands(queries, 100, 10)[:3])


@pytest.mark.parametrize("queries", [1, 20])
def test_a_soft_cap_in_pieces(queries):
    check_static(lambda q, k, v: ((q @ k.mT * 0.7 / 2).tanh() * 2).softmax(-1) @ v, *operands(queries, 100))


def test_the_error_does_not_grow_with_the_keys():
    q, k, v = operands(8, 100_000, heads=(1, 1), batch=1)
    check_static(F.scaled_dot_product_attention, q / 8, k, v + 1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_other_float_types(dtype):
    inputs = [x.to(dtype) for x in operands(20, 100)]
    check(compiled_from(causal, *inputs), causal, inputs, atol=4 * torch.finfo(dtype).eps)


def test_the_weights_are_within_a_few_units_of_one():
    """Each query sees a score of 0 and one below, and reads the weight of the second."""
    gaps = torch.cat([torch.linspace(0, 3, 30_000), torch.linspace(3, 200, 2_000)])
    q, k, v = -gaps.view(1, -1, 1), torch.tensor([[[0.0], [1.0]]]), torch.tensor([[[0.0], [1.0]]])
    compiled = compiled_from(F.scaled_dot_product_attention, q, k, v)
    check(compiled, F.scaled_dot_product_attention, (q, k, v), atol=2**-23)
    assert not compiled(q, k, v)[0, gaps > 88].any()
