"""Finds the layers of a model that do the same thing with other weights.

It goes by what they do, and not by their classes or attributes: one eager run records each layer's calls to
PyTorch, with their operands named by where they came from. Two layers are alike if their records are equal.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from quantir.torch_internals import DisableTorchFunction, pytree, write_count

_LARGE = 1 << 16
"""A call on this many elements is made once for each shape, since only the shape of its result matters."""


@dataclass(frozen=True)
class Passing:
    """How a layer's result is made of its arguments, if it does nothing.

    The result's first leaf is the hidden states. For each other, `sources` has the number of a leaf of the
    arguments, or None.
    """

    sources: tuple[int | None, ...]
    spec: Any


@dataclass(frozen=True)
class Repeat:
    """`layers` are runs of `period` layers. `weights` names the tensors of each layer of a run."""

    layers: tuple[str, ...]
    period: int
    weights: tuple[tuple[str, ...], ...]
    passing: tuple[Passing, ...]

    def __deepcopy__(self, _: object) -> Repeat:
        return self


@dataclass(eq=False)
class _Record:
    """One call of a layer. It `leaks` if anything but its result outlives it."""

    name: str
    weights: dict[str, Tensor]
    hidden: Tensor | None
    names: dict[int, Any]
    calls: list[Any]
    outer: dict[int, tuple[Tensor, int]] = field(default_factory=dict)
    result: Tensor | None = None
    passing: Passing | None = None
    leaks: bool = False
    has_other_readers: bool = False

    def feeds(self, other: _Record) -> bool:
        return other.hidden is self.result and not self.has_other_readers


def find_repeats(model: nn.Module, run: Callable[[], object]) -> list[Repeat]:
    """The loops that leave the fewest layers to compile. `run` calls the model once."""
    recorder = _Recorder(model)
    with ExitStack() as hooks:
        for name, layer in _layers(model):
            begin = functools.partial(recorder.begin, name)
            hooks.enter_context(layer.register_forward_pre_hook(begin, with_kwargs=True))
            hooks.enter_context(layer.register_forward_hook(recorder.end, with_kwargs=True, prepend=True))
        with recorder:
            run()
    calls = Counter(record.name for record in recorder.records)
    for record in recorder.records:
        record.leaks |= calls[record.name] > 1
    return _fewest_layers(recorder.records)


def _layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The members of the outermost lists of modules."""
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList):
            yield prefix + name, child
        else:
            yield from _layers(child, f"{prefix}{name}.")


def _tensors_of(module: nn.Module, **options: Any) -> Iterator[tuple[str, Tensor]]:
    return itertools.chain(module.named_parameters(**options), module.named_buffers(**options))


class _Recorder(torch.overrides.TorchFunctionMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.records: list[_Record] = []
        self._current: _Record | None = None
        self._holders = Counter(id(tensor) for _, tensor in _tensors_of(model, remove_duplicate=False))
        self._makers: dict[int, tuple[Tensor, _Record]] = {}
        self._results: dict[str, Tensor] = {}

    def begin(self, name: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
        hidden = next((x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)), None)
        previous = self.records[-1] if self.records else None
        if previous is None or hidden is not previous.result:
            self._describe(hidden)
        with DisableTorchFunction():
            weights = {key: x for key, x in _tensors_of(layer) if self._holders[id(x)] == 1}
            names = {id(x): key for key, x in weights.items()} | {id(hidden): "hidden"}
            types = [(names[id(x)], x.shape, x.dtype) for x in (*weights.values(), hidden) if x is not None]
        self._current = _Record(name, weights, hidden, names, [types])
        self.records.append(self._current)

    def end(self, _layer: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        record, self._current = self._current, None
        if record is None:
            return
        places = {id(x): at for at, x in enumerate(pytree.tree_leaves((args, kwargs))) if x is not None}
        leaves, spec = pytree.tree_flatten(output)
        result, hidden = leaves[0] if leaves else None, record.hidden
        with DisableTorchFunction():
            record.leaks |= any(write_count(x) != count for x, count in record.outer.values())
            if not isinstance(result, Tensor) or hidden is None or not record.weights:
                record.leaks = True
                return
            record.leaks |= (result.shape, result.dtype) != (hidden.shape, hidden.dtype)
        record.leaks |= any(x is not None and not isinstance(x, Tensor) for x in leaves)
        sources = tuple(places.get(id(x)) for x in leaves[1:])
        record.result, record.passing = result, Passing(sources, spec)
        record.calls.append((record.names.get(id(result)), record.passing))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = self._call(func, args, kwargs)
        made = [
            x for x in (result if isinstance(result, tuple | list) else [result]) if isinstance(x, Tensor)
        ]
        if made or result is None:  # Otherwise it only asks for a shape or a type.
            call = func, self._describe(args), self._describe(kwargs)
            if record := self._current:
                record.calls.append(call)
                for at, tensor in enumerate(made):
                    if id(tensor) not in record.names and id(tensor) not in record.outer:
                        record.names[id(tensor)] = len(record.calls), at
                        self._makers[id(tensor)] = tensor, record
        return result

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        if not any(isinstance(x, Tensor) and x.numel() >= _LARGE for x in args):
            return func(*args, **kwargs)
        key = repr((func, pytree.tree_map_only(Tensor, lambda x: (x.shape, x.dtype), (args, kwargs))))
        if key in self._results:
            return self._results[key].detach()
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.is_floating_point() and not any(result is x for x in args):
            self._results[key] = result
        return result

    def _describe(self, operand: Any) -> Any:
        """What a record holds for an operand. This also notes who reads the tensors of earlier layers."""
        if isinstance(operand, list | tuple | dict):
            return [self._describe(x) for x in (operand.items() if isinstance(operand, dict) else operand)]
        if not isinstance(operand, Tensor):
            return type(operand), operand
        record = self._current
        if record and id(operand) in record.names:
            return record.names[id(operand)]
        if id(operand) in self._makers:
            _, maker = self._makers[id(operand)]
            maker.has_other_readers |= operand is maker.result
            maker.leaks |= operand is not maker.result
        if record:
            record.outer.setdefault(id(operand), (operand, write_count(operand)))
        return id(operand)


def _fewest_layers(records: Sequence[_Record]) -> list[Repeat]:
    distinct: list[list[Any]] = []
    for record in records:
        if record.calls not in distinct:
            distinct.append(record.calls)
    kinds = [distinct.index(record.calls) for record in records]
    best: dict[int, tuple[int, list[Repeat]]] = {len(records): (0, [])}
    for start in reversed(range(len(records))):
        stop = start  # Of the layers from `start` that a loop could hold.
        while stop < len(records) and not records[stop].leaks:
            if stop > start and not records[stop - 1].feeds(records[stop]):
                break
            stop += 1
        cost, repeats = best[start + 1]
        best[start] = cost + 1, repeats
        for period in range(1, (stop - start) // 2 + 1):
            for end in range(start + 2 * period, stop + 1, period):
                if kinds[end - period : end] != kinds[start : start + period]:
                    break
                cost, repeats = best[end]
                if cost + period < best[start][0]:
                    best[start] = cost + period, [_repeat(records[start:end], period), *repeats]
    return best[0][1]


def _repeat(records: Sequence[_Record], period: int) -> Repeat:
    run = records[:period]
    passing = tuple(record.passing for record in run if record.passing)
    names = tuple(record.name for record in records)
    return Repeat(names, period, tuple(tuple(record.weights) for record in run), passing)
