"""A PyTorch model as its structure and, apart from that, its weights; and the layers to quantize in it."""

import collections
import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from quantir.errors import InvalidModelError, UnsupportedError, UsageError
from quantir.frontend.checkpoint_files import locate, read_config
from quantir.frontend.huggingface.checkpoint import open_checkpoint
from quantir.frontend.huggingface.layers import QuantizedLayer, acts_as, is_transposed_linear
from quantir.frontend.huggingface.methods import quantization_config
from quantir.frontend.huggingface.mixtures import is_plain_mixture
from quantir.frontend.huggingface.names import Renamer, tensor_ledger
from quantir.frontend.huggingface.tensors import LazyTensor
from quantir.quantizer.layers import Layer, Window, large_tables, select
from quantir.quantizer.pytorch.mixtures import Mixture
from quantir.quantizer.recipe import Recipe
from quantir.quantizer.rounding import WeightFormat
from quantir.torch_internals import Convolution, explicit_padding

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


@dataclass(frozen=True)
class Source:
    """`model` is the quantizer's own, and its parameters hold no data: that is in `tensors`.

    `config` is the contents of config.json, and `folder` where the files that go with it are. `mixtures` has
    those whose experts have become layers of `model`.
    """

    model: nn.Module
    tensors: dict[str, LazyTensor]
    config: dict[str, Any]
    folder: Path | None
    mixtures: list[Mixture] = field(default_factory=list)

    @property
    def head(self) -> nn.Module | None:
        """The layer that turns a transformers model's hidden states into logits."""
        get_head = getattr(self.model, "get_output_embeddings", None)
        return get_head() if get_head else None

    def tied_embedding(self, layers: Sequence[Layer]) -> str | None:
        """The embedding that keeps sharing the head's weight, as int8 codes. Four bits are too few for it."""
        head = next((each for each in layers if each.is_head and each.format.storage == "int8"), None)
        users = {
            name: module
            for name, module in self.model.named_modules(remove_duplicate=False)
            if head and name != head.name and self.tensors.get(key_of(name, "weight")) is head.weight
        }
        name = next(iter(users), "")
        return name if len(users) == 1 and isinstance(users[name], nn.Embedding) else None


def key_of(module: str, tensor: str) -> str:
    return f"{module}.{tensor}" if module else tensor


def hollow_copy(module: nn.Module) -> nn.Module:
    """A copy whose parameters are on the meta device, and were never in memory."""
    hollow = {id(each): nn.Parameter(each.detach().to("meta"), False) for each in module.parameters()}
    return copy.deepcopy(module, hollow)


def from_checkpoint(name_or_folder: str | os.PathLike[str]) -> Source:
    folder = locate(name_or_folder)
    if quantization_config(folder, read_config):
        raise UsageError(f"{name_or_folder} is quantized already. Start from the float model.")
    checkpoint = open_checkpoint(folder)
    with tensor_ledger(checkpoint.tensors) as tensors:
        tensors.skip(*checkpoint.model.state_dict())
    return Source(checkpoint.model, checkpoint.tensors, checkpoint.config, checkpoint.folder)


def from_module(module: nn.Module) -> Source:
    config = getattr(module, "config", None)
    if getattr(config, "quantization_config", None) or any(
        isinstance(each, QuantizedLayer) and each.narrow_weight.scale is not None for each in module.modules()
    ):
        raise UsageError("The model is quantized already. Start from the float model.")
    for name, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise InvalidModelError(f"`{name}` has no data yet. Load the model's weights first.")
        if parameter.device.type != "cpu":
            raise UnsupportedError(f"`{name}` is on {parameter.device}. Move the model to the CPU first.")

    model = hollow_copy(module).eval()
    state = module.state_dict(keep_vars=True)
    tensors: dict[str, LazyTensor] = {
        name: tensor for name, tensor in state.items() if isinstance(tensor, torch.Tensor)
    }
    if config is None or not hasattr(module, "save_pretrained"):
        return Source(model, tensors, {}, None)
    dtype = str(module.dtype).removeprefix("torch.")
    described = config.to_diff_dict() | {"architectures": [type(module).__name__], "dtype": dtype}
    return Source(model, tensors, described, _folder_of(config.name_or_path))


def _folder_of(name: str) -> Path | None:
    """Where a transformers model was loaded from, if that is still on disk."""
    import huggingface_hub

    if not name or os.path.isdir(name):
        return Path(name) if name else None
    try:
        cached = huggingface_hub.try_to_load_from_cache(name, "config.json")
    except ValueError:
        return None
    return Path(cached).parent if isinstance(cached, str) else None


