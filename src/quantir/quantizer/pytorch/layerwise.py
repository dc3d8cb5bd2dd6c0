"""Calibrate a PyTorch model one block at a time, whatever the code between its blocks does.

The model's own `forward` is called once for each block and batch. Blocks that have run already return their
saved outputs without computing, the current block runs and its output is saved, and the call stops there.
So masks, position embeddings, skip connections and encoder states reach each block just as they do in the
whole model, and nothing here knows an architecture.

A first pass with one batch finds the order of the blocks and how long each one's output is needed.
"""

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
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
from quantir.quantizer.pytorch.running import Runner, Stop, placeholder
from quantir.quantizer.recipe import Recipe
from quantir.quantizer.statistics import Observer
from quantir.torch_internals import DisableTorchFunction, pytree

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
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
    job.progress("Finding the model's blocks")
    calls = _trace(runner, [feed.name for feed in feeds], batches[0])
    spans = _spans(calls)
    first = job.finished_blocks()
    for number, span in list(enumerate(spans))[first:]:
        job.progress(f"Calibrating block {number + 1} of {len(spans)}: {calls[span[-1]].block}")
        names = set().union(*(calls[index].layers for index in span))
        observer = Observer([feed for feed in feeds if feed.name in names], recipe, len(batches))
        for position, batch in enumerate(batches):
            # A resumed run may differ from the earlier one in its threads, and so in its last bits.
            replay = _Replay(calls, span, position, job, verify=position == first == 0)
            observe = functools.partial(observer.observe, position=position)
            with runner.observing(observer.feeds, observe), _intercepting(runner.model, replay):
                runner.run(batch)
            if replay.index != span.stop:
                raise _unsupported(calls[replay.index].block, "runs on some batches and not on others")
        runner.unload()
        yield observer.statistics
        job.finish_blocks(number + 1)
        for index, call in enumerate(calls):
            if span.start <= call.last_use < span.stop:
                _forget(job, index, len(batches))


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


@contextlib.contextmanager
def _intercepting(model: nn.Module, intercept: Interceptor) -> Iterator[None]:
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

    with contextlib.ExitStack() as restoring:
        for block, name in {block: name for name, block in _find_blocks(model)}.items():
            restoring.callback(setattr, block, "forward", block.forward)
            block.forward = functools.partial(forward, name, block.forward)
        yield


def _trace(runner: Runner, layers: Sequence[str], batch: Batch) -> list[Call]:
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
    with _intercepting(runner.model, intercept), runner.observing(layers, note_layer):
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
    """Intercepts the blocks during one call of the model, on the batch at `position`."""

    calls: Sequence[Call]
    span: range
    position: int
    job: Job
    verify: bool
    index: int = 0

    def __call__(self, block: str, real: functools.partial[Any]) -> Any:
        call, path = self.calls[self.index], self.job.path("output", self.index, self.position)
        if block != call.block:
            raise _unsupported(block, f"runs where `{call.block}` did on the first batch")
        self.index += 1
        if self.index <= self.span.start:
            with DisableTorchFunction():
                return pytree.tree_unflatten(torch.load(path, weights_only=True), call.structure)

        output = real()
        leaves, structure = pytree.tree_flatten(output)
        if structure != call.structure or (self.verify and _checksum(leaves) != call.checksum):
            raise _unsupported(block, "is random, or depends on more than the outputs of earlier blocks")
        _save(leaves, self.job, self.index - 1, self.position)
        if self.index == self.span.stop:
            raise Stop
        return output


def _checksum(leaves: Sequence[Any]) -> str:
    return fingerprint(tensors=[leaf for leaf in leaves if isinstance(leaf, torch.Tensor)])


def _save(leaves: Sequence[Any], job: Job, index: int, position: int) -> None:
    """`torch.save` keeps strides, on which the last bits of later ops depend."""
    with DisableTorchFunction():
        job.save(functools.partial(torch.save, leaves), "output", index, position)


def _forget(job: Job, index: int, batches: int) -> None:
    """Shrink an output that no block needs any more to its shape, which `forward` may still ask for."""
    for position in range(batches):
        leaves = torch.load(job.path("output", index, position), weights_only=True, mmap=True)
        hollow = pytree.tree_map_only(torch.Tensor, lambda each: placeholder(each.shape, each.dtype), leaves)
        _save(hollow, job, index, position)


def _unsupported(block: str, finding: str) -> UnsupportedError:
    return UnsupportedError(
        f"`{block}` {finding}, so this model cannot be calibrated layer-wise. Turn that off."
    )
