"""Scatters that write over their operand: the answers of eager mode, and no copy where none is needed."""

import re

import pytest
import torch
from torch._higher_order_ops.scan import scan_op
from torch.export import Dim

import quantir
from quantir.api.lowering import emit
from test.frontend.torch.eager import module_of

SLOTS = 3


def state(capacity=7):
    return torch.arange(2 * SLOTS * 2 * capacity * 4.0).view(2, SLOTS, 2, capacity, 4)


def arguments(capacity=7):
    return state(capacity), torch.tensor([1, 0]), torch.tensor([5, -1]), -torch.arange(16.0).view(2, 2, 4)


def layers(step, *carried, fixed):
    return scan_op(step, list(carried), [torch.arange(SLOTS)], fixed)


def apart(cache, text, position, x):
    cache[text, text + 1, :, position] = x
    return cache[text, 1].sum(2)


def twice(cache, text, position, x):
    cache[text, text, :, position] = x
    cache.index_copy_(3, text + 2, x[:, None, :, None].expand(2, SLOTS, 2, 2, 4))
    return x + 1


def old_value_read_later(cache, text, position, x):
    old = cache[text, text]
    cache[text, text] = x[:, :, None].expand(-1, -1, cache.shape[3], -1)
    return old * cache[text, text]


def old_view_read_later(cache, text, position, x):
    old = cache[:, :, :, 5].clone()
    cache[text, text, :, position] = x
    return old * 2


def in_a_scan(cache, text, position, x):
    def step(x, cache, slot, text, position):
        cache = cache.index_put((text[:, None], slot, torch.arange(2), position[:, None]), x)
        return [x + cache[text, slot.view(1), :, 5], cache]

    x, new = layers(step, x, cache, fixed=(text, position))
    cache.copy_(new)
    return x


def recurrent(cache, text, position, x):
    def step(x, cache, slot, text):
        old = cache[text, slot.view(1)]
        return [x + old[:, :, 0], cache.index_put((text, slot), old / 2 + x[:, :, None])]

    x, new = layers(step, x, cache, fixed=(text,))
    cache.copy_(new)
    return x


def old_value_returned(cache, text, position, x):
    old = cache.clone()
    cache[text, text, :, position] = x
    return old + cache


def updates_that_read_the_target(cache, text, position, x):
    cache[text] = cache.flip(1)
    return x + 1


def read_beside_the_scan(cache, text, position, x):
    def step(x, new, slot, text, old):
        return [x + old[0, :, 0], new.index_put((text, slot), x[:, :, None])]

    x, new = layers(step, x, cache, fixed=(text, cache[1].clone()))
    cache.copy_(new)
    return x


def not_state(cache, text, position, x):
    def step(x, cache, slot, text):
        return [x * 2, cache.index_put((text, slot), x[:, :, None])]

    return layers(step, x, cache, fixed=(text,))[1].index_put((text,), x[0, 0, 0])


@pytest.mark.parametrize(
    ("function", "in_place"),
    [
        *(
            (each, True)
            for each in (apart, twice, old_value_read_later, old_view_read_later, in_a_scan, recurrent)
        ),
        *(
            (each, False)
            for each in (old_value_returned, updates_that_read_the_target, read_beside_the_scan, not_state)
        ),
    ],
)
def test_state_is_written_where_it_lies_unless_its_old_value_is_needed(function, in_place):
    dims = (({3: Dim("capacity", min=7)}, None, None, None),)
    with torch.no_grad():
        exported = torch.export.export(module_of(function), arguments(8), dynamic_shapes=dims)
    assert (re.search(r"move \w+ = .* from x0", emit(exported, (), form="loops")) is not None) == in_place
    compiled, ours, theirs = quantir.compile(exported), arguments(9), arguments(9)
    for _ in range(2):
        with torch.no_grad():
            torch.testing.assert_close(compiled(*ours), function(*theirs), rtol=0, atol=0)
        assert torch.equal(ours[0], theirs[0])


def test_two_states_that_are_written_from_each_other():
    def function(a, b, at):
        from_a, from_b = a[:2].clone(), b[:2].clone()
        a[at], b[at] = from_b, from_a
        return at + 1

    def inputs():
        return torch.arange(12.0).view(4, 3), -torch.arange(12.0).view(4, 3), torch.tensor([1, 0])

    ours, theirs = inputs(), inputs()
    quantir.compile(module_of(function), inputs())(*ours)
    function(*theirs)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_a_temporary_is_not_copied():
    def function(x, at):
        y = x.cumsum(0)
        return y.index_put((at,), x[0]).sum(0)

    inputs = torch.arange(40).view(10, 4), torch.tensor([3, 4])
    assert "move" in emit(module_of(function), inputs, form="loops")
    assert torch.equal(quantir.compile(module_of(function), inputs)(*inputs), function(*inputs))


def test_a_bad_index_fails_and_writes_nothing_outside_the_state():
    compiled, memory = quantir.compile(module_of(apart), arguments()), torch.zeros(3, *state().shape)
    with pytest.raises(quantir.InputError, match="out of range"):
        compiled(memory[1], torch.tensor([2, 0]), *arguments()[2:])
    assert not memory[::2].any()
