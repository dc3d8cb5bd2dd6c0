"""Attention to a key-value cache that a loop over layers updates, against eager mode."""

import functools
import re

import pytest
import torch
from torch._higher_order_ops.scan import scan_op
from torch.export import Dim

import quantir
from quantir.api.lowering import emit
from quantir.runtime.cpu import CpuExecutable, Guard
from test.frontend.torch.eager import compiled_from

TEXTS, SLOTS, KEY_HEADS, HEADS, CHANNELS, WINDOW = 3, 2, 2, 6, 24, 70


def write(cache, text, slot, positions, new):
    """`cache` is [text, slot, key head, position, channel], and `new` is [row, token, key head, channel]."""
    return torch.ops.aten.index_put(cache, [text[:, None], slot, None, positions], new.to(cache.dtype))


def read(cache, text, slot, count):
    """[row, key head, 1, position, channel], for the first `count` positions.

    With a slice in place of `narrow_copy`, `torch.export` would require `count` to be less than the capacity.
    """
    rows = cache.flatten(0, 1).index_select(0, text * cache.shape[1] + slot)
    return rows.narrow_copy(2, 0, count).float().unsqueeze(2)


def attend(query, keys, values, visible, bias=None, sinks=None):
    """`query` and the result are [row, head, token, channel], and `visible` is [row, token, position].

    `bias` is [row, head, token, position]. `sinks` has a score for each head, of one more key and value of 0.
    """
    heads, visible = (keys.shape[1], -1), visible[:, None, None]
    mask = None
    if bias is not None or sinks is not None:
        mask = torch.where(visible, 0.0 if bias is None else bias.unflatten(1, heads), -torch.inf)
    if sinks is not None:
        sinks = sinks.view(*heads, 1, 1).expand(query.shape[0], -1, -1, query.shape[2], 1)
        mask = torch.cat([sinks, mask.expand(*sinks.shape[:-1], -1)], -1)
        keys, values = (torch.cat([x.new_zeros(*x.shape[:3], 1, x.shape[4]), x], 3) for x in (keys, values))
    scores = query.unflatten(1, heads) @ keys.mT * query.shape[-1] ** -0.5
    scores = torch.where(visible, scores, -torch.inf) if mask is None else scores + mask
    return (scores.softmax(-1) @ values).flatten(1, 2)


class Layers(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def layer(self, x, keys, values, slot, new, text, positions, every, learned):
        keys, values = (write(each, text, slot, positions, new[at]) for at, each in enumerate((keys, values)))
        distance = positions[:, :, None] - every
        visible = (distance >= 0) & (distance < WINDOW) if self.kind == "window" else distance >= 0
        bias = learned[distance.clamp(0, 7)].movedim(-1, 1) if self.kind == "bias" else None
        past = (read(each, text, slot, every.shape[0]) for each in (keys, values))
        return [
            x + attend(x, *past, visible, bias, learned[0] if self.kind == "sinks" else None),
            keys,
            values,
        ]

    def forward(self, x, new, text, positions, every, learned, keys, values):
        fixed = new, text, positions, every, learned
        slots = torch.arange(SLOTS)
        if self.kind == "causal":
            x, *caches = scan_op(lambda *each: self.layer(*each), [x, keys, values], [slots], fixed)
        else:  # Without a loop it is exported much sooner.
            x, *caches = self.layer(x, keys, values, slots[1], *fixed)
        for old, cache in zip((keys, values), caches, strict=True):
            old.copy_(cache)
        return x


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


def arguments(text, positions, count, capacity, dtype=torch.float16):
    positions = torch.tensor(positions)
    rows, tokens = positions.shape
    keys, values = randn(capacity, 2, TEXTS, SLOTS, KEY_HEADS, CHANNELS).to(dtype).permute(1, 2, 3, 4, 0, 5)
    x, new = randn(rows, HEADS, tokens, CHANNELS), randn(2, rows, tokens, KEY_HEADS, CHANNELS)
    return [
        x,
        new,
        torch.tensor(text),
        positions,
        torch.arange(count),
        randn(8, HEADS),
        keys.contiguous(),
        values.contiguous(),
    ]


@functools.cache
def exported(step, kind, dtype):
    if step == "decode":
        examples, rows = arguments([0, 1], [[4], [5]], 9, 11, dtype), Dim("rows", max=16)
        sizes = {0: rows}, {1: rows}, {0: rows}, {0: rows}
    else:
        examples, tokens = arguments([1], [range(5)], 9, 11, dtype), Dim("tokens", max=256)
        sizes = {2: tokens}, {2: tokens}, None, {1: tokens}
    cache = {0: Dim.DYNAMIC, 3: Dim.DYNAMIC}
    with torch.no_grad():
        return torch.export.export(
            Layers(kind), tuple(examples), dynamic_shapes=(*sizes, {0: Dim.DYNAMIC}, None, cache, cache)
        )


@functools.cache
def compiled(step, kind, dtype, threads=2):
    return quantir.compile(exported(step, kind, dtype), threads=threads, cache=False)


CALLS = {
    "decode": [
        ([2], [[0]], 2, 4),
        ([1, 0, 1, 1], [[255], [17], [256], [600]], 650, 700),
        ([0], [[39]], 40, 40),
    ],
    "prefill": [
        ([2], [range(37)], 37, 50),
        ([1], [range(290, 310)], 400, 400),
        ([0], [[300, 301]], 302, 400),
    ],
}


@pytest.mark.parametrize("step", CALLS)
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("causal", torch.float16),
        ("window", torch.float32),
        ("sinks", torch.float16),
        ("bias", torch.bfloat16),
    ],
)
def test_the_cache_is_read_and_written_where_it_lies(step, kind, dtype):
    model = compiled(step, kind, dtype)
    assert [each.kernel for each in model.program.contractions] == ["fused-attention"] * 2
    loops = emit(exported(step, kind, dtype), (), form="loops")
    assert len(re.findall(r"move .* from x[67]", loops)) == 2
    assert not re.search(rf"kernel \w+ = \w+\[[^\]]*(every|size)[^\],]*, {CHANNELS}\]", loops)
    for call in CALLS[step]:
        ours, theirs = arguments(*call, dtype), arguments(*call, dtype)
        with torch.no_grad():
            torch.testing.assert_close(model(*ours), Layers(kind)(*theirs), rtol=0, atol=1e-5)
        torch.testing.assert_close(ours[-2:], theirs[-2:], rtol=0, atol=0)


