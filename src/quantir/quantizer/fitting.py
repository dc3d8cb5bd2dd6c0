"""From the statistics of one feed to its smoothing and range, and the codes and biases of its layers."""

import math
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F

from quantir.frontend.huggingface.tensors import read, row_chunks
from quantir.quantizer.compensation import Curvature, round_compensating
from quantir.quantizer.gptq import gptq
from quantir.quantizer.job import release_memory
from quantir.quantizer.layers import Feed, Layer, Window
from quantir.quantizer.recipe import Recipe
from quantir.quantizer.results import FeedResult, LayerResult
from quantir.quantizer.rounding import QuantizedWeight, round_to_nearest
from quantir.quantizer.smoothing import Smoothing, activation_aware_divisor, choose_smoothing
from quantir.quantizer.statistics import InputStatistics, Moments

# Rows are rounded apart from each other, so a large weight is taken in parts of this many elements.
_PART = 1 << 20
# A mean of fewer vectors would move a bias by its own noise.
_LEAST_FOR_A_MEAN = 16
# The least damping of a Gram matrix. There is more if it is of few vectors for its size. Text is far from
# other text: on a new subject, few of a layer's correlations carry over.
_DOUBT, _DOUBT_OF_TEXT = 0.05, 0.8


def fit_feed(feed: Feed, seen: InputStatistics | None, recipe: Recipe) -> "Fit":
    if seen is None:
        return Fit(FeedResult(), InputStatistics(), recipe)
    smoothing, rows = Smoothing(low=seen.low, high=seen.high), None
    if recipe.smooths and (found := choose_smoothing(feed, seen.halves, recipe.static)) is not None:
        smoothing, rows = found, found(torch.cat([half.rows for half in seen.halves]))
    elif recipe.is_sequential and feed.fold and seen.moments:
        energy = seen.moments[None].gram[0, 0].diagonal()
        smoothing = replace(smoothing, divisor=activation_aware_divisor(feed, energy))
    span = torch.tensor([smoothing.low, smoothing.high]).clamp(*feed.bounds)
    result = FeedResult(span, smoothing.divisor, smoothing.shift, count=torch.tensor(seen.count))
    if rows is None or not recipe.static:
        return Fit(result, seen, recipe)
    step = ((span[1] - span[0]) / 255).clamp(min=1e-30)
    drift = ((rows.clamp(*span) / step).round() * step - rows).mean(0)
    return Fit(replace(result, deviation=rows.var(0).mean().sqrt()), seen, recipe, drift)


@dataclass(frozen=True)
class Fit:
    """`drift` is each channel's mean rounding error. Values within a step of zero all err one way."""

    result: FeedResult
    seen: InputStatistics
    recipe: Recipe
    drift: torch.Tensor | None = None
    _curvatures: dict[Window | None, Curvature] = field(default_factory=dict)

    def layer(self, layer: Layer) -> LayerResult:
        rows, dtype, moments = layer.rows(), layer.weight.dtype, self.seen.moments.get(layer.window)
        if moments is None or (layer.is_shared and layer.format.bits == 8):
            return LayerResult(round_to_nearest(rows, layer.format, dtype))
        if not self.recipe.fitted:
            return LayerResult(gptq(rows, moments.gram[0, 0], layer.format, dtype))

        divisor = self._by_weight(layer, self.result.divisor, 1)
        shift, drift = (self._by_weight(layer, each, 0) for each in (self.result.shift, self.drift))
        mean = moments.mean.flatten(1)[:, None, : shift.shape[2]]
        rounded_mean = (mean - shift) / divisor + drift
        curvature = self._curvature(layer, moments, divisor)
        products, correction = moments.regression(layer)
        parts, start = [], 0
        for part in row_chunks(rows, _PART) if len(mean) == 1 else [read(rows)]:
            here, start = slice(start, start + len(part)), start + len(part)
            weight = part.float().reshape(len(mean), len(part) // len(mean), -1)
            target = weight * divisor
            if products is not None:  # The change that best makes up for earlier layers' errors.
                target += curvature.solve(products[here] / divisor[0])
            parts.append(round_compensating(target, curvature, layer.format, dtype))
            rounded = parts[-1].dequantize().view(weight.shape)
            correction[here] += (weight * mean - rounded * rounded_mean).sum(-1).flatten()
            if start < layer.outputs:
                release_memory()

        result = LayerResult(QuantizedWeight.concatenate(parts))
        if not layer.takes_bias or (moments.count < _LEAST_FOR_A_MEAN and self.result.shift is None):
            return result
        own = torch.zeros(layer.outputs, dtype=dtype) if layer.bias is None else read(layer.bias).flatten()
        return replace(result, bias=(own + correction).to(own.dtype))

    @staticmethod
    def _by_weight(layer: Layer, channels: torch.Tensor | None, neutral: float) -> torch.Tensor:
        """A value for each input channel, as one for each weight of an output: [group, 1, weight]."""
        groups, taps = (layer.window.groups, math.prod(layer.window.kernel)) if layer.window else (1, 1)
        if channels is None:
            return torch.full((groups, 1, math.prod(layer.weight.shape) // layer.outputs), float(neutral))
        return channels.view(groups, 1, -1).repeat_interleave(taps, 2)

    def _curvature(self, layer: Layer, moments: Moments, divisor: torch.Tensor) -> Curvature:
        if layer.window not in self._curvatures:
            shape = moments.pivot.shape
            factor = F.pad(1 / divisor, (0, shape[1] * shape[2] - divisor.shape[2])).view(shape)
            gram = moments.centre().mul_(factor[..., None]).mul_(factor[..., None, :]).flatten(0, 1)
            doubt = min(
                1.0, max(_DOUBT_OF_TEXT if self.seen.is_text else _DOUBT, 2 * shape[2] / moments.count)
            )
            self._curvatures[layer.window] = Curvature.of(gram, layer.format.group_size, doubt)
        return self._curvatures[layer.window]
