"""Quantize layers as their calibration statistics arrive. Both frameworks and both modes come through here.

Calibration always runs the float model. A layer's result therefore depends on nothing but its own weight
and its float inputs, and so neither on how the model is cut into blocks nor on where a run was resumed.
"""

import ctypes
import logging
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from quantir.errors import InvalidModelError, UnsupportedError
from quantir.frontend.huggingface.tensors import LazyTensor, read
from quantir.quantizer.gptq import gptq
from quantir.quantizer.job import Job
from quantir.quantizer.recipe import Recipe
from quantir.quantizer.rounding import WeightFormat, round_to_nearest
from quantir.quantizer.statistics import InputStatistics
from quantir.tables import format_names

logger = logging.getLogger("quantir.quantizer")

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Layer:
    """A linear layer or convolution to quantize.

    `weight` has its outputs on the first axis, or if it is `transposed` on the last of two.
    A language model's head is quantized without data, and its input stays float. The same layer of all
    the experts of a mixture is one `family`.
    """

    name: str
    weight: LazyTensor
    format: WeightFormat
    transposed: bool = False
    is_head: bool = False
    family: str | None = None

    def obstacle(self) -> str | None:
        """Why the layer must stay float, if it must."""
        shape, group_size = self.weight.shape, self.format.group_size
        if self.weight.dtype not in FLOAT_TYPES:
            return f"the weight is {self.weight.dtype}"
        if not math.prod(shape):
            return "the weight is empty"
        if group_size and len(shape) != 2:
            return "int4 is for linear layers"
        if group_size and (inputs := shape[0 if self.transposed else 1]) % group_size:
            return f"groups of {group_size} do not divide {inputs} inputs"
        return None


L = TypeVar("L", bound=Layer)
# A layer's result: the fields of a `QuantizedWeight`, and as "input" the parameters of static activations.
Tensors = dict[str, torch.Tensor]
# Turns that into the tensors of the output format.
Encoder = Callable[[L, Tensors], Tensors]
# For each block in turn, the statistics of its layers by name. The next block runs when they are used up.
Calibration = Iterable[dict[str, InputStatistics]]


def quantize_layers(
    layers: Sequence[L], calibration: Calibration, recipe: Recipe, encode: Encoder[L], job: Job
) -> list[L]:
    """Save each layer's result in the job, unless an earlier run has. Return the layers that have one."""
    positions = {layer.name: position for position, layer in enumerate(layers)}

    def quantize(layer: L, seen: InputStatistics | None) -> None:
        if not job.has_layer(layer.name):
            job.save_layer(layer.name, encode(layer, _quantize(layer, seen, recipe)))
            job.progress(f"Quantized layer {positions[layer.name] + 1} of {len(layers)}: {layer.name}")
            release_memory()

    for statistics in calibration:
        if recipe.static:
            statistics |= _borrowed_ranges(layers, statistics)
        for name in list(statistics):
            quantize(layers[positions[name]], statistics.pop(name))

    unseen = [layer for layer in layers if not layer.is_head and not job.has_layer(layer.name)]
    if recipe.calibrated:
        outcome = "left in float" if recipe.static else "rounded to nearest"
        warn_about({layer.name: "calibration did not reach them" for layer in unseen}, outcome)
    for layer in layers:
        if layer.is_head or not recipe.static:
            quantize(layer, None)
    quantized = [layer for layer in layers if job.has_layer(layer.name)]
    if not quantized:
        raise UnsupportedError("The calibration data reached none of the layers that can be quantized.")
    return quantized


def _borrowed_ranges(
    layers: Sequence[Layer], seen: Mapping[str, InputStatistics]
) -> dict[str, InputStatistics]:
    """An expert that no token chose takes the range that its family's inputs have together."""
    ranges: dict[str | None, InputStatistics] = {}
    for layer in layers:
        if layer.family and (own := seen.get(layer.name)):
            joint = ranges.setdefault(layer.family, InputStatistics())
            joint.low, joint.high = min(joint.low, own.low), max(joint.high, own.high)
    return {
        each.name: ranges[each.family] for each in layers if each.family in ranges and each.name not in seen
    }


def _quantize(layer: Layer, seen: InputStatistics | None, recipe: Recipe) -> Tensors:
    weight, dtype = read(layer.weight).T if layer.transposed else layer.weight, layer.weight.dtype
    if seen is not None and seen.gram is not None:
        result = gptq(weight, seen.gram, layer.format, dtype)
    else:
        result = round_to_nearest(weight, layer.format, dtype)
    # A NaN or an infinity passes through a group's minimum or maximum into its scale.
    if not result.scale.abs().max() < torch.finfo(dtype).max:
        raise InvalidModelError(f"`{layer.name}`: its weight holds NaN or infinite values.")
    inputs = seen.parameters(recipe.scheme == "fp8", dtype) if seen and recipe.static else None
    return {key: tensor for key, tensor in (vars(result) | {"input": inputs}).items() if tensor is not None}


def select(layers: Collection[L], obstacles: dict[str, str]) -> list[L]:
    """The layers that can be quantized. `obstacles` says what stands in the way of others, by name."""
    obstacles |= {layer.name: reason for layer in layers if (reason := layer.obstacle())}
    selected = [layer for layer in layers if layer.name not in obstacles]
    if not selected:
        reasons = "; ".join(dict.fromkeys(obstacles.values()))
        reasons = reasons or "it needs a linear layer or a convolution that is not excluded"
        raise UnsupportedError(f"The model has no layer to quantize: {reasons}.")
    warn_about(obstacles, "left in float")
    return selected


def warn_about(reasons: Mapping[str, str], outcome: str) -> None:
    for reason in dict.fromkeys(reasons.values()):
        names = format_names(name for name in reasons if reasons[name] == reason)
        logger.warning("Layers %s because %s: %s", outcome, reason, names)


def release_memory() -> None:
    """Hand freed memory back. Left to itself, glibc's heap grows in fragments with the number of layers."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
