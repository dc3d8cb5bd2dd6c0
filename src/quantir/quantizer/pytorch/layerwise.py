"""Calibrate a PyTorch model one block at a time, whatever the code between its blocks does.

The model's own `forward` is called once for each block and batch. Blocks that have run already return their
saved outputs without computing, the current block runs and its output is saved, and the call stops there.
So masks, position embeddings, skip connections and encoder states reach each block just as they do in the
whole model, and nothing here knows an architecture.

A first pass with one batch finds the order of the blocks and how long each one's output is needed.
"""

import collections
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from quantir.errors import UnsupportedError
from quantir.frontend.huggingface.experts import ExpertLayers
from quantir.quantizer.calibration import Batch
from quantir.quantizer.engine import Calibration
from quantir.quantizer.job import Job, fingerprint
from quantir.quantizer.layers import Feed
from quantir.quantizer.pytorch.running import Runner, Stop, placeholder, wrapping
from quantir.quantizer.recipe import Recipe
from quantir.quantizer.statistics import Observer
from quantir.torch_internals import DisableTorchFunction, pytree

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
FLOAT = "float"
_SAVABLE = (torch.Tensor, bool, int, float, str, type(None))

# Stands in for a block's `forward`. It gets the block's name, and the real call with its arguments bound.
Interceptor = Callable[[str, functools.partial[Any]], Any]


@dataclass
class Call:
    """One call of a block in the first pass. `last_use` indexes the last call that needs its output."""

    block: str
    last_use: float
    layers: set[str] = field(default_factory=set)
    structure: Any = None
    checksum: str = ""


def calibrate_layerwise(
    runner: Runner, feeds: Sequence[Feed], batches: Sequence[Batch], recipe: Recipe, job: Job
) -> Calibration:
    blocks = Blocks(runner, feeds, batches, job)
    for span in blocks.spans():
        observer = Observer(blocks.feeds_of(span), recipe, len(batches))
        with runner.forgetting(), runner.observing(observer.feeds, observer.observe):
            for position in range(len(batches)):
                blocks.run(span, position)
        yield observer.statistics


class NotInBlocksError(UnsupportedError):
    """The model cannot be run a block at a time."""


class Blocks:
    """Runs a model one span of its blocks at a time. Each of the `streams` has activations of its own."""

    def __init__(
        self,
        runner: Runner,
        feeds: Sequence[Feed],
        batches: Sequence[Batch],
        job: Job,
        streams: Sequence[str] = (FLOAT,),
    ) -> None:
        job.progress("Finding the model's blocks")
        self._runner, self._batches, self._job, self._streams = runner, batches, job, streams
        self._feeds = {feed.name: feed for feed in feeds}
        self._blocks = {block: name for name, block in _find_blocks(runner.model)}
        self._hollow: dict[Path, Any] = {}
        self._calls = _trace(
            runner, self._blocks, [layer.name for feed in feeds for layer in feed.layers], batches[0]
        )
        self._first = job.finished_blocks()

    def spans(self) -> Iterator[range]:
        """Those that no earlier run finished. One counts as finished when the next is asked for."""
        spans = _spans(self._calls)
        for number, span in list(enumerate(spans))[self._first :]:
            self._job.progress(
                f"Calibrating block {number + 1} of {len(spans)}: {self._calls[span[-1]].block}"
            )
            yield span
            self._job.finish_blocks(number + 1)
            for index, call in enumerate(self._calls):
                for stream in self._streams if span.start <= call.last_use < span.stop else ():
                    _forget(self._job, stream, index, len(self._batches))

    def layers_of(self, span: range) -> set[str]:
        return set().union(*(self._calls[index].layers for index in span))

    def feeds_of(self, span: range) -> list[Feed]:
        """Those that are observed in it."""
        names = self.layers_of(span)
        return [feed for name, feed in self._feeds.items() if name in names]

    def run(self, span: range, position: int, stream: str = FLOAT, may_stop: bool = False) -> None:
        """Run the span on one batch and save its outputs, unless a hook that `may_stop` the model does."""
        # A resumed run may differ from the earlier one in its threads, and so in its last bits.
        verify = position == self._first == 0 and stream == FLOAT
        replay = _Replay(self._calls, span, stream, position, self._job, verify, self._hollow)
        with _intercepting(self._blocks, replay):
            self._runner.run(self._batches[position])
        if replay.index != span.stop and not may_stop:
            raise _unsupported(self._calls[replay.index].block, "runs on some batches and not on others")


def _is_indivisible(module: nn.Module) -> bool:
    """Which experts run depends on the batch."""
    return isinstance(module, ExpertLayers) or not list(module.children())


