"""Calibrate each layer on the quantized layers before it, so that it can make up for their errors.

The model runs a block at a time, as two streams of activations. The float stream records what each layer
should give. The quantized stream runs once for each of the block's feeds, with every earlier layer rounded,
and shows what the layer gets and what its output then lacks. If the output is added to something, such as a
residual connection, it is the sum that is compared, so the layer also takes on the error of the other term.

A language model also reads random tokens. A user's text has few of the vocabulary's, and weights that are
fitted to those alone keep less of their gain on other text.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from quantir.frontend.huggingface.tensors import LazyTensor, read
from quantir.quantizer.assembly import assemble
from quantir.quantizer.calibration import Batch
from quantir.quantizer.engine import Calibration
from quantir.quantizer.job import Job
from quantir.quantizer.layers import Feed, logger
from quantir.quantizer.precisions import first_plan, ladder
from quantir.quantizer.pytorch.layerwise import FLOAT, Blocks, NotInBlocksError
from quantir.quantizer.pytorch.running import Runner, Stop, calibrate_whole, wrapping
from quantir.quantizer.pytorch.simulation import simulating
from quantir.quantizer.recipe import Recipe
from quantir.quantizer.results import has_feed
from quantir.quantizer.statistics import Observer
from quantir.torch_internals import DisableTorchFunction

_QUANTIZED = "quantized"
_SUMS = ("add", "add_", "__add__", "__radd__", "__iadd__")
# There is one batch of random tokens for every two of text, up to this many.
_RANDOM_BATCHES = 32


def calibrate_sequentially(
    runner: Runner, feeds: Sequence[Feed], batches: Sequence[Batch], recipe: Recipe, job: Job, must: bool
) -> Calibration:
    """Unless it `must` be run in blocks, a model that cannot be is calibrated on its float activations."""
    random = _random_tokens(runner, batches)
    try:
        for statistics in _calibrate(runner, feeds, [*batches, *random], recipe, job):
            for each in statistics.values():
                each.is_text = bool(random)
            yield statistics
    except NotInBlocksError:
        if must:
            raise
        logger.warning("The model does not run a block at a time, so no layer makes up for an earlier one.")
        yield from calibrate_whole(runner, feeds, batches, recipe, job)


def _calibrate(
    runner: Runner, feeds: Sequence[Feed], batches: Sequence[Batch], recipe: Recipe, job: Job
) -> Calibration:
    blocks, positions = Blocks(runner, feeds, batches, job, (FLOAT, _QUANTIZED)), range(len(batches))

    def rounded(span: range) -> contextlib.AbstractContextManager[None]:
        """Without folds, so that the two streams' activations can be compared."""
        here = blocks.layers_of(span)
        done = [
            replace(x, fold=None) for x in feeds if any(y.name in here for y in x.layers) and has_feed(job, x)
        ]
        return simulating(
            runner, assemble(done, first_plan(done, recipe, ladder(recipe, False)), recipe, job)
        )

    for span in blocks.spans():
        # The two streams send different tokens to an expert, so those are fitted in the float one.
        experts = Observer([x for x in blocks.feeds_of(span) if x.layers[0].family], recipe, len(batches))
        others = {x.name: x for x in blocks.feeds_of(span) if x.name not in experts.feeds}
        places = {name: place for place, name in enumerate(y.name for x in others.values() for y in x.layers)}
        order: dict[str, None] = {}
        for position in positions:
            observing = runner.observing(experts.feeds, experts.observe)
            with observing, _recording(runner, others.values()) as outputs:
                blocks.run(span, position)
            order |= dict.fromkeys(name for name in outputs if name in others)
            for name, place in places.items():  # The next block's files replace these.
                job.spill({str(n): y for n, y in enumerate(outputs.get(name, ()))}, "wanted", place, position)
        yield experts.statistics

        for feed in (others[name] for name in order if not has_feed(job, others[name])):
            observer = Observer([feed], recipe, len(batches))
            with rounded(span):
                for position in positions:
                    wanted = {x.name: job.tensors("wanted", places[x.name], position) for x in feed.layers}
                    run = functools.partial(blocks.run, span, position, _QUANTIZED, may_stop=True)
                    for x, errors in _compare(runner, feed, wanted, run):
                        observer.observe(feed.name, x, errors)
            yield observer.statistics
        with rounded(span):
            for position in positions:
                blocks.run(span, position, _QUANTIZED)
        runner.unload()


