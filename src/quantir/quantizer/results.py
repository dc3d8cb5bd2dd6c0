"""What calibration finds for each layer and each feed, as a job keeps it."""

from dataclasses import dataclass

import torch

from quantir.frontend.huggingface.tensors import read
from quantir.quantizer.job import Job
from quantir.quantizer.layers import Feed, Layer
from quantir.quantizer.rounding import QuantizedWeight, pack_nibbles, unpack_nibbles


@dataclass(frozen=True)
class FeedResult:
    """The layers read `(x - shift) / divisor`, and static codes span its `range`.

    `deviation` is that of a typical channel, and `count` the number of elements that calibration saw.
    """

    range: torch.Tensor | None = None
    divisor: torch.Tensor | None = None
    shift: torch.Tensor | None = None
    deviation: torch.Tensor | None = None
    count: torch.Tensor | None = None


@dataclass(frozen=True)
class LayerResult:
    """`bias` is None if it was not corrected."""

    weight: QuantizedWeight
    bias: torch.Tensor | None = None


def has_feed(job: Job, feed: Feed) -> bool:
    return job.has("feed", feed.name)


def save_feed(job: Job, feed: Feed, result: FeedResult) -> None:
    job.save_tensors(vars(result), "feed", feed.name)


def load_feed(job: Job, feed: Feed) -> FeedResult:
    stored = job.tensors("feed", feed.name) if has_feed(job, feed) else {}
    return FeedResult(**{key: read(tensor) for key, tensor in stored.items()})


def has_layer(job: Job, layer: Layer) -> bool:
    return job.has("layer", layer.name)


def save_layer(job: Job, layer: Layer, result: LayerResult) -> None:
    weight = result.weight
    codes = pack_nibbles(weight.codes) if layer.format.bits == 4 else weight.codes
    job.save_tensors(vars(weight) | {"codes": codes, "bias": result.bias}, "layer", layer.name)


def load_weight(job: Job, layer: Layer, rows: slice) -> QuantizedWeight:
    stored = {key: tensor[rows] for key, tensor in job.tensors("layer", layer.name).items()}
    codes = unpack_nibbles(stored["codes"]) if layer.format.bits == 4 else stored["codes"]
    return QuantizedWeight(codes, stored["scale"], stored.get("zero_point"))


def load_bias(job: Job, layer: Layer) -> torch.Tensor | None:
    stored = job.tensors("layer", layer.name).get("bias")
    return None if stored is None else read(stored)
