"""Put a quantized model together from the results of its layers, given a precision for each.

Layers are quantized one by one, each on activations with nothing folded. Only here does a feed's smoothing
move into what computes that feed: into a norm's parameters, or the scales and the bias of an earlier layer.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

import torch

from quantir.frontend.huggingface.activations import FP8_MAX, InputQuantizer
from quantir.frontend.huggingface.tensors import LazyTensor, read
from quantir.quantizer.job import Job
from quantir.quantizer.layers import Feed, Layer
from quantir.quantizer.precisions import FLOAT, Plan, Precision
from quantir.quantizer.recipe import Recipe
from quantir.quantizer.rescalings import Rescaling, as_text
from quantir.quantizer.results import FeedResult, load_bias, load_feed, load_weight
from quantir.quantizer.rounding import QuantizedWeight, WeightFormat, round_to_nearest, storable

# 16-bit codes span this many times the range of 8-bit ones, so nothing clips. They are still 30 dB finer.
_INT16_HEADROOM = 8


@dataclass(frozen=True)
class Finished:
    """A layer as the output holds it.

    Its input goes through `smoothing`, an op of its own, and then through `inputs`. `bias` is None if it is
    unchanged. `folded` is what the model has done to the input already, and `outputs` what the layer does to
    its own output for the sake of a later one.
    """

    layer: Layer
    feed: Feed
    precision: Precision
    inputs: InputQuantizer | None
    smoothing: Rescaling
    folded: Rescaling
    outputs: Rescaling
    job: Job

    def weight(self, rows: slice = slice(None)) -> QuantizedWeight:
        layer = self.layer
        if self.precision.weights == "scheme":
            weight = load_weight(self.job, layer, rows)
        else:
            weight = round_to_nearest(layer.rows()[rows], layer.format, layer.weight.dtype)
        return replace(weight, scale=self.outputs.of(rows)(weight.scale, 0))

    def bias(self) -> torch.Tensor | None:
        """None if the layer has none, or keeps the one that it has."""
        bias = load_bias(self.job, self.layer) if self.precision.weights == "scheme" else None
        if bias is None and self.outputs and self.layer.bias is not None:
            bias = read(self.layer.bias).flatten()
        return None if bias is None else self.outputs(bias)


@dataclass(frozen=True)
class Rescaled:
    """A stored tensor with its channels on `axis`, which is rescaled as it is read."""

    stored: LazyTensor
    rescaling: Rescaling
    axis: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.stored.dtype

    def __getitem__(self, rows: slice, /) -> torch.Tensor:
        return (self.rescaling if self.axis else self.rescaling.of(rows))(self.stored[rows], self.axis)


@dataclass
class Assembly:
    """The quantized layers, and the changes to the rest: to `parameters` by key, and to float layers."""

    layers: list[Finished] = field(default_factory=list)
    parameters: dict[Hashable, tuple[Rescaling, float]] = field(default_factory=dict)
    float_layers: list[tuple[Layer, Rescaling]] = field(default_factory=list)

    def record(self) -> str | None:
        """The text that `rescalings.from_text` reads, if anything was folded."""
        folds = {x.layer.name: (x.folded, x.outputs) for x in self.layers if x.folded or x.outputs}
        folds |= {layer.name: (Rescaling(), outputs) for layer, outputs in self.float_layers}
        return as_text(folds) if folds else None

    def parameter(self, key: Hashable, stored: LazyTensor) -> torch.Tensor:
        rescaling, offset = self.parameters[key]
        return rescaling(read(stored).flatten(), offset=offset).view(stored.shape)


def assemble(feeds: Sequence[Feed], plan: Plan, recipe: Recipe, job: Job) -> Assembly:
    assembly, outputs, layers = Assembly(), dict[str, Rescaling](), []
    for feed in feeds:
        if (precision := plan.get(feed.name, FLOAT)) is FLOAT:
            continue
        finer = recipe.for_finer_inputs if precision.inputs != "static" else None
        fitted = job.part(finer.scheme) if finer else job
        result = load_feed(fitted, feed) if precision.weights == "scheme" else FeedResult()
        smoothing, folded = Rescaling(result.divisor, result.shift), Rescaling()
        if smoothing and feed.fold and (result.shift is None or feed.fold.bias):
            smoothing, folded = folded, smoothing
            _fold(feed, folded, assembly, outputs)
        for layer in feed.layers:
            if precision.weights == "int8":
                layer = replace(layer, format=WeightFormat("int8"))
            inputs = None if layer.is_apart else input_quantizer(feed, result, precision, recipe)
            layers.append(Finished(layer, feed, precision, inputs, smoothing, folded, Rescaling(), fitted))
    assembly.layers = [replace(each, outputs=outputs.pop(each.layer.name, Rescaling())) for each in layers]
    everything = (layer for feed in feeds for layer in feed.layers)
    assembly.float_layers = [(layer, outputs[layer.name]) for layer in everything if layer.name in outputs]
    return assembly


def _fold(feed: Feed, smoothing: Rescaling, assembly: Assembly, outputs: dict[str, Rescaling]) -> None:
    """Feeds may fold into different channels of one origin, such as a fused projection."""
    assert feed.fold
    origin, channels = feed.fold.origin, torch.tensor(feed.fold.channels)

    def spread(earlier: torch.Tensor | None, own: torch.Tensor | None, neutral: float) -> torch.Tensor | None:
        whole = torch.full((origin.size,), neutral) if earlier is None else earlier
        return earlier if own is None else whole.index_put((channels,), own)

    def merged(earlier: Rescaling, shift: torch.Tensor | None) -> Rescaling:
        return Rescaling(spread(earlier.divisor, smoothing.divisor, 1.0), spread(earlier.shift, shift, 0.0))

    if origin.layer is not None and smoothing.divisor is not None:
        outputs[origin.layer] = merged(outputs.get(origin.layer, Rescaling()), None)
    for parameter in origin.parameters:
        earlier, _ = assembly.parameters.get(parameter.key, (Rescaling(), 0.0))
        shift = smoothing.shift if parameter == feed.fold.bias else None
        assembly.parameters[parameter.key] = merged(earlier, shift), parameter.offset


def input_quantizer(
    feed: Feed, result: FeedResult, precision: Precision, recipe: Recipe
) -> InputQuantizer | None:
    if precision.inputs == "float":
        return None
    bits, headroom = (16, _INT16_HEADROOM) if precision.inputs == "int16" else (8, 1)
    if precision.inputs == "dynamic" or result.range is None:
        return InputQuantizer("int8", per_token=feed.per_token, symmetric=not recipe.fitted, bits=bits)
    low, high = (bound * headroom for bound in result.range.tolist())
    if recipe.scheme == "fp8":
        return InputQuantizer("fp8", float(storable(torch.tensor(max(-low, high) / FP8_MAX), feed.dtype)))
    scale = float(storable(torch.tensor((high - low) / (2**bits - 1)), feed.dtype))
    zero_point = min(2**bits - 1, round(-low / scale)) - 2 ** (bits - 1)
    return InputQuantizer("int8", scale, zero_point, bits=bits)
