"""From the names under which tensors are stored to the names that a transformers model has for them."""

import contextlib
import copy
import re
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from quantir.errors import InvalidModelError, UnsupportedError
from quantir.frontend.huggingface.ledger import Ledger
from quantir.frontend.huggingface.patterns import matching_targets
from quantir.frontend.huggingface.tensors import LazyTensor, are_equal, read

# What quantizers store beside a layer's `weight` or in its place, and for an attention layer's cache.
QUANTIZATION_KEY = re.compile(
    r"(.*)\.(weight_\w+|weight\.(?:\w*absmax|\w*quant_map|quant_state\.\w+)|qweight|qzeros|scales|g_idx"
    r"|(?:input|output|activation|k|v|kv)_(?:scale|global_scale|zero_point))"
)
_IN_PLACE_OF_WEIGHT = ("weight_packed", "weight_blocks", "qweight")
_KEY_PROJECTIONS = ("k_proj", "qkv_proj", "kv_b_proj")
# Constants that earlier releases of transformers saved, and that models now compute.
_FORMER_BUFFERS = (
    r"rotary_emb\.inv_freq$",
    r"(^|\.)position_ids$",
    r"\.masked_bias$",
    r"attn\.attention\.bias$",
)


def tensor_ledger(tensors: Mapping[str, LazyTensor]) -> Ledger[LazyTensor]:
    advice = (
        "Check that config.json describes these weights, and remove from the file any that are left over."
    )
    return Ledger(tensors, "The checkpoint", advice)


class Renamer:
    """The renamings and conversions that `from_pretrained` applies to a model's checkpoints."""

    def __init__(self, model: Any) -> None:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        self.model, self.expected = model, model.state_dict(keep_vars=True)
        transforms = get_model_conversion_mapping(model)
        self._renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]

    def rename(self, key: str) -> tuple[str, str | None]:
        """The model's name for a stored tensor, and the pattern of the conversion that it goes through."""
        from transformers.core_model_loading import rename_source_key

        prefix = self.model.base_model_prefix
        name, pattern = rename_source_key(key, self._renamings, self._converters, prefix, self.expected)
        if name not in self.expected and (own := self.expert_weight(key, name, pattern)) in self.expected:
            return own, None
        return (key, None) if name not in self.expected and key in self.expected else (name, pattern)

    def expert_weight(self, key: str, name: str, pattern: str | None) -> str:
        """The name of one expert's part of the stack `name`, if each expert were a layer."""
        if pattern is None or not (number := re.search(r"\.(\d+)\.\w+\.weight$", key)):
            return name
        converter, (experts, _, stack) = self.converter(pattern), name.rpartition(".")
        if any(
            type(each).__name__ not in ("MergeModulelist", "Concatenate") for each in converter.operations
        ):
            return name
        if stack == "gate_up_proj" and len(converter.source_patterns) == 2:
            stack = ("gate_proj", "up_proj")[converter.source_patterns.index(pattern)]
        return f"{experts}.{number[1]}.{stack}.weight"

    def module(self, stored: str) -> str | None:
        """The model's name for a layer that has a weight, or for an attention layer."""
        for suffix in (".weight", *(f".{each}.weight" for each in _KEY_PROJECTIONS)):
            name, fused = self.rename(stored + suffix)
            if name in self.expected and fused:
                raise UnsupportedError(
                    f"`{stored}`: quantized weights that transformers fuses are not supported."
                )
            if name in self.expected:
                return name.removesuffix(suffix)
        return None

    def alters(self, name: str) -> bool:
        """Whether a tensor that is stored under the model's own name would be moved or converted."""
        return self.rename(name) != (name, None)

    def converter(self, pattern: str) -> Any:
        return next(each for each in reversed(self._converters) if pattern in each.source_patterns)


@dataclass(frozen=True)
class _ConvertedTensor:
    """A parameter that transformers makes by splitting or stacking stored tensors, such as experts."""

    model: Any
    converter: Any
    first_target: str
    sources: list[tuple[str, str, LazyTensor]]
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    def __getitem__(self, rows: slice, /) -> torch.Tensor:
        converter = copy.deepcopy(self.converter)
        for key, pattern, source in self.sources:
            converter.add_tensor(self.first_target, key, pattern, read(source))
        try:
            result = converter.convert(self.first_target, model=self.model, config=self.model.config)
        except (RuntimeError, ValueError) as error:
            raise InvalidModelError(
                f"`{self.name}` cannot be made from `{key}` and its like: {error}"
            ) from error
        tensor: torch.Tensor = (
            result[self.name][0] if isinstance(result[self.name], list) else result[self.name]
        )
        _check_shape(self.name, tensor.shape, self.shape)
        return tensor[rows]


def stored_parts(tensor: LazyTensor) -> dict[str, LazyTensor]:
    """The stored tensors that transformers makes this one from, if it does, by their names in the file."""
    return {key: part for key, _, part in tensor.sources} if isinstance(tensor, _ConvertedTensor) else {}


