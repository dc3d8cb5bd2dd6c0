"""Write a compressed-tensors checkpoint, the format that transformers reads, one tensor at a time."""

import contextlib
import json
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from quantir.errors import Error, UsageError
from quantir.files import atomic_write
from quantir.frontend.checkpoint_files import COMPANIONS, FOLDS, WEIGHTS, WEIGHTS_INDEX, read_config
from quantir.frontend.huggingface.activations import InputQuantizer
from quantir.frontend.huggingface.layers import is_transposed_linear
from quantir.frontend.huggingface.tensors import LazyTensor, byte_count, write_safetensors
from quantir.quantizer.assembly import Assembly, Finished
from quantir.quantizer.job import Job, inherit_permissions, release_memory
from quantir.quantizer.layers import Layer
from quantir.quantizer.precisions import Precision
from quantir.quantizer.pytorch.edits import float_edits
from quantir.quantizer.pytorch.interchange import must_expand, spellings, stored_form
from quantir.quantizer.pytorch.source import Source, key_of
from quantir.quantizer.rounding import pack_nibbles

SHARD_BYTES = 4 << 30

_EXPERTS = r"re:.*experts\.\d+\.\w+$"


def _encode(finished: Finished) -> dict[str, torch.Tensor]:
    layer, weight, inputs = finished.layer, finished.weight(), finished.inputs
    codes, scale, zero_point = weight.codes, weight.scale, weight.zero_point
    if layer.transposed:
        codes, scale, zero_point = codes.T, scale.T, None if zero_point is None else zero_point.T
    tensors = {"weight_scale": scale}
    if _is_packed(layer):
        tensors |= {
            "weight_packed": _pack(codes, layer.format.bits),
            "weight_shape": torch.tensor(codes.shape),
        }
    else:
        tensors["weight"] = codes
    if zero_point is not None:  # The format packs those of groups, down the rows, but not those of blocks.
        tensors["weight_zero_point"] = zero_point if layer.transposed else _pack(zero_point.T, 4).T
    if inputs and inputs.scale is not None:
        tensors["input_scale"] = torch.tensor([inputs.scale], dtype=scale.dtype)
        if inputs.storage == "int8":
            tensors["input_zero_point"] = torch.tensor([inputs.zero_point], dtype=torch.int8)
    if (bias := finished.bias()) is not None:
        tensors["bias"] = bias
    return tensors


def _has_own_group(layer: Layer) -> bool:
    """transformers reads the integer codes of experts only if they are packed, even those of 8 bits."""
    return layer.format.storage == "int8" and layer.family is not None


def _is_packed(layer: Layer) -> bool:
    return layer.format.storage == "int4" or _has_own_group(layer)


def _pack(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Eight codes of 4 bits to an int32, or four of 8 bits, each plus half of their range."""
    packed = (
        pack_nibbles(codes + 8, multiple=8) if bits == 4 else F.pad(codes ^ -128, (0, -codes.shape[1] % 4))
    )
    return packed.flatten().view(torch.int32).reshape(len(codes), -1)


def check_replaceable(output: Path) -> None:
    """Overwriting removes a folder, so it is only for one that holds a quantized checkpoint."""
    if not output.exists() or (output.is_dir() and not any(output.iterdir())):
        return
    with contextlib.suppress(Error):
        if "quantization_config" in read_config(output):
            return
    raise UsageError(f"{output} is not a quantized checkpoint, so it is not overwritten. Remove it yourself.")


def publish(written: Path, output: Path) -> None:
    """Put a file or folder in the output's place. An old folder is left where that was written."""
    target = output.resolve()
    inherit_permissions(target, written)
    if target.is_dir():
        target.rename(written.with_name("old"))
    written.rename(target)


def write_checkpoint(source: Source, assembly: Assembly, job: Job, folder: Path) -> None:
    layers = [each.layer for each in assembly.layers]
    config = source.config | {"quantization_config": _quantization_config(source, assembly.layers)}
    # A module that the model has under two names is stored under both.
    edits = {id(source.tensors[name]): tensor for name, tensor in float_edits(source, assembly).items()}
    tensors = {name: edits.get(id(tensor), tensor) for name, tensor in source.tensors.items()}
    head, embedding = next((layer for layer in layers if layer.is_head), None), source.tied_embedding(layers)
    for finished in assembly.layers:
        name = finished.layer.name
        encoded = job.spill(_encode(finished), "encoded", name)
        del tensors[key_of(name, "weight")]
        for owner in [name, embedding] if finished.layer is head and embedding else [name]:
            tensors |= {key_of(owner, key): tensor for key, tensor in encoded.items()}
        release_memory()
    # transformers expects every buffer of a quantized layer, such as the factor of Gemma's embedding.
    for table in filter(None, [embedding, *(layer.name for layer in layers if layer.is_table)]):
        tensors |= dict(source.model.get_submodule(table).named_buffers(table))
    if head and not embedding:
        _untie(config)
    else:
        for alias, original in getattr(source.model, "all_tied_weights_keys", {}).items():
            if alias in tensors and tensors[alias] is tensors.get(original):
                del tensors[alias]

    folder.mkdir()
    _write_weights(folder, stored_form(source, tensors), assembly.record(), job)
    for path in companions(source):
        with path.open("rb") as original, atomic_write(folder / path.name) as file:
            shutil.copyfileobj(original, file)
    _write_json(folder / "config.json", config)


def _untie(config: dict[str, Any]) -> None:
    """The embedding stays float, so it can no longer share the head's tensor."""
    config["tie_word_embeddings"] = False
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = config["text_config"] | {"tie_word_embeddings": False}


def companions(source: Source) -> list[Path]:
    """The files that are copied to the output, such as the tokenizer's."""
    folder = source.folder
    paths = (
        {path for pattern in (*COMPANIONS, "LICENSE*") for path in folder.glob(pattern)} if folder else set()
    )
    return [path for path in paths if path.is_file() and not path.name.endswith(".index.json")]


def _write_weights(folder: Path, tensors: Mapping[str, LazyTensor], folds: str | None, job: Job) -> None:
    shards: list[dict[str, LazyTensor]] = [{}]
    size = 0
    for name in sorted(tensors):
        if shards[-1] and size + byte_count(tensors[name]) > SHARD_BYTES:
            shards.append({})
            size = 0
        shards[-1][name] = tensors[name]
        size += byte_count(tensors[name])

    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = WEIGHTS if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        job.progress(f"Writing {name}")
        with atomic_write(folder / name) as file:
            write_safetensors(file, shard, **{FOLDS: folds} if folds and number == 1 else {})
        weight_map |= dict.fromkeys(shard, name)
    if len(shards) > 1:
        total = sum(map(byte_count, tensors.values()))
        _write_json(folder / WEIGHTS_INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})


