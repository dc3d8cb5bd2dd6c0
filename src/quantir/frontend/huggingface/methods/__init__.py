"""The quantization methods of safetensors checkpoints, a row for each `quant_method`."""

from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from quantir.errors import InvalidModelError, UnsupportedError
from quantir.extras import require
from quantir.frontend.checkpoint_files import CONFIG_FILES
from quantir.frontend.huggingface.experts import unstack_stored_experts
from quantir.frontend.huggingface.methods import floats, gptq
from quantir.frontend.huggingface.methods.bitsandbytes import bitsandbytes
from quantir.frontend.huggingface.methods.compressed_config import compressed_tensors
from quantir.frontend.huggingface.methods.settings import ADVICE, Settings
from quantir.frontend.huggingface.methods.stored import Load, Quantization, StoredLayer
from quantir.frontend.huggingface.names import ignored_layers, stored_layer_names
from quantir.frontend.huggingface.patterns import matching_targets
from quantir.frontend.huggingface.tensors import LazyTensor

__all__ = [
    "Quantization",
    "fit_model",
    "quantization_config",
    "read_quantization",
    "read_quantized_layers",
]

METHODS: dict[str, Callable[[Settings], Quantization]] = {
    "auto-round": gptq.auto_round,
    "awq": gptq.awq,
    "bitsandbytes": bitsandbytes,
    "compressed-tensors": compressed_tensors,
    "fp8": floats.fp8,
    "gptq": gptq.gptq,
    "modelopt": floats.modelopt,
    "mxfp4": floats.mxfp4,
    "mxfp8": floats.mxfp8,
    "sparseml": compressed_tensors,  # Its first name.
}


def quantization_config(folder: Path, read_json: Callable[[Path, str], dict[str, Any]]) -> dict[str, Any]:
    """That of config.json: at the top, under its former name, or with the text model.

    The method's own file adds the keys that it lacks.
    """
    config = read_json(folder, "config.json")
    parts = [config, *(part for part in config.values() if isinstance(part, dict))]
    found = (part.get(key) for part in parts for key in ("quantization_config", "compression_config"))
    raw = _flattened(next(filter(None, found), {}))
    for name, method in CONFIG_FILES.items():
        if (not raw or raw.get("quant_method") == method) and (folder / name).exists():
            raw = {"quant_method": method} | _flattened(read_json(folder, name)) | raw
    return raw


def _flattened(raw: Any) -> dict[str, Any]:
    """Some tools nest the config, beside its sparsity or its producer."""
    if not isinstance(raw, dict):
        raise InvalidModelError(f"The `quantization_config` should be a JSON object, and is {raw!r:.80}.")
    nested = [key for key in ("quantization_config", "quantization") if isinstance(raw.get(key), dict)]
    flat = {key: value for part in (raw, *(raw[key] for key in nested)) for key, value in part.items()}
    return {key: value for key, value in flat.items() if key not in nested and value is not None}


def read_quantization(config: Mapping[str, Any]) -> Quantization | None:
    if not (raw := dict(config)):
        return None
    method = raw.pop("quant_method", None) or _implied_method(raw)
    if not isinstance(method, str) or method.lower() not in METHODS:
        raise UnsupportedError(
            f"The checkpoint's quantization method is {method!r}, and the supported ones are "
            f"{', '.join(METHODS)}. {ADVICE}"
        )
    with Settings(raw, f"The checkpoint's {method} `quantization_config`") as keys:
        return METHODS[method.lower()](keys)


def _implied_method(raw: Mapping[str, Any]) -> str | None:
    return "modelopt" if "quant_algo" in raw else "bitsandbytes" if "load_in_4bit" in raw else None


def fit_model(model: nn.Module, quantization: Quantization, stored: dict[str, LazyTensor]) -> Quantization:
    """Give a transformers model a layer for each that is `stored`, and the config that model's names."""
    unstack_stored_experts(model, stored)
    ignore = ignored_layers(model, quantization.ignore, stored) if quantization.ignore else ()
    return replace(quantization, ignore=ignore, stored_names=stored_layer_names(model, stored))


def read_quantized_layers(
    model: nn.Module, quantization: Quantization, stored: Container[str], load: Load
) -> dict[str, nn.Module]:
    """The replacement for each layer that the checkpoint quantizes. Attention is changed in place."""
    modules = [
        StoredLayer(model, name, quantization.stored_names.get(name, name), module, stored, load)
        for name, module in model.named_modules(remove_duplicate=False)
    ]
    if quantization.read_cache:
        is_attention = require("compressed_tensors.quantization").is_cached_attention_module
        if not (attentions := [each for each in modules if is_attention(each.module)]):
            raise UnsupportedError(
                f"The checkpoint quantizes its key-value cache, and {type(model).__name__} has no attention "
                f"layer to which that applies. {ADVICE}"
            )
        for each in attentions:
            quantization.read_cache(each).attach(each.module)
    modules = [each for each in modules if not matching_targets(quantization.ignore, each.name, each.module)]
    layers = {each.name: quantization.read_layer(each) for each in modules}
    return {name: layer for name, layer in layers.items() if layer is not None}