def under_model_names(model: Any, stored: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Each name of a tied parameter gets the same tensor. A tensor that the model lacks keeps its place."""
    from transformers.core_model_loading import dot_natural_key

    renamer = Renamer(model)
    expected, buffers = renamer.expected, dict(model.named_buffers(remove_duplicate=False))
    tensors: dict[str, LazyTensor] = {}
    collected: dict[str, list[tuple[str, str, LazyTensor]]] = {}
    strays: dict[str, str] = {}
    modules = _quantized_modules(renamer, stored)
    for key in sorted(stored, key=dot_natural_key):
        owner, _, last = key.rpartition(".")
        if extra := QUANTIZATION_KEY.fullmatch(key):
            owner, last = extra.groups()
        if owner in modules and (extra or (last == "bias" and f"{owner}.qweight" in stored)):
            tensors[f"{modules[owner]}.{last}"] = stored[key]
            continue
        name, pattern = renamer.rename(key)
        if key in buffers and f"{key.rpartition('.')[0]}.weight_scale" in stored:
            tensors[key] = stored[key]  # Quantizing a layer makes all of its buffers persistent.
        elif name not in expected or name in tensors:
            strays[key] = name
        elif pattern is None:
            tensors[name] = stored[key]
        else:
            collected.setdefault(name, []).append((key, pattern, stored[key]))

    for first, sources in collected.items():
        converter = renamer.converter(sources[0][1])
        converted = _ConvertedTensor(model, converter, first, sources, first, (), sources[0][2].dtype)
        for target in converter.target_patterns:
            name = first.replace(converter.target_patterns[0], target)
            if name in expected:
                tensors[name] = replace(converted, name=name, shape=tuple(expected[name].shape))

    by_parameter = {id(expected[name]): tensor for name, tensor in tensors.items() if name in expected}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        others = (name.removesuffix("weight") + each for each in _IN_PLACE_OF_WEIGHT)
        if name not in tensors and not (name.endswith(".weight") and any(each in tensors for each in others)):
            if id(parameter) not in by_parameter:
                raise InvalidModelError(
                    f"The checkpoint has no `{name}`, which {type(model).__name__} needs."
                )
            tensors[name] = by_parameter[id(parameter)]
    _tie_equal_copies(model, tensors)
    # The shape of codes is for their reader to check.
    codes = {
        f"{extra[1]}.weight"
        for name in tensors.keys() - expected
        if (extra := QUANTIZATION_KEY.fullmatch(name))
    }
    for name in tensors.keys() & expected.keys() - codes:
        _check_shape(name, tensors[name].shape, expected[name].shape)

    with tensor_ledger({key: stored[key] for key in strays}) as leftovers:
        leftovers.skip(*_harmless(model, strays, buffers, expected))
    return tensors


def _tie_equal_copies(model: Any, tensors: dict[str, LazyTensor]) -> None:
    """Some files store a tied weight under each of its names."""
    first: dict[int, LazyTensor] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name in tensors and (other := first.setdefault(id(parameter), tensors[name])) is not tensors[name]:
            tensors[name] = other if are_equal(other, tensors[name]) else tensors[name]


def _quantized_modules(renamer: Renamer, stored: Collection[str]) -> dict[str, str]:
    owners = {extra[1] for extra in map(QUANTIZATION_KEY.fullmatch, stored) if extra}
    return {owner: name for owner in sorted(owners) if (name := renamer.module(owner))}


def stored_layer_names(model: Any, stored: Collection[str]) -> dict[str, str]:
    """The name in the file of each quantized layer of the model."""
    return {name: owner for owner, name in _quantized_modules(Renamer(model), stored).items()}


def ignored_layers(model: Any, ignore: Collection[str], stored: Collection[str]) -> list[str]:
    """`ignore`, and the model's names for the layers that it names as they are stored."""
    renamer = Renamer(model)
    layers = {key.removesuffix(".weight") for key in stored if key.endswith(".weight")}
    layers |= {each for each in ignore if not each.startswith("re:")}  # A tied head is not stored.
    matched = (layer for layer in layers if matching_targets(ignore, layer))
    unscaled = sorted(layer for layer in matched if f"{layer}.weight_scale" not in stored)
    renamed = (renamer.rename(f"{layer}.weight")[0].removesuffix(".weight") for layer in unscaled)
    return list(dict.fromkeys([*ignore, *renamed]))


def _check_shape(name: str, stored: Collection[int], configured: Collection[int]) -> None:
    if list(stored) != list(configured):
        raise InvalidModelError(
            f"`{name}` is stored with the shape {list(stored)}, but config.json makes it {list(configured)}."
        )


def _harmless(
    model: Any, strays: Mapping[str, str], buffers: Collection[str], ours: Collection[str]
) -> list[str]:
    """The tensors that transformers declares unused, and those of the architecture's other tasks.

    The original BERT, for one, is a masked language model that is stored with its pooler and a second head.
    """
    patterns = [*_FORMER_BUFFERS, *(model._keys_to_ignore_on_load_unexpected or ())]
    unknown = {
        key
        for key, name in strays.items()
        if name not in buffers and not any(re.search(each, name) for each in patterns)
    }
    for cls in list(vars(sys.modules[type(model).__module__]).values()) if unknown else ():
        if (
            isinstance(cls, type)
            and getattr(cls, "config_class", None) is type(model.config)
            and cls is not type(model)
        ):
            # A head that this configuration cannot build fails in any way, and then explains no tensor.
            with contextlib.suppress(Exception), torch.device("meta"):
                other = Renamer(cls(copy.deepcopy(model.config)))
                unknown -= {key for key in unknown if _is_foreign(strays[key], key, ours, other)}
    return [key for key in strays if key not in unknown]


def _is_foreign(name: str, key: str, ours: Collection[str], other: Renamer) -> bool:
    """Whether the tensor belongs to a layer of the other model, and is no second copy of one of ours."""
    extra = QUANTIZATION_KEY.fullmatch(key)
    return other.rename(f"{extra[1]}.weight" if extra else key)[0] in other.expected and name not in ours
