"""Quantize an `nn.Module` or a Hugging Face checkpoint."""

import functools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from quantir.arithmetic import Array
from quantir.errors import UsageError
from quantir.extras import require
from quantir.frontend.huggingface import load_checkpoint
from quantir.frontend.huggingface.experts import unstack_experts
from quantir.frontend.huggingface.tensors import byte_count
from quantir.quantizer.assembly import Assembly
from quantir.quantizer.calibration import Batch, Samples
from quantir.quantizer.channels import Readers
from quantir.quantizer.engine import quantize_feeds
from quantir.quantizer.job import Job
from quantir.quantizer.judging import settle
from quantir.quantizer.layers import Feed, Layer, group_into_feeds
from quantir.quantizer.precisions import Precision, ladder
from quantir.quantizer.pytorch import checkpoint, interchange, simulation
from quantir.quantizer.pytorch.edits import smoothing_of
from quantir.quantizer.pytorch.layerwise import calibrate_layerwise
from quantir.quantizer.pytorch.module import build_module
from quantir.quantizer.pytorch.running import Runner, calibrate_whole
from quantir.quantizer.pytorch.sequential import calibrate_sequentially
from quantir.quantizer.pytorch.source import Source, find_layers, from_checkpoint, from_module
from quantir.quantizer.pytorch.tracing import trace_channels
from quantir.quantizer.request import Request

# For config.json, and the header of each tensor that is not a layer's.
_BYTES_FOR_A_FOLDER, _BYTES_FOR_A_TENSOR = 4096, 192


def quantize_pytorch(model: nn.Module | str | os.PathLike[str], request: Request) -> nn.Module | Path:
    module, output = model if isinstance(model, nn.Module) else None, request.output
    if output and output.suffix.lower() == ".onnx":
        raise UsageError(
            "A PyTorch model is written as a folder. For ONNX, export it and quantize that file."
        )
    source = from_module(model) if isinstance(model, nn.Module) else from_checkpoint(model)
    if output:
        _check_output(source, request, output)
    # Without an output, a checkpoint still passes through one, since that is how its module is built.
    for_checkpoint = output is not None or module is None
    if for_checkpoint and source.config:
        unstack_experts(source.model, source.tensors)
    layers = find_layers(source, request.recipe, for_checkpoint)
    if for_checkpoint:
        interchange.check_head(source, layers)
    longest = getattr(getattr(source.model, "config", None), "max_position_embeddings", None)
    samples = request.samples(source.folder, longest)
    rungs = ladder(request.recipe, has_int16=not for_checkpoint)
    if request.target and for_checkpoint and interchange.must_expand(source, layers):
        rungs = rungs[:1]  # transformers would take every layer to be of the first kind.

    if module is not None or source.folder is None:
        opened = request.job([str(model), source.config], source.tensors.values(), samples)
    else:
        opened = request.job([source.config, *sorted(source.folder.glob("*.safetensors"))], (), samples)
    with opened as job:
        runner = Runner(source, request.layerwise) if samples.judged else None
        feeds = _quantize(runner, layers, samples, request, job)
        candidate = _Candidate(module, source, runner, feeds, rungs, for_checkpoint, job)
        assembly = settle(candidate, feeds, samples, request, job)
        if runner:
            runner.unload()
        if output is None:
            return candidate.build(assembly)
        with job.staging() as staging:
            folder, file = staging / "new", staging / "gguf"
            checkpoint.write_checkpoint(source, assembly, job, folder)
            if _is_gguf(output):
                job.progress(f"Writing {output.name}")
                require("quantir.quantizer.gguf").write_gguf(folder, file)
            checkpoint.publish(file if _is_gguf(output) else folder, output)
    if not _is_gguf(output):
        interchange.warn_if_unreadable(output, has_experts=bool(source.mixtures))
    return output


def _is_gguf(output: Path) -> bool:
    return output.suffix.lower() == ".gguf"


def _check_output(source: Source, request: Request, output: Path) -> None:
    request.check_output(output, [source.folder] if source.folder else [])
    if source.folder and output.resolve().is_relative_to(source.folder.resolve()):
        raise UsageError(f"{output} is inside the source's folder, which is left untouched. Choose another.")
    if not _is_gguf(output):
        checkpoint.check_replaceable(output)
    elif output.is_dir():
        raise UsageError(f"{output} is a folder, and a GGUF model is one file. Choose another output.")
    elif request.target.max_bytes is not None:
        raise UsageError("A size budget is for a checkpoint's folder, and not for GGUF. Use `min_snr`.")
    else:
        require("quantir.quantizer.gguf").check_gguf(source.config, source.folder, request.recipe)


def _quantize(
    runner: Runner | None, layers: list[Layer], samples: Samples, request: Request, job: Job
) -> list[Feed]:
    recipe, batches = request.recipe, samples.fitted
    readers, shared = list[Readers](), set[str]()
    if runner and batches:
        readers, shared = trace_channels(runner, [each for each in layers if not each.is_apart], batches[0])
    layers = [replace(each, is_shared=each.name in shared) for each in layers]
    # A file of a PyTorch model has no place for an op that its architecture lacks.
    feeds = group_into_feeds(layers, readers, smoothable=request.output is None, per_token=True)
    calibrate = calibrate_layerwise if request.layerwise else calibrate_whole
    if recipe.is_sequential:
        calibrate = functools.partial(calibrate_sequentially, must=request.layerwise)
    if not layers[0].name:  # A model that is one layer has no blocks.
        calibrate = calibrate_whole
    observed = [feed for feed in feeds if not feed.layers[0].is_apart]
    calibration = calibrate(runner, observed, batches, recipe, job) if runner and batches else ()
    return quantize_feeds(feeds, calibration, recipe, job)


@dataclass(frozen=True)
class _Candidate:
    """`module` is the user's, if they gave one. There is a `runner` if there is data."""

    module: nn.Module | None
    source: Source
    runner: Runner | None
    feeds: Sequence[Feed]
    rungs: tuple[Precision, ...]
    for_checkpoint: bool
    job: Job

    def outputs(self, assembly: Assembly, batches: Sequence[Batch]) -> Iterator[list[Array]]:
        assert self.runner
        return simulation.outputs(self.runner, assembly, batches)

    def build(self, assembly: Assembly) -> nn.Module:
        if self.module is not None and not self.for_checkpoint:
            return build_module(self.module, self.source, assembly)
        with self.job.staging() as staging:
            checkpoint.write_checkpoint(self.source, assembly, self.job, staging / "new")
            model = load_checkpoint(staging / "new", None if self.source.config else self.module)
        for finished in assembly.layers:
            if smoothing := smoothing_of(finished):
                model.get_submodule(finished.layer.name).smoothing = smoothing
        return model

    def other_bytes(self) -> int:
        layers = [layer for feed in self.feeds for layer in feed.layers]
        replaced = {
            f"{name}.weight" for name in (self.source.tied_embedding(layers), *(x.name for x in layers))
        }
        rest = {id(each): each for name, each in self.source.tensors.items() if name not in replaced}
        files = sum(path.stat().st_size for path in checkpoint.companions(self.source))
        return (
            sum(byte_count(each) + _BYTES_FOR_A_TENSOR for each in rest.values())
            + files
            + _BYTES_FOR_A_FOLDER
        )
