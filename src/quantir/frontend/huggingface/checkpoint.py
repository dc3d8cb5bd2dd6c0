"""Open a Hugging Face checkpoint as a model without weights, and the place of each weight on disk."""

import contextlib
import copy
import json
import os
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from quantir.errors import InvalidModelError, UnsupportedError, UsageError
from quantir.extras import require
from quantir.frontend.huggingface.tensors import FileTensor, LazyTensor, open_safetensors, read

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
# The configuration and the files of the tokenizer and the preprocessor.
COMPANIONS = ("*.json", "*.txt", "*.model", "*.spm", "*.tiktoken", "*.jinja")

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
# What compressed-tensors stores beside a layer's `weight`, or in its place.
_QUANTIZATION_KEY = re.compile(r"(.*)\.(weight_(?:packed|shape|g_idx)|(?:weight|input)_(?:scale|zero_point))")


@dataclass(frozen=True)
class Checkpoint:
    """`model` has its parameters on the meta device; `tensors` holds them under the model's own names."""

    folder: Path
    config: dict[str, Any]
    model: nn.Module
    tensors: dict[str, LazyTensor]


def open_checkpoint(name_or_folder: str | os.PathLike[str]) -> Checkpoint:
    folder = locate(name_or_folder)
    config = read_config(folder)
    stored = open_weights(folder)
    model = _build_without_weights(folder, config)
    return Checkpoint(folder, config, model, _under_model_names(model, stored))


def locate(name_or_folder: str | os.PathLike[str]) -> Path:
    """The folder itself, or the folder in the Hugging Face cache of the model with that name."""
    name = os.fspath(name_or_folder)
    if os.path.isdir(name):
        return Path(name)
    if os.path.exists(name):
        raise UsageError(f"{name} is a file. Pass the folder that holds config.json and the weights.")
    if not isinstance(name_or_folder, str) or not _HUB_NAME.fullmatch(name):
        raise UsageError(f"{name} is neither a folder nor the name of a Hugging Face model.")
    hub = require("huggingface_hub")
    try:
        patterns = [*COMPANIONS, "model*.safetensors"]
        return Path(hub.snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*"))
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"{name} is not a folder, and the Hugging Face Hub did not serve it: {reason}"
        ) from error


