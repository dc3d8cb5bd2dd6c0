"""Quantize an `nn.Module` or a Hugging Face checkpoint."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

from torch import nn

from quantir.errors import UsageError
from quantir.frontend.huggingface import load_checkpoint
from quantir.frontend.huggingface.experts import unstack_experts
from quantir.quantizer.calibration import Batch
from quantir.quantizer.engine import Encoder, Layer, quantize_layers
from quantir.quantizer.job import Job
from quantir.quantizer.pytorch import checkpoint, interchange, module
from quantir.quantizer.pytorch.layerwise import calibrate_layerwise
from quantir.quantizer.pytorch.running import Runner, calibrate_whole
from quantir.quantizer.pytorch.source import Source, find_layers, from_checkpoint, from_module
from quantir.quantizer.request import Request


def quantize_pytorch(model: nn.Module | str | os.PathLike[str], request: Request) -> nn.Module | Path:
    if request.output is not None:
        source = _to_checkpoint(model, request, request.output)
        interchange.warn_if_unreadable(request.output, has_experts=bool(source.mixtures))
        return request.output
    if isinstance(model, nn.Module):
        return _to_module(model, request)
    with tempfile.TemporaryDirectory(prefix="quantir-") as folder:
        output = Path(folder, "model")
        _to_checkpoint(model, replace(request, output=output), output)
        return load_checkpoint(output)


def _to_module(model: nn.Module, request: Request) -> nn.Module:
    source = from_module(model)
    layers = find_layers(source, request.recipe, for_checkpoint=False)
    batches = _batches(source, request)
    with request.job((), (), batches) as job:
        layers = _quantize(source, layers, batches, request, lambda _layer, result: result, job)
        return module.build_module(model, source, layers, request.recipe, job)


def _to_checkpoint(model: nn.Module | str | os.PathLike[str], request: Request, output: Path) -> Source:
    if output.suffix.lower() == ".onnx":
        raise UsageError(
            "A PyTorch model is written as a folder. For ONNX, export it and quantize that file."
        )
    source = from_module(model) if isinstance(model, nn.Module) else from_checkpoint(model)
    request.check_output(output, [source.folder] if source.folder else [])
    if source.folder and output.resolve().is_relative_to(source.folder.resolve()):
        raise UsageError(f"{output} is inside the source's folder, which is left untouched. Choose another.")
    checkpoint.check_replaceable(output)
    if source.config:
        unstack_experts(source.model, source.tensors)
    layers = find_layers(source, request.recipe, for_checkpoint=True)
    interchange.check_head(source, layers)
    batches = _batches(source, request)

    if isinstance(model, nn.Module) or source.folder is None:
        opened = request.job([str(model), source.config], source.tensors.values(), batches)
    else:
        opened = request.job([source.config, *sorted(source.folder.glob("*.safetensors"))], (), batches)
    with opened as job:
        layers = _quantize(source, layers, batches, request, checkpoint.encode, job)
        checkpoint.write_checkpoint(source, layers, request.recipe, job, output)
    return source


def _batches(source: Source, request: Request) -> list[Batch]:
    if request.calibration is None:
        return []
    longest = getattr(getattr(source.model, "config", None), "max_position_embeddings", None)
    return request.calibration.batches(source.folder, longest=longest)


def _quantize(
    source: Source, layers: list[Layer], data: list[Batch], request: Request, encode: Encoder[Layer], job: Job
) -> list[Layer]:
    # A model that is one layer has no blocks.
    calibrate = calibrate_layerwise if request.layerwise and layers[0].name else calibrate_whole
    recipe, observed = request.recipe, [layer for layer in layers if not layer.is_head]
    calibration = calibrate(Runner(source), observed, data, recipe.uses_gptq, job) if data else ()
    return quantize_layers(layers, calibration, recipe, encode, job)
