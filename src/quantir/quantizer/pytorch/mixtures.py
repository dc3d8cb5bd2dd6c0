"""Giving each expert of a mixture its own linear layers, which are then calibrated and rounded as any are."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from quantir.frontend.huggingface.experts import ExpertLayers, ExpertWeight
from quantir.frontend.huggingface.names import Renamer, stored_parts
from quantir.frontend.huggingface.tensors import LazyTensor, read

_ROUTERS = {"gate", "router"}


@dataclass(frozen=True)
class Mixture:
    """The module of stacked experts that a model has under `name`.

    transformers stores some with a layer for each expert. `stored_names` then has their names in a file.
    """

    name: str
    stacked: Any
    stored_names: Mapping[str, str]

    @staticmethod
    def of(model: Any, name: str, renamer: Renamer | None) -> "Mixture":
        stacked, stored = model.get_submodule(name), {}
        if renamer:
            from transformers.core_model_loading import revert_weight_conversion

            stacks = {key: each.to("meta") for key, each in stacked.named_parameters(name, recurse=False)}
            for key in revert_weight_conversion(model, stacks):
                if (own := renamer.expert_weight(key, *renamer.rename(key))).endswith(".weight"):
                    stored[own.removesuffix(".weight")] = key.removesuffix(".weight")
        return Mixture(name, stacked, stored)

    def as_layers(self, stacked: nn.Module | None = None) -> ExpertLayers:
        """Layers with no weights, around a copy of this mixture's module or of another like it."""
        stacked = stacked or self.stacked
        copied = copy.deepcopy(stacked, {id(each): each for each in stacked.parameters(recurse=False)})
        return ExpertLayers(copied, split_gate=f"{self.name}.0.gate_proj" in self.stored_names).eval()

    def split(self, layers: ExpertLayers, tensors: dict[str, LazyTensor]) -> None:
        """Replace the stacks in `tensors` by the weights and biases of `layers`."""
        stacks = {
            key: tensors.pop(f"{self.name}.{key}") for key, _ in self.stacked.named_parameters(recurse=False)
        }
        in_file = {key: part for stack in stacks.values() for key, part in stored_parts(stack).items()}
        for name, number, key, layer in self.each_layer(layers):
            held_in = key if key in stacks else "gate_up_proj"
            stack, first = (
                stacks[held_in],
                layer.out_features * ((key, held_in) == ("up_proj", "gate_up_proj")),
            )
            part = ExpertWeight(
                stack, number, first, tuple(layer.weight.shape), stack.dtype, self.stacked.is_transposed
            )
            tensors[f"{name}.weight"] = in_file.get(f"{self.stored_names.get(name)}.weight", part)
            if layer.bias is not None:
                biases = stacks[f"{held_in}_bias"]
                tensors[f"{name}.bias"] = biases[number : number + 1][0].narrow(0, first, layer.out_features)

    def with_weights(self, model: nn.Module, tensors: Mapping[str, LazyTensor]) -> ExpertLayers:
        """This mixture of `model` as layers, whose parameters are views of `tensors`, which `split` made."""
        layers = self.as_layers(model.get_submodule(self.name))
        for name, _, _, layer in self.each_layer(layers):
            for key, _ in list(layer.named_parameters()):
                setattr(layer, key, nn.Parameter(read(tensors[f"{name}.{key}"]), requires_grad=False))
        return layers

    def each_layer(self, layers: ExpertLayers) -> Iterator[tuple[str, int, str, Any]]:
        """The name of each in the model, its expert's number, its name in the expert, and the layer."""
        for number in range(layers.num_experts):
            for key, layer in layers.get_submodule(str(number)).named_children():
                yield f"{self.name}.{number}.{key}", number, key, layer

    def is_router(self, name: str, layer: nn.Module) -> bool:
        """Whether this layer scores the experts. Rounding it would change which are chosen."""
        parent = f"{self.name.rpartition('.')[0]}."
        is_named = name.startswith(parent) and not _ROUTERS.isdisjoint(name.removeprefix(parent).split("."))
        return is_named and getattr(layer, "out_features", None) == len(self.stacked.down_proj)