def read_config(folder: Path, name: str = "config.json") -> dict[str, Any]:
    path = folder / name
    try:
        config = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise InvalidModelError(f"{folder} has no {name}, so it is not a Hugging Face model.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise InvalidModelError(f"{path} cannot be read as JSON: {error}") from error
    if not isinstance(config, dict):
        raise InvalidModelError(f"{path} should hold a JSON object.")
    return config


def open_weights(folder: Path) -> dict[str, FileTensor]:
    """Every tensor of a checkpoint, sharded or not, under the name that it is stored with."""
    if (folder / WEIGHTS).exists():
        return open_safetensors(folder / WEIGHTS)
    if not (folder / WEIGHTS_INDEX).exists():
        raise InvalidModelError(
            f"{folder} has neither {WEIGHTS} nor {WEIGHTS_INDEX}. If its weights are pickled (.bin), "
            "load it with transformers and call `save_pretrained`."
        )
    shards = read_config(folder, WEIGHTS_INDEX).get("weight_map")
    if not isinstance(shards, dict):
        raise InvalidModelError(f"{folder / WEIGHTS_INDEX} has no `weight_map`.")
    tensors: dict[str, FileTensor] = {}
    for shard in sorted({str(shard) for shard in shards.values()}):
        if Path(shard).name != shard:
            raise InvalidModelError(f"{folder / WEIGHTS_INDEX} names {shard!r}, which is outside its folder.")
        tensors |= open_safetensors(folder / shard)
    return tensors


@contextlib.contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """Unlike `torch.device("meta")`, this leaves real the buffers that no checkpoint holds."""
    thread = threading.get_ident()

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta or threading.get_ident() != thread:
            return None
        return nn.Parameter(parameter.to("meta"), requires_grad=False)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


def _build_without_weights(folder: Path, raw_config: dict[str, Any]) -> nn.Module:
    transformers = require("transformers")
    if raw_config.get("model_type") not in transformers.CONFIG_MAPPING:
        raise UnsupportedError(
            f"{folder}: transformers does not know the model type {raw_config.get('model_type')!r}, and "
            "Quantir runs no code from a checkpoint. Build the model yourself and pass the module."
        )
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        vars(config).pop("quantization_config", None)
        known = [
            getattr(transformers, name) for name in config.architectures or () if name in dir(transformers)
        ]
        build = known[0]._from_config if known else transformers.AutoModel.from_config
        with _parameters_on_meta():
            model: nn.Module = build(config, dtype=torch.float32)
        if (folder / "generation_config.json").exists():
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    except Exception as error:  # A configuration's faults surface as any type, from any model's constructor.
        raise InvalidModelError(f"{folder}: transformers cannot build this model: {error}") from error
    return model.eval()


@dataclass(frozen=True)
class _ConvertedTensor:
    """A parameter that transformers makes by splitting or stacking stored tensors, such as experts."""

    model: nn.Module
    converter: Any
    first_target: str
    sources: list[tuple[str, str, FileTensor]]
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    def __getitem__(self, rows: slice, /) -> torch.Tensor:
        converter = copy.deepcopy(self.converter)
        for key, pattern, tensor in self.sources:
            converter.add_tensor(self.first_target, key, pattern, read(tensor))
        result = converter.convert(self.first_target, model=self.model, config=self.model.config)[self.name]
        tensor = result[0] if isinstance(result, list) else result
        return tensor[rows]


def _under_model_names(model: Any, stored: dict[str, FileTensor]) -> dict[str, LazyTensor]:
    """Apply the renamings of `from_pretrained`, and give each name of a tied parameter the same tensor."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    expected = model.state_dict(keep_vars=True)
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]

    def rename(key: str) -> tuple[str, str | None]:
        if key in expected:
            return key, None
        name, pattern = loading.rename_source_key(
            key, renamings, converters, model.base_model_prefix, expected
        )
        return name, pattern

    tensors: dict[str, LazyTensor] = {}
    collected: dict[str, list[tuple[str, str, FileTensor]]] = {}
    for key in sorted(stored, key=loading.dot_natural_key):
        extra = _QUANTIZATION_KEY.fullmatch(key)
        name, pattern = rename(f"{extra[1]}.weight" if extra else key)
        if name not in expected:
            continue
        if pattern is None:
            tensors[name.removesuffix("weight") + extra[2] if extra else name] = stored[key]
        elif extra:
            raise UnsupportedError(f"`{key}`: quantized weights that transformers fuses are not supported.")
        else:
            collected.setdefault(name, []).append((key, pattern, stored[key]))

    for first, sources in collected.items():
        converter = next(each for each in converters if sources[0][1] in each.source_patterns)
        converted = _ConvertedTensor(model, converter, first, sources, first, (), sources[0][2].dtype)
        for target in converter.target_patterns:
            name = first.replace(converter.target_patterns[0], target)
            if name in expected:
                tensors[name] = replace(converted, name=name, shape=tuple(expected[name].shape))

    by_parameter = {id(expected[name]): tensor for name, tensor in tensors.items() if name in expected}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name not in tensors and f"{name}_packed" not in tensors:
            if id(parameter) not in by_parameter:
                raise InvalidModelError(
                    f"The checkpoint has no `{name}`, which {type(model).__name__} needs."
                )
            tensors[name] = by_parameter[id(parameter)]
    for name, tensor in tensors.items():
        if name in expected and tuple(tensor.shape) != tuple(expected[name].shape):
            raise InvalidModelError(
                f"`{name}` is stored with the shape {list(tensor.shape)}, "
                f"but config.json makes it {list(expected[name].shape)}."
            )
    return tensors