def _find_blocks(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Modules that are repeated in a list, and all that have weights and cannot be divided."""
    repeats = collections.Counter(type(child) for child in module.children())
    for name, child in module.named_children():
        if next(child.parameters(), None) is None:
            continue
        if (isinstance(module, _LISTS) and repeats[type(child)] > 1) or _is_indivisible(child):
            yield prefix + name, child
        yield from _find_blocks(child, f"{prefix}{name}.")


def _intercepting(blocks: Mapping[nn.Module, str], intercept: Interceptor) -> AbstractContextManager[None]:
    """Route the outermost calls of blocks through `intercept`. Blocks within blocks just run."""
    inside = False

    def forward(name: str, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal inside
        if inside:
            return real(*args, **kwargs)
        inside = True
        try:
            return intercept(name, functools.partial(real, *args, **kwargs))
        finally:
            inside = False

    return wrapping(blocks, forward)


def _trace(
    runner: Runner, blocks: Mapping[nn.Module, str], layers: Sequence[str], batch: Batch
) -> list[Call]:
    calls: list[Call] = []
    producers = WeakIdKeyDictionary()
    names = {runner.model.get_submodule(name): name for name in layers}
    # The code between blocks is run again for every later block, so what it reads is needed for ever.
    reader = math.inf

    def note_read(tensor: torch.Tensor) -> None:
        for call in producers.get(tensor, ()):
            call.last_use = max(call.last_use, reader)

    def intercept(block: str, real: functools.partial[Any]) -> Any:
        nonlocal reader
        reader = len(calls)
        call = Call(block, last_use=reader)
        calls.append(call)
        call.layers = {names[each] for each in runner.model.get_submodule(block).modules() if each in names}
        pytree.tree_map_only(torch.Tensor, note_read, (real.args, real.keywords))
        output = real()
        leaves, call.structure = pytree.tree_flatten(output)
        for leaf in leaves:
            if not isinstance(leaf, _SAVABLE):
                raise _unsupported(block, f"returns a {type(leaf).__name__}, which cannot be saved")
        call.checksum = _checksum(leaves)
        pytree.tree_map_only(
            torch.Tensor, lambda tensor: producers.setdefault(tensor, []).append(call), leaves
        )
        runner.unload()
        reader = math.inf
        return output

    def note_layer(name: str, _input: torch.Tensor) -> None:
        if reader != math.inf:
            calls[-1].layers.add(name)

    runner.on_read = note_read
    with runner.forgetting(), _intercepting(blocks, intercept), runner.observing(layers, note_layer):
        runner.run(batch)
    runner.on_read = lambda _tensor: None
    return calls


def _spans(calls: Sequence[Call]) -> list[range]:
    """Runs of calls to calibrate together: each ends with the last use of all the layers that it uses."""
    last_call = {name: index for index, call in enumerate(calls) for name in call.layers}
    spans, start, end = [], 0, -1
    for index, call in enumerate(calls):
        end = max([end, *(last_call[name] for name in call.layers)])
        if index == end:
            spans.append(range(start, index + 1))
            start = index + 1
    return spans


@dataclass
class _Replay:
    """Intercepts the blocks during one call of the model, on the batch at `position`.

    `hollow` keeps the outputs that are read only for their shapes, since each later call asks for them.
    """

    calls: Sequence[Call]
    span: range
    stream: str
    position: int
    job: Job
    verify: bool
    hollow: dict[Path, Any]
    index: int = 0

    def __call__(self, block: str, real: functools.partial[Any]) -> Any:
        call, path = self.calls[self.index], self.job.path(self.stream, self.index, self.position)
        if block != call.block:
            raise _unsupported(block, f"runs where `{call.block}` did on the first batch")
        self.index += 1
        if self.index <= self.span.start:
            with DisableTorchFunction():
                leaves = self.hollow.get(path) or torch.load(path, weights_only=True)
            if call.last_use < self.span.start and all(map(_is_hollow, leaves)):
                self.hollow[path] = leaves
            return pytree.tree_unflatten(leaves, call.structure)

        output = real()
        leaves, structure = pytree.tree_flatten(output)
        if structure != call.structure or (self.verify and _checksum(leaves) != call.checksum):
            raise _unsupported(block, "is random, or depends on more than the outputs of earlier blocks")
        _save(leaves, self.job, self.stream, self.index - 1, self.position)
        if self.index == self.span.stop:
            raise Stop
        return output


def _is_hollow(leaf: Any) -> bool:
    """A run that was stopped may not have come to forgetting an output."""
    with DisableTorchFunction():
        return not isinstance(leaf, torch.Tensor) or not any(leaf.stride())


def _checksum(leaves: Sequence[Any]) -> str:
    return fingerprint(tensors=[leaf for leaf in leaves if isinstance(leaf, torch.Tensor)])


def _save(leaves: Sequence[Any], job: Job, stream: str, index: int, position: int) -> None:
    """`torch.save` keeps strides, on which the last bits of later ops depend."""
    with DisableTorchFunction():
        job.save(functools.partial(torch.save, leaves), stream, index, position)


def _forget(job: Job, stream: str, index: int, batches: int) -> None:
    """Shrink an output that no block needs any more to its shape, which `forward` may still ask for."""
    for position in range(batches):
        leaves = torch.load(job.path(stream, index, position), weights_only=True, mmap=True)
        hollow = pytree.tree_map_only(torch.Tensor, lambda each: placeholder(each.shape, each.dtype), leaves)
        _save(hollow, job, stream, index, position)


def _unsupported(block: str, finding: str) -> NotInBlocksError:
    return NotInBlocksError(
        f"`{block}` {finding}, so this model cannot be calibrated layer-wise. Turn that off."
    )