def _write_json(path: Path, contents: Mapping[str, Any]) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(contents, indent=2, sort_keys=True).encode() + b"\n")


def _quantization_config(source: Source, finished: Sequence[Finished]) -> dict[str, Any]:
    layers = [each.layer for each in finished]
    model, embedding = source.model, source.tied_embedding(layers)
    body: dict[Precision, list[Finished]] = {}
    # The first precision is for every layer that is not named, so experts must have it.
    for each in sorted(finished, key=lambda each: (not each.layer.family, each.precision.time)):
        if not each.layer.is_apart and not _has_own_group(each.layer):
            body.setdefault(each.precision, []).append(each)
    tied = [_pattern(model, [embedding])] if embedding else []
    groups = [_group(each, [each.layer.name, *tied]) for each in finished if each.layer.is_head]
    if tables := [each for each in finished if each.layer.is_table]:
        groups.append(_group(tables[0], [_pattern(model, [each.layer.name for each in tables])]))
    if body:
        (usual, *_), *raised = body.values()
        groups += [_group(each[0], [_pattern(model, [x.layer.name for x in each])]) for each in raised]
        # transformers gives experts that have no group of their own the first one.
        target = "Conv1D" if usual.layer.transposed else "Linear"
        groups.insert(0 if source.mixtures else len(groups), _group(usual, [target]))
    if expert := next((each for each in finished if _has_own_group(each.layer)), None):
        groups.append(_group(expert, [_EXPERTS]))
    quantized = {layer.name for layer in layers}
    left_in_float = [
        name
        for name, module in model.named_modules(remove_duplicate=False)
        if (isinstance(module, nn.Linear) or is_transposed_linear(module)) and name not in quantized
    ]
    formats = {group["format"] for group in groups}
    config = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": spellings(model, left_in_float),
    }
    if must_expand(source, layers):
        config["dequantize"] = True
    return config


def _pattern(model: nn.Module, names: Sequence[str]) -> str:
    """One target for all spellings, since transformers warns of a target that matches nothing."""
    return f"re:({'|'.join(map(re.escape, spellings(model, names)))})$"


def _group(finished: Finished, targets: list[str]) -> dict[str, Any]:
    layer, format = finished.layer, finished.layer.format
    inputs = _input_arguments(finished.inputs) if finished.inputs else None
    weights: dict[str, Any] = {
        "type": "float" if format.storage == "fp8" else "int",
        "num_bits": format.bits,
        "symmetric": format.symmetric,
        "dynamic": False,
        "strategy": "channel",
    }
    if format.group_size and layer.transposed:
        weights |= {"strategy": "block", "block_structure": [format.group_size, 1]}
    elif format.group_size:
        weights |= {"strategy": "group", "group_size": format.group_size}
    kind = (
        "pack" if _is_packed(layer) else "float" if format.storage == "fp8" else "int" if inputs else "naive"
    )
    name = f"{kind}-quantized"
    return {"targets": targets, "format": name, "weights": weights, "input_activations": inputs}


def _input_arguments(inputs: InputQuantizer) -> dict[str, Any]:
    is_dynamic = inputs.scale is None
    return {
        "type": "float" if inputs.storage == "fp8" else "int",
        "num_bits": inputs.bits,
        "symmetric": inputs.symmetric if is_dynamic else inputs.storage == "fp8",
        "dynamic": is_dynamic,
        "strategy": "token" if is_dynamic else "tensor",
    }
