"""Rolls layers that repeat into a loop, so that they are exported and compiled once.

The model's own code still calls every layer. The first run of them becomes the body of a scan, whose rows are
the stacked weights of all runs, and the others pass the hidden states on. In eager mode only the first run
computes, which makes a short model of the same architecture.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from quantir.llm.tracing.past import current_past
from quantir.llm.tracing.repeats import Passing, Repeat
from quantir.torch_internals import pytree, with_tensors


def roll(model: nn.Module, repeats: Sequence[Repeat]) -> None:
    """This changes the modules of `model`, and none of its tensors."""
    for repeat in repeats:
        layers: list[Any] = [model.get_submodule(name) for name in repeat.layers]
        stacks = nn.Module()
        for place, names in enumerate(repeat.weights):
            for number, name in enumerate(names):
                rows = [operator.attrgetter(name)(layer).detach() for layer in layers[place :: repeat.period]]
                stacks.register_buffer(f"{place}_{number}", torch.stack(rows))
        for number, layer in enumerate(layers):
            give_role(layer, _Body if number < repeat.period else _Skipped)
            layer.repeat_and_place = repeat, number % repeat.period
            for name, _ in list(layer.named_children()) if number >= repeat.period else ():
                delattr(layer, name)
        layers[0].stacked_weights = stacks


def give_role(module: nn.Module, role: type) -> None:
    """Put the methods of `role` before its own. A model may still ask for its class, or its attributes."""
    kind: type = type(module)
    module.__class__ = _subclass(kind, role)


@functools.cache
def _subclass(layer: type, role: type) -> type:
    return type(layer.__name__, (role, layer), {})


class _Body(nn.Module):
    repeat_and_place: tuple[Repeat, int]
    stacked_weights: nn.Module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if (past := current_past()) is None:
            return super().forward(*args, **kwargs)
        repeat, place = self.repeat_and_place
        if place == 0:
            leaves, spec = pytree.tree_flatten((args, kwargs))
            hidden = next(x for x in leaves if isinstance(x, torch.Tensor))
            carried = past.begin_loop(repeat.layers[0], hidden, list(self.stacked_weights.buffers()))
            args, kwargs = pytree.tree_unflatten([carried if x is hidden else x for x in leaves], spec)
        rows = past.weights[sum(map(len, repeat.weights[:place])) :]
        with with_tensors(self, dict(zip(repeat.weights[place], rows, strict=False))):
            output = super().forward(*args, **kwargs)
        if place < repeat.period - 1:
            return output
        return _passed(repeat.passing[place], past.end_loop(pytree.tree_leaves(output)[0]), args, kwargs)


class _Skipped(nn.Module):
    repeat_and_place: tuple[Repeat, int]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        repeat, place = self.repeat_and_place
        hidden = next(x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor))
        return _passed(repeat.passing[place], hidden, args, kwargs)


def _passed(passing: Passing, hidden: torch.Tensor, args: Any, kwargs: Any) -> Any:
    leaves = pytree.tree_leaves((args, kwargs))
    others = (None if at is None else leaves[at] for at in passing.sources)
    return pytree.tree_unflatten([hidden, *others], passing.spec)
