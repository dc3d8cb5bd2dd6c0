"""Build a copy of a module with quantized layers in place of its float ones."""

import copy
from typing import Any

from torch import nn

from quantir.frontend.checkpoint_files import FOLDS
from quantir.frontend.huggingface.layers import QuantizedConv, QuantizedLinear, embedding_with
from quantir.frontend.huggingface.tensors import read
from quantir.frontend.huggingface.weights import NarrowWeight
from quantir.quantizer.assembly import Assembly
from quantir.quantizer.pytorch.edits import float_edits, smoothing_of
from quantir.quantizer.pytorch.source import CONVOLUTIONS, Source


def build_module(original: nn.Module, source: Source, assembly: Assembly) -> nn.Module:
    replacements: dict[int, Any] = {}
    for name, edited in float_edits(source, assembly).items():
        parameter = original.get_parameter(name)
        replacements[id(parameter)] = nn.Parameter(read(edited), parameter.requires_grad)
    embedding = source.tied_embedding([each.layer for each in assembly.layers])
    mixtures = [each.with_weights(original, source.tensors) for each in source.mixtures]
    modules = dict(original.named_modules(remove_duplicate=False))
    for mixture, experts in zip(source.mixtures, mixtures, strict=True):
        modules |= experts.named_modules(prefix=mixture.name)
    for finished in assembly.layers:
        layer, rounded, bias = finished.layer, finished.weight(), finished.bias()
        module, kernel = modules[layer.name], layer.weight.shape[2:]
        codes = rounded.codes.unflatten(1, (-1, *kernel))
        scales = rounded.scale.unflatten(1, (-1, *[1] * len(kernel)))
        weight = NarrowWeight(codes, scales, rounded.zero_point, layer.format.bits)
        bias = getattr(module, "bias", None) if bias is None else bias
        if isinstance(module, nn.Embedding):
            replacements[id(module)] = embedding_with(module, weight)
        elif isinstance(module, CONVOLUTIONS):
            replacements[id(module)] = QuantizedConv(module, weight, finished.inputs, bias)
        else:
            replacements[id(module)] = QuantizedLinear(weight, bias, finished.inputs)
        if smoothing := smoothing_of(finished):
            replacements[id(module)].smoothing = smoothing
        if layer.is_head and embedding:
            tied = original.get_submodule(embedding)
            assert isinstance(tied, nn.Embedding)
            replacements[id(tied)] = embedding_with(tied, weight)
    for mixture, experts in zip(source.mixtures, mixtures, strict=True):
        quantized = copy.deepcopy(experts, dict(replacements))
        replacements[id(original.get_submodule(mixture.name))] = quantized.stacked() or quantized
    # Seeding the memo swaps every reference to a layer, and never copies its float weight.
    model = copy.deepcopy(original, replacements).eval()
    if record := assembly.record():
        setattr(model, FOLDS, record)
    return model
