"""Build a copy of a module with quantized layers in place of its float ones."""

import copy
from collections.abc import Sequence

from torch import nn

from quantir.frontend.huggingface.layers import (
    InputQuantizer,
    QuantizedConv,
    QuantizedLinear,
    embedding_with,
)
from quantir.frontend.huggingface.tensors import read
from quantir.frontend.huggingface.weights import NarrowWeight
from quantir.quantizer.engine import Layer
from quantir.quantizer.job import Job
from quantir.quantizer.pytorch.source import CONVOLUTIONS, Source
from quantir.quantizer.recipe import Recipe


def build_module(
    original: nn.Module, source: Source, layers: Sequence[Layer], recipe: Recipe, job: Job
) -> nn.Module:
    replacements: dict[int, nn.Module] = {}
    embedding = source.tied_embedding(layers)
    mixtures = [each.with_weights(original, source.tensors) for each in source.mixtures]
    modules = dict(original.named_modules(remove_duplicate=False))
    for mixture, experts in zip(source.mixtures, mixtures, strict=True):
        modules |= experts.named_modules(prefix=mixture.name)
    for layer in layers:
        module = modules[layer.name]
        tensors = {key: read(tensor) for key, tensor in job.layer(layer.name).items()}
        kernel = layer.weight.shape[2:]
        codes = tensors["codes"].unflatten(1, (-1, *kernel))
        scales = tensors["scale"].unflatten(1, (-1, *[1] * len(kernel)))
        weight = NarrowWeight(codes, scales, tensors.get("zero_point"), layer.format.bits)
        inputs = None
        if "input" in tensors:
            scale, zero_point = tensors["input"].tolist()
            inputs = InputQuantizer("fp8" if recipe.scheme == "fp8" else "int8", scale, int(zero_point))
        elif recipe.scheme == "int8-dynamic" and not layer.is_head:
            inputs = InputQuantizer("int8", per_token=not isinstance(module, CONVOLUTIONS))
        if isinstance(module, CONVOLUTIONS):
            replacements[id(module)] = QuantizedConv(module, weight, inputs)
        else:
            replacements[id(module)] = QuantizedLinear(weight, getattr(module, "bias", None), inputs)
        if layer.is_head and embedding:
            tied = original.get_submodule(embedding)
            assert isinstance(tied, nn.Embedding)
            replacements[id(tied)] = embedding_with(tied, weight)
    for mixture, experts in zip(source.mixtures, mixtures, strict=True):
        quantized = copy.deepcopy(experts, dict(replacements))
        replacements[id(original.get_submodule(mixture.name))] = quantized.stacked() or quantized
    # Seeding the memo swaps every reference to a layer, and never copies its float weight.
    return copy.deepcopy(original, replacements).eval()