def _compare(
    runner: Runner, feed: Feed, wanted: Mapping[str, Mapping[str, LazyTensor]], run: Callable[[], None]
) -> Iterator[tuple[torch.Tensor, dict[str, torch.Tensor]]]:
    """For each call of the feed's layers, their input and what each output lacks of the `wanted` one."""
    inputs: list[torch.Tensor] = []
    calls = {name: len(each) for name, each in wanted.items()}
    with (
        runner.observing([feed.name], lambda _, x: inputs.append(x.clone())),
        _recording(runner, [feed], calls) as got,
    ):
        run()
    # A layer that runs several times would make up for the same error on each. Sizes may depend on the data.
    errors = {
        name: (read(wanted[name]["0"]) - y).reshape(-1, y.shape[-1])
        for name, (y, *_) in got.items()
        if len(inputs) == calls[name] == 1 and wanted[name]["0"].shape == y.shape
    }
    return ((x, errors) for x in inputs)


@contextlib.contextmanager
def _recording(
    runner: Runner, feeds: Collection[Feed], calls: Mapping[str, int] | None = None
) -> Iterator[dict[str, list[torch.Tensor]]]:
    """Each layer's outputs, or the sums that they go into. The model is stopped after so many `calls`.

    Layers that share a feed are fitted at once, and so cannot each answer for a sum that holds the others.
    """
    alone = {feed.name for feed in feeds if len(feed.layers) == 1}
    outputs: dict[str, list[torch.Tensor]] = collections.defaultdict(list)
    unread: dict[int, tuple[torch.Tensor, str, int]] = {}

    def forward(name: str, real: Callable[..., torch.Tensor], /, *args: Any, **kwargs: Any) -> torch.Tensor:
        """A hook would come too late for a layer that is a block by itself, since the model stops there."""
        y = real(*args, **kwargs)
        unread[id(y)] = y, name, len(outputs[name])
        with DisableTorchFunction():
            outputs[name].append(y.clone())
        return y

    def on_result(op: str, operands: Sequence[Any], result: Any) -> None:
        for y, name, call in [unread[id(each)] for each in operands if id(each) in unread]:
            is_sum = op in _SUMS and len(operands) == 2 and operands[0] is not operands[1]
            if is_sum and name in alone and result.shape == y.shape:
                outputs[name][call] = result.clone()
            elif result is y and not op.endswith("_"):  # Such as a dropout that is off.
                continue
            unread.pop(id(y), None)
        if calls and not unread and all(len(outputs.get(name, ())) >= count for name, count in calls.items()):
            raise Stop

    names = {runner.model.get_submodule(layer.name): layer.name for feed in feeds for layer in feed.layers}
    with wrapping(names, forward), contextlib.ExitStack() as stack:
        stack.callback(setattr, runner, "on_result", runner.on_result)
        runner.on_result = on_result
        yield outputs


def _random_tokens(runner: Runner, batches: Sequence[Batch]) -> list[Batch]:
    """Batches like a language model's own, but for the tokens after the first. No other model gets any.

    A vocabulary lists its frequent tokens first, so they are drawn by Zipf's law.
    """
    vocabulary = getattr(runner.head, "out_features", 0)
    generator, random = torch.Generator().manual_seed(0), []
    for batch in batches[::2][:_RANDOM_BATCHES] if vocabulary else ():
        args, kwargs = batch.tensors()
        ids = args[0] if args else kwargs.get("input_ids")
        if not isinstance(ids, torch.Tensor) or ids.is_floating_point() or ids.dim() != 2 or not ids.numel():
            return []
        if len(args) > 1 or not kwargs.keys() <= {"input_ids", "attention_mask"}:
            return []
        drawn = torch.multinomial(
            1 / torch.arange(100.0, 100 + vocabulary), ids.numel(), True, generator=generator
        )
        ids[:, 1:] = drawn.view(ids.shape)[:, 1:]
        random.append(Batch(args, kwargs))
    return random