def _split_experts(source: Source, recipe: Recipe) -> tuple[list[Mixture], dict[str, str]]:
    """Give layers to the mixtures that have any to quantize. Returns all, and the family of every layer."""
    names = [name for name, module in source.model.named_modules() if is_plain_mixture(module)]
    renamer = Renamer(source.model) if names and source.config else None
    mixtures, families = [Mixture.of(source.model, name, renamer) for name in names], dict[str, str]()
    for mixture in mixtures:
        layers = mixture.as_layers()
        own = {name: f"{mixture.name}.{key}" for name, _, key, _ in mixture.each_layer(layers)}
        if not all(map(recipe.excludes, own)) and any(
            not Layer(name, layer.weight, recipe.weight_format()).obstacle()
            for name, _, _, layer in mixture.each_layer(layers)
        ):
            mixture.split(layers, source.tensors)
            source.model.set_submodule(mixture.name, layers)
            source.mixtures.append(mixture)
        families |= own
    return mixtures, families


def _window(module: Any) -> Window | None:
    if not isinstance(module, CONVOLUTIONS):
        return None
    sizes = explicit_padding(module)  # From the last axis back.
    padding = tuple(zip(sizes[-2::-2], sizes[::-2], strict=True))
    mode = "constant" if module.padding_mode == "zeros" else module.padding_mode
    return Window(module.kernel_size, module.stride, module.dilation, padding, module.groups, mode)


def find_layers(source: Source, recipe: Recipe, for_checkpoint: bool) -> list[Layer]:
    """This gives the experts of `source` layers of their own."""
    mixtures, families = _split_experts(source, recipe)
    modules = {
        name: module
        for name, module in source.model.named_modules()
        if isinstance(module, (nn.Linear, Convolution)) or is_transposed_linear(module)
    }
    tables = {name: each for name, each in source.model.named_modules() if isinstance(each, nn.Embedding)}
    recipe.check_exclusions([*modules, *families, *(tables if recipe.embeddings != "float" else ())])
    head = source.head
    has_transposed = any(map(is_transposed_linear, modules.values()))
    if recipe.head != "float" and head is None:
        raise UsageError("The model has no language-model head. Leave the `head` option out.")
    users = collections.Counter(id(each) for _, each in source.model.named_parameters(remove_duplicate=False))

    renamer = Renamer(source.model) if for_checkpoint and source.config else None

    layers, obstacles = [], {}
    for name, module in modules.items():
        if recipe.excludes(name) or (module is head and recipe.head == "float"):
            continue
        if any(mixture.is_router(name, module) for mixture in mixtures):
            continue
        weight, transposed = source.tensors.get(key_of(name, "weight")), is_transposed_linear(module)
        if weight is None or not (transposed or acts_as(module, nn.Linear, *CONVOLUTIONS)):
            obstacles[name] = f"{type(module).__name__} is not a plain linear layer or convolution"
        elif for_checkpoint and isinstance(module, CONVOLUTIONS):
            obstacles[name] = "compressed-tensors has no convolutions"
        elif for_checkpoint and has_transposed and not transposed and module is not head:
            obstacles[name] = "transformers reads no checkpoint with both Linear and Conv1D layers quantized"
        elif for_checkpoint and module is not head and users[id(module.weight)] > 1:
            obstacles[name] = "compressed-tensors has no shared weights"
        elif renamer and renamer.alters(key_of(name, "weight")):
            obstacles[name] = "transformers rearranges their weights as it loads them"
        else:
            format_ = recipe.weight_format(module is head)
            window, bias = _window(module), source.tensors.get(key_of(name, "bias"))
            # A checkpoint has no place for a new bias, and a module's linear layers are kept like its own.
            gains_bias = window is not None
            layers.append(
                Layer(
                    name,
                    weight,
                    format_,
                    transposed,
                    module is head,
                    families.get(name),
                    window,
                    bias,
                    gains_bias,
                )
            )

    stacks = [name for name, each in source.model.named_parameters() if each.dim() == 3 and "experts" in name]
    plain = tuple(f"{mixture.name}." for mixture in mixtures)
    for name in (name for name in stacks if not recipe.excludes(name)):
        known = f"groups of {recipe.group_size} do not divide their inputs"
        obstacles[name] = known if name.startswith(plain) else "this kind of stacked experts is not supported"
    if recipe.embeddings != "float":
        layers += _find_tables(source, tables, recipe)
    return select(layers, obstacles)


def _find_tables(source: Source, tables: Mapping[str, nn.Embedding], recipe: Recipe) -> list[Layer]:
    """One that shares its weight goes with the head, or stays in float."""
    names = collections.Counter(map(id, source.tensors.values()))
    weights = {name: source.tensors.get(key_of(name, "weight")) for name in tables}
    return large_tables(
        [
            Layer(name, weight, WeightFormat("int8"), is_table=True)
            for name, weight in weights.items()
            if weight is not None and names[id(weight)] == 1
            if tables[name].max_norm is None and not recipe.excludes(name)
        ]
    )
