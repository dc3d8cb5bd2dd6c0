"""Settle each layer's precision, measure the model that results, and tell the user what it lost."""

import collections
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import torch

from quantir.arithmetic import Array
from quantir.errors import InputError, UnsupportedError, UsageError
from quantir.frontend.huggingface.tensors import LazyTensor, byte_count, read
from quantir.quantizer.assembly import Assembly, assemble
from quantir.quantizer.calibration import Batch, Samples
from quantir.quantizer.fidelity import Fidelity, fidelity
from quantir.quantizer.job import Job
from quantir.quantizer.layers import Feed, Layer, logger
from quantir.quantizer.precisions import FLOAT, Plan, Precision, first_plan
from quantir.quantizer.request import Request
from quantir.quantizer.results import load_feed
from quantir.quantizer.rounding import WeightFormat
from quantir.quantizer.search import Option, search
from quantir.quantizer.summary import Summary

# Below these ratios, in dB, a run warns. Four bits leave about 20 of one layer's signal.
_LARGE_ERROR, _LARGE_ERROR_OF_INT4 = 15.0, 10.0
# Feeds are ranked on batches whose outputs have this many elements, if so few batches have them.
_PROBE_ELEMENTS, _PROBE_BATCHES = 2000, range(2, 17)
# For a layer's part of a file: its tensors' headers or its nodes, and for each channel its vectors.
_BYTES_FOR_A_LAYER, _BYTES_FOR_A_CHANNEL = 1024, 12


class Candidate(Protocol):
    """A framework's model, in any of the forms that a search tries."""

    @property
    def rungs(self) -> tuple[Precision, ...]:
        """The precisions that the output's format has, short of float."""

    def outputs(self, assembly: Assembly, batches: Sequence[Batch]) -> Iterator[list[Array]]:
        """Each batch's float outputs, within the memory bounds of the request."""

    def build(self, assembly: Assembly) -> Any:
        """The model as `quantize` would return it."""

    def other_bytes(self) -> int:
        """The size of the output without the weights of the layers that are being quantized."""


def settle(
    candidate: Candidate, feeds: Sequence[Feed], samples: Samples, request: Request, job: Job
) -> Assembly:
    judge, recipe = _Judge(candidate, feeds, samples, request, job), request.recipe
    plan: Plan = first_plan(feeds, recipe, candidate.rungs)
    measured = None
    if request.target:
        plan = judge.search(plan)
    if samples.judged:
        job.progress("Measuring the error")
        try:
            measured = judge.fidelity(plan)
        except (InputError, UnsupportedError) as error:  # Calibration ran only as far as the last layer.
            logger.warning("The error that quantization caused could not be measured: %s", error)
    summary = Summary(
        {layer.name: _name(layer, plan[feed.name]) for feed in feeds for layer in feed.layers},
        measured.snr if measured else None,
        len(samples.judged),
        samples.is_held_out,
        judge.score(plan) if request.target.metric else None,
    )
    request.report(summary)
    least = _LARGE_ERROR_OF_INT4 if recipe.scheme == "int4" else _LARGE_ERROR
    if measured and measured.snr < least and not request.target.has_floor:
        logger.warning(
            "Quantization caused a large error: the signal-to-noise ratio is %.1f dB. "
            "Ask for more with `min_snr`, or give more calibration data.",
            measured.snr,
        )
    return assemble(feeds, plan, recipe, job)


def _name(layer: Layer, precision: Precision) -> str:
    kind = "head" if layer.is_head else "embedding"
    return f"{layer.format.storage} {kind}" if layer.is_apart else precision.name


