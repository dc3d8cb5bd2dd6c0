"""Quantize layers as their calibration statistics arrive. Both frameworks and both modes come through here.

A layer's result depends on nothing but the weights of its feed and that feed's statistics. Those depend
neither on how many weights are in memory at a time nor on where a run was resumed.
"""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch

from quantir.errors import InvalidModelError, UnsupportedError
from quantir.quantizer.fitting import Fit, fit_feed
from quantir.quantizer.job import Job, release_memory
from quantir.quantizer.layers import Feed, Layer, warn_about
from quantir.quantizer.recipe import Recipe
from quantir.quantizer.results import has_feed, has_layer, save_feed, save_layer
from quantir.quantizer.statistics import InputStatistics

# For each block in turn, the statistics of its feeds by name. The next block runs when they are used up.
Calibration = Iterable[dict[str, InputStatistics]]


def quantize_feeds(feeds: Sequence[Feed], calibration: Calibration, recipe: Recipe, job: Job) -> list[Feed]:
    """Save each feed's result in the job, unless an earlier run has. Return the feeds that have one."""
    by_name = {feed.name: feed for feed in feeds}
    numbers = {layer.name: n for n, layer in enumerate((x for feed in feeds for x in feed.layers), 1)}

    def announce(layer: Layer) -> None:
        job.progress(f"Quantized layer {numbers[layer.name]} of {len(numbers)}: {layer.name}")

    def quantize(feed: Feed, seen: InputStatistics | None) -> None:
        if has_feed(job, feed):
            return
        if (finer := recipe.for_finer_inputs) and feed.is_raisable:  # A fit uses up its statistics.
            _fit(feed, copy.deepcopy(seen), finer, job.part(finer.scheme), lambda _: None)
        _fit(feed, seen, recipe, job, announce)

    for statistics in calibration:
        if recipe.static:
            statistics |= _borrowed_ranges(feeds, statistics)
        for name in list(statistics):
            quantize(by_name[name], statistics.pop(name))

    for feed in (feed for feed in feeds if feed.layers and feed.layers[0].is_apart):
        quantize(feed, None)
    unseen = [feed for feed in feeds if feed.layers and not has_feed(job, feed)]
    if recipe.calibrated:
        reasons = {layer.name: "calibration did not reach them" for feed in unseen for layer in feed.layers}
        warn_about(reasons, "left in float" if recipe.static else "rounded to nearest")
    for feed in () if recipe.static else unseen:
        quantize(feed, None)
    quantized = [feed for feed in feeds if has_feed(job, feed)]
    if not any(feed.layers for feed in quantized):
        raise UnsupportedError("The calibration data reached none of the layers that can be quantized.")
    return quantized


def _fit(
    feed: Feed, seen: InputStatistics | None, recipe: Recipe, job: Job, announce: Callable[[Layer], None]
) -> None:
    fit = fit_feed(feed, seen, recipe)
    for layer in feed.layers:
        if not has_layer(job, layer):
            _save(job, layer, fit)
            announce(layer)
            release_memory()
    save_feed(job, feed, fit.result)


def _save(job: Job, layer: Layer, fit: Fit) -> None:
    result = fit.layer(layer)
    # A NaN or an infinity passes through a group's minimum or maximum into its scale.
    if not result.weight.scale.abs().max() < torch.finfo(layer.weight.dtype).max:
        raise InvalidModelError(f"`{layer.name}`: its weight holds NaN or infinite values.")
    save_layer(job, layer, result)


def _borrowed_ranges(
    feeds: Sequence[Feed], seen: Mapping[str, InputStatistics]
) -> dict[str, InputStatistics]:
    """An expert that no token chose takes the range that its family's inputs have together."""
    families = {feed.name: feed.layers[0].family for feed in feeds if feed.layers and feed.layers[0].family}
    ranges: dict[str | None, InputStatistics] = {}
    for name in families.keys() & seen.keys():
        joint = ranges.setdefault(families[name], InputStatistics())
        joint.low, joint.high = min(joint.low, seen[name].low), max(joint.high, seen[name].high)
    return {
        name: ranges[family] for name, family in families.items() if family in ranges and name not in seen
    }
