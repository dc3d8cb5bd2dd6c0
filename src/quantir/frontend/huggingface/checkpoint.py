"""Open a Hugging Face checkpoint as a model without weights, and the place of each weight on disk."""

import contextlib
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from quantir.errors import InvalidModelError, UnsupportedError
from quantir.extras import require
from quantir.frontend.checkpoint_files import AUTO_GPTQ_WEIGHTS, WEIGHTS, WEIGHTS_INDEX, locate, read_config
from quantir.frontend.huggingface.methods import (
    Quantization,
    fit_model,
    quantization_config,
    read_quantization,
)
from quantir.frontend.huggingface.names import under_model_names
from quantir.frontend.huggingface.tensors import FileTensor, LazyTensor, open_safetensors


@dataclass(frozen=True)
class Checkpoint:
    """`model` has its parameters on the meta device; `tensors` holds them under the model's own names."""

    folder: Path
    config: dict[str, Any]
    model: nn.Module
    tensors: dict[str, LazyTensor]
    quantization: Quantization | None


def open_checkpoint(name_or_folder: str | os.PathLike[str]) -> Checkpoint:
    folder = locate(name_or_folder)
    config = read_config(folder)
    quantization = read_quantization(quantization_config(folder, read_config))
    read_from = WEIGHTS if (folder / WEIGHTS).exists() else WEIGHTS_INDEX
    if (named := config.get("transformers_weights")) not in (None, read_from):
        raise UnsupportedError(
            f"{folder}: `transformers_weights` names {named!r}, and Quantir reads {read_from}. "
            "Load the model with transformers and call `save_pretrained`."
        )
    if (folder / "adapter_config.json").exists():
        raise UnsupportedError(
            f"{folder} holds a PEFT adapter, which Quantir does not apply. Merge it with `merge_and_unload` "
            "and save the result in a new folder, or move adapter_config.json away to use the base model."
        )
    stored: dict[str, LazyTensor] = dict(open_weights(folder))
    model = _build_without_weights(folder, config)
    if quantization:
        quantization = fit_model(model, quantization, stored)
    return Checkpoint(folder, config, model, under_model_names(model, stored), quantization)


def open_weights(folder: Path) -> dict[str, FileTensor]:
    """Every tensor of a checkpoint, sharded or not, under the name that it is stored with."""
    if (folder / WEIGHTS).exists():
        return open_safetensors(folder / WEIGHTS)
    if not (folder / WEIGHTS_INDEX).exists():
        if len(named := list(folder.glob(AUTO_GPTQ_WEIGHTS))) == 1:
            return open_safetensors(named[0])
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
        more = open_safetensors(folder / shard)
        if twice := sorted(more.keys() & tensors.keys()):
            raise InvalidModelError(f"`{twice[0]}` is stored in both {tensors[twice[0]].path} and {shard}.")
        tensors |= more
    return tensors


@contextlib.contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Unlike `torch.device("meta")`, this leaves real the buffers that no checkpoint holds."""
    thread = threading.get_ident()

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta or threading.get_ident() != thread:
            return None
        return nn.Parameter(parameter.to("meta"), requires_grad=False)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


def model_class(config: Any) -> Any:
    """The class that the configuration names, or else the bare model of its type."""
    transformers = require("transformers")
    known = [name for name in config.architectures or () if hasattr(transformers, name)]
    found = getattr(transformers, known[0]) if known else transformers.MODEL_MAPPING[type(config)]
    return found[0] if isinstance(found, tuple | list) else found


def _build_without_weights(folder: Path, raw_config: dict[str, Any]) -> nn.Module:
    transformers = require("transformers")
    if raw_config.get("model_type") not in transformers.CONFIG_MAPPING:
        raise UnsupportedError(
            f"{folder}: transformers does not know the model type {raw_config.get('model_type')!r}, and "
            "Quantir runs no code from a checkpoint. Build the model yourself and pass the module."
        )
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        for part in (config, config.get_text_config(decoder=True)):
            vars(part).pop("quantization_config", None)
        with parameters_on_meta():
            model: nn.Module = model_class(config)._from_config(config, dtype=torch.float32)
        if (folder / "generation_config.json").exists():
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    except Exception as error:  # A configuration's faults surface as any type, from any model's constructor.
        raise InvalidModelError(f"{folder}: transformers cannot build this model: {error}") from error
    return model.eval()