class _Judge:
    def __init__(
        self, candidate: Candidate, feeds: Sequence[Feed], samples: Samples, request: Request, job: Job
    ) -> None:
        self._candidate, self._samples, self._target, self._job = candidate, samples, request.target, job
        self._feeds = [feed for feed in feeds if feed.layers]
        self._assemble = partial(assemble, feeds, recipe=request.recipe, job=job)
        self._fidelities: dict[object, Fidelity | None] = {}
        self._scores: dict[object, float] = {}

    def fidelity(self, plan: Plan) -> Fidelity | None:
        if (key := tuple(plan.items())) not in self._fidelities:
            actual = self._candidate.outputs(self._assemble(plan), self._samples.judged)
            expected = ([read(each).numpy() for each in stored] for stored in self._expected)
            self._fidelities[key] = fidelity(expected, actual)
        return self._fidelities[key]

    def score(self, plan: Plan) -> float:
        if (key := tuple(plan.items())) not in self._scores:
            assert self._target.metric
            self._scores[key] = float(self._target.metric(self._candidate.build(self._assemble(plan))))
        return self._scores[key]

    @functools.cached_property
    def _expected(self) -> list[list[LazyTensor]]:
        """The float model's outputs."""
        found: list[list[LazyTensor]] = []
        for position, arrays in enumerate(self._candidate.outputs(Assembly(), self._samples.judged)):
            tensors = {str(index): torch.tensor(each) for index, each in enumerate(arrays)}
            stored = self._job.spill(tensors, "expected", position)
            found.append([stored[key] for key in tensors])
        return found

    def search(self, start: Plan) -> Plan:
        target = self._target
        size = self._candidate.other_bytes() + sum(_bytes(feed, start[feed.name]) for feed in self._feeds)
        if target.max_bytes is not None and size > target.max_bytes:
            raise UnsupportedError(
                f"The target cannot be met: the smallest model of this scheme takes about {size:,} bytes, "
                f"and the budget is {target.max_bytes:,.0f}. Try int4, or a quantized head or embeddings."
            )
        if not self._samples.is_held_out:
            logger.warning("There is one batch of data, so the target is judged on what calibration saw.")
        if target.has_floor and self._meets(start):
            return start
        room = math.inf if target.max_bytes is None else target.max_bytes - size
        plan, is_met = search(start, self._options(start), room, self._meets if target.has_floor else None)
        if not is_met:
            within = "" if target.max_bytes is None else f" within {target.max_bytes:,.0f} bytes"
            raise UnsupportedError(
                f"The target cannot be met{within} by a quantized model. The most accurate one found has "
                f"{self._describe(plan)}. Lower the target, or keep the model in float."
            )
        return plan

    def _meets(self, plan: Plan) -> bool:
        target, is_met = self._target, True
        if target.min_snr is not None:
            is_met = _required(self.fidelity(plan)).assured >= target.min_snr
        if target.min_metric is not None:
            is_met = is_met and self.score(plan) >= target.min_metric
        self._job.progress(f"Tried {self._describe(plan)}")
        return is_met

    def _describe(self, plan: Plan) -> str:
        counts = collections.Counter(plan[feed.name].name for feed in self._feeds for _ in feed.layers)
        figures, key = [], tuple(plan.items())
        if measured := self._fidelities.get(key):
            figures.append(f"{measured.snr:.1f} dB, or {measured.assured:.1f} with a margin for other data")
        if key in self._scores:
            figures.append(f"a score of {self._scores[key]:.4g}")
        return f"{', '.join(f'{count} in {name}' for name, count in counts.items())}: {'; '.join(figures)}"

    def _options(self, start: Plan) -> Mapping[str, Sequence[Option]]:
        expected: list[list[Array]] = []
        for outputs in self._candidate.outputs(Assembly(), self._samples.fitted[: _PROBE_BATCHES[-1]]):
            expected.append(outputs)
            if (
                len(expected) in _PROBE_BATCHES
                and sum(x.size for each in expected for x in each) > _PROBE_ELEMENTS
            ):
                break
        probes, rungs = self._samples.fitted[: len(expected)], self._candidate.rungs

        def option(feed: Feed, precision: Precision) -> Option:
            noise = 0.0
            if precision is not FLOAT:
                actual = self._candidate.outputs(self._assemble({feed.name: precision}), probes)
                noise = _required(fidelity(expected, actual)).noise
            time, size = precision.time * self._products(feed), _bytes(feed, precision)
            return Option(
                precision, noise, time if self._target.max_bytes is None else size + time * 1e-9, size
            )

        options = {}
        free = [feed for feed in self._feeds if feed.is_raisable]
        for number, feed in enumerate(free, 1):
            self._job.progress(f"Measuring the sensitivity of input {number} of {len(free)}: {feed.name}")
            higher = rungs[rungs.index(start[feed.name]) :]
            options[feed.name] = [option(feed, each) for each in (*higher, FLOAT)]
        return options

    def _products(self, feed: Feed) -> float:
        """The multiplications of a feed's layers, in all of calibration."""
        count = load_feed(self._job, feed).count
        elements = 0.0 if count is None else float(count)
        return sum(
            elements * each.outputs * math.prod(window.kernel) / (math.prod(window.stride) * window.groups)
            if (window := each.window)
            else elements * each.outputs
            for each in feed.layers
        )


def _required(measured: Fidelity | None) -> Fidelity:
    if measured is None:
        raise UsageError("A target is judged on the model's float outputs, and it has none to compare.")
    return measured


def _bytes(feed: Feed, precision: Precision) -> int:
    def of(layer: Layer) -> int:
        extra = _BYTES_FOR_A_LAYER + _BYTES_FOR_A_CHANNEL * (layer.outputs + sum(layer.weight.shape[:2]))
        if precision is FLOAT:
            return byte_count(layer.weight) + extra
        format = layer.format if precision.weights == "scheme" else WeightFormat("int8")
        count = math.prod(layer.weight.shape)
        scales = count // format.group_size if format.group_size else layer.outputs
        return (
            count * format.bits // 8 + scales * (layer.weight.dtype.itemsize + (not format.symmetric)) + extra
        )

    return sum(map(of, feed.layers))