@pytest.mark.parametrize("step", CALLS)
@pytest.mark.parametrize("side", [Guard.AFTER, Guard.BEFORE])
def test_no_buffer_is_overrun(step, side):
    model = compiled(step, "causal", torch.float16)
    for call in CALLS[step]:
        (actual,) = CpuExecutable(model.program, model.signature, side).run(
            [x.numpy() for x in arguments(*call)], 2
        )
        assert torch.equal(torch.from_numpy(actual), model(*arguments(*call)))


@pytest.mark.parametrize("kind", ["causal", "sinks"])
@pytest.mark.parametrize("position", [0, 20, 255, 256, 530])
def test_a_decoded_row_does_not_depend_on_threads_other_rows_or_hidden_keys(kind, position):
    together = arguments([0, 1, 2], [[799], [position], [3]], 800, 900)
    x, new, text, positions, every, learned, *caches = together
    short = [cache[:, :, :, : position + 2].clone() for cache in caches]
    alone = x[1:2], new[:, 1:2], text[1:2], positions[1:2], every[: position + 2], learned, *short
    for cache in caches:
        cache[1, :, :, position + 1 :] = torch.nan
    expected = compiled("decode", kind, torch.float16, 1)(*alone)
    assert expected.isfinite().all()
    assert torch.equal(compiled("decode", kind, torch.float16)(*together)[1:2], expected)


def test_keys_outside_a_window_are_not_read():
    for step, positions in (("decode", [[500]]), ("prefill", [range(500, 540)])):
        model, inputs = (
            compiled(step, "window", torch.float32),
            arguments([0], positions, 600, 600, torch.float32),
        )
        expected = model(*inputs)
        for cache in inputs[-2:]:
            cache[:, :, :, : 501 - WINDOW] = cache[:, :, :, 540:] = torch.nan
        assert torch.equal(model(*inputs), expected)


def test_a_text_that_the_cache_does_not_have_is_an_error():
    def lookup(query, cache, text):
        past = read(cache, text, 1, 5)
        return attend(query, past, past, torch.ones(1, query.shape[2], 5, dtype=torch.bool))

    for tokens in (1, 20):
        x, _, text, *_, cache = arguments([0], [range(tokens)], 5, 30)
        model = compiled_from(lookup, x, cache, text)
        with pytest.raises(quantir.InputError, match="out of range"):
            model(x, cache, text + 10**9)
