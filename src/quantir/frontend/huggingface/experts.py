"""Experts that transformers keeps in stacked tensors, but in a quantized checkpoint as a layer each."""

import math
import re
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from quantir.errors import InvalidModelError
from quantir.frontend.huggingface.mixtures import (
    StackedExperts,
    add_expert,
    apply_expert,
    is_plain_mixture,
    routing,
    stack_layers,
)
from quantir.frontend.huggingface.names import QUANTIZATION_KEY, Renamer
from quantir.frontend.huggingface.tensors import FileTensor, LazyTensor

# For each stack of [expert, input, output], the layers whose outputs lie side by side in it.
_STACKS = {"Llama4TextExperts": {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}}
_EXPERT_WEIGHT = re.compile(r"(.*)\.\d+\.(\w+)\.weight")
# gpt-oss stacks its codes, and the name that each part has in a layer.
_STACKED_CODES = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)_blocks")
_PARTS = {"blocks": "weight_blocks", "scales": "weight_scales", "bias": "bias"}


@dataclass(frozen=True)
class ExpertWeight:
    """One layer's [output, input], in a stack of those, or if that `is_transposed` of [input, output]."""

    stack: LazyTensor
    expert: int
    first_output: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_transposed: bool = True

    def __getitem__(self, rows: slice, /) -> torch.Tensor:
        weights = self.stack[self.expert : self.expert + 1][0]
        weights = weights.T if self.is_transposed else weights
        return weights.narrow(0, self.first_output, self.shape[0])[rows]


def unstack_experts(model: Any, tensors: dict[str, LazyTensor]) -> None:
    """Swap the modules as transformers does, and split the stacks that `tensors` holds to match."""
    from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

    for name, module in list(model.named_modules()):
        if (kind := type(module).__name__) not in _STACKS:
            continue
        with torch.device("meta"):
            experts = MODULES_TO_PATCH_FOR_QUANTIZATION[kind]["module_name"](model.config.get_text_config())
        model.set_submodule(name, experts.eval())
        for key, layers in _STACKS[kind].items():
            if (stack := tensors.pop(f"{name}.{key}", None)) is None:
                continue
            count, inputs, outputs = *stack.shape[:2], stack.shape[2] // len(layers)
            tensors |= {
                f"{name}.{expert}.{layer}.weight": ExpertWeight(
                    stack, expert, position * outputs, (outputs, inputs), stack.dtype
                )
                for expert in range(count)
                for position, layer in enumerate(layers)
            }


class ExpertLayers(nn.Module):
    """Stands for a module of stacked experts. Each expert is a child, and is compiled on its own."""

    def __init__(self, stacked: Any, split_gate: bool) -> None:
        super().__init__()
        self.num_experts, width, inner = stacked.down_proj.shape
        if stacked.is_transposed:
            width, inner = inner, width
        gated = {"gate_proj": inner, "up_proj": inner} if split_gate else {"gate_up_proj": 2 * inner}
        first = gated if stacked.has_gate else {"up_proj": inner}
        for number in range(self.num_experts):
            layers = {key: nn.Linear(width, size, stacked.has_bias, "meta") for key, size in first.items()}
            layers["down_proj"] = nn.Linear(inner, width, stacked.has_bias, "meta")
            self.add_module(str(number), nn.ModuleDict(layers))
        for key, _ in list(stacked.named_parameters(recurse=False)):
            delattr(stacked, key)
        self.activation = stacked

    def forward(
        self, x: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        total = torch.zeros_like(x)
        for number, (chosen, weights) in enumerate(
            zip(*routing(top_k_index, top_k_weights, self.num_experts), strict=True)
        ):
            if torch.compiler.is_exporting() or chosen.any():
                layers = self.get_submodule(str(number)).children()
                total = add_expert(total, partial(apply_expert, layers, self.activation), x, chosen, weights)
        return total

    def stacked(self) -> StackedExperts | None:
        """The same experts, if each of their layers is stored alike in all."""
        experts = [
            dict(self.get_submodule(str(number)).named_children()) for number in range(self.num_experts)
        ]
        layers = {
            key: layer for key in experts[0] if (layer := stack_layers([each[key] for each in experts]))
        }
        return StackedExperts(layers, self.activation).eval() if len(layers) == len(experts[0]) else None


def stack_expert_layers(model: nn.Module) -> None:
    """Stack the experts that have become quantized layers, one mixture at a time, to bound the memory."""
    for name in [name for name, module in model.named_modules() if isinstance(module, ExpertLayers)]:
        layers: Any = model.get_submodule(name)
        model.set_submodule(name, layers.stacked() or layers)


def unstack_stored_experts(model: Any, stored: dict[str, LazyTensor]) -> None:
    """Give a layer to each expert that is stored quantized. Stacks of codes in `stored` are split."""
    if not any(key.endswith("experts.gate_up_proj") for key in stored):
        unstack_experts(model, {})
    _split_stacked_codes(model, stored)
    renamer, layers = Renamer(model), dict[str, set[str]]()
    for key in {f"{extra[1]}.weight" for extra in map(QUANTIZATION_KEY.fullmatch, stored) if extra}:
        if found := _EXPERT_WEIGHT.fullmatch(renamer.expert_weight(key, *renamer.rename(key))):
            layers.setdefault(found[1], set()).add(found[2])
    for name, module in list(model.named_modules()):
        if name in layers and is_plain_mixture(module):
            model.set_submodule(name, ExpertLayers(module, "gate_up_proj" not in layers[name]).eval())


def _split_stacked_codes(model: Any, stored: dict[str, LazyTensor]) -> None:
    modules = dict(model.named_modules())
    for experts, layer in [found.groups() for found in map(_STACKED_CODES.fullmatch, stored) if found]:
        count = getattr(modules.get(experts), "num_experts", 0)
        for part, name in _PARTS.items():
            if not count or not isinstance(
                stack := stored.get(key := f"{experts}.{layer}_{part}"), FileTensor
            ):
                continue
            if len(stack.shape) < 2 or stack.shape[0] != count:
                raise InvalidModelError(f"`{key}` has the sizes {list(stack.shape)}, for {count} experts.")
            del stored[key]
            shape = (stack.shape[1], math.prod(stack.shape[2:]))[: len(stack.shape) - 1]
            for number in range(count):
                offset = stack.offset + number * math.prod(shape) * stack.dtype.itemsize
                stored[f"{experts}.{number}.{layer}.{name}"] = replace(stack, offset=offset, shape=shape)
