"""`quantir.compare`: opens the two models, reads the inputs, and has them measured."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from quantir import extras
from quantir.accuracy.measure import measure
from quantir.accuracy.pair import Pair
from quantir.accuracy.pytorch.pair import TorchPair
from quantir.accuracy.report import AccuracyReport
from quantir.api.model_files import is_onnx, paths_among
from quantir.errors import UsageError
from quantir.frontend.checkpoint_files import locate
from quantir.frontend.huggingface import load_checkpoint
from quantir.frontend.torch import export_model
from quantir.quantizer.calibration import Batch, CalibrationData

DEFAULT_SAMPLES = 8
DEFAULT_SEQUENCE_LENGTH = 128


@dataclass(frozen=True)
class _Models:
    """Two open models, and what they say about the inputs that they take."""

    pair: Callable[[Batch], Pair]
    batch_size: int = 1
    example: Batch | None = None
    checkpoints: tuple[Path, ...] = ()
    longest_text: int | None = None


def _open_onnx(*sources: Any) -> _Models:
    exact, quantized = map(extras.require("quantir.accuracy.onnx.graph").load_model, sources)
    batch_size, _ = extras.require("quantir.frontend.onnx.graphs").fixed_sizes(exact.graph)
    pair = functools.partial(extras.require("quantir.accuracy.onnx.pair").OnnxPair, exact, quantized)
    return _Models(pair, batch_size=batch_size or 1)


def _open_torch(*sources: Any) -> _Models:
    models: list[Any] = []
    folders: list[Path] = []
    for source in sources:
        if isinstance(source, torch.nn.Module | torch.export.ExportedProgram):
            models.append(source)
        elif not isinstance(source, str | os.PathLike):
            raise UsageError(
                f"Expected a PyTorch or ONNX model, or the path of one, not {type(source).__name__}."
            )
        elif Path(source).suffix.lower() == ".pt2":
            models.append(export_model(source))
        else:
            models.append(load_checkpoint(source))
            folders.append(locate(source))
    inputs = [each.example_inputs for each in models if isinstance(each, torch.export.ExportedProgram)]
    example = next((Batch(*each) for each in reversed(inputs) if each), None)
    first = example and next(filter(torch.is_tensor, (*example.args, *example.kwargs.values())), None)
    return _Models(
        functools.partial(TorchPair, *models),
        batch_size=len(first) if torch.is_tensor(first) and first.dim() else 1,
        example=example,
        checkpoints=tuple(folders),
        longest_text=getattr(getattr(models[0], "config", None), "max_position_embeddings", None),
    )


def compare(
    float_model: Any,
    quantized_model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    data: Any = None,
    samples: int = DEFAULT_SAMPLES,
    sequence_length: int = DEFAULT_SEQUENCE_LENGTH,
    tokenizer: Any = None,
    sensitivity: bool = True,
    check_compiled: bool = True,
    progress: Callable[[str], None] | None = None,
) -> AccuracyReport:
    """Measure each quantized layer against the float model, and rank those to leave in higher precision.

    Both models are PyTorch's (modules, exported programs, `.pt2` files, or Hugging Face names or folders), or
    both are ONNX. Neither is changed. The inputs are one call's `args` and `kwargs`, or up to `samples`
    samples of `data`, which takes the forms of the quantizer's calibration data. An exported program's own
    example will do.

    `sensitivity` costs a run of the float model for each layer and batch; without it, layers are ranked by
    their local error. `check_compiled` compiles each layer and checks it on the first batch.
    """
    if is_onnx(float_model) != is_onnx(quantized_model):
        raise UsageError("One model is ONNX and the other is not. Compare a model with the one made from it.")
    arguments = Batch(tuple(args) if isinstance(args, tuple | list) else (args,), dict(kwargs or {}))
    has_arguments = bool(arguments.args or arguments.kwargs)
    if has_arguments and data is not None:
        raise UsageError("Give either the arguments of one call, or `data`.")
    reader = CalibrationData(data, samples, sequence_length, tokenizer)

    models = (_open_onnx if is_onnx(float_model) else _open_torch)(float_model, quantized_model)
    if data is not None:
        reader = replace(reader, samples=max(samples, models.batch_size))
        batches = reader.batches(
            next(iter(models.checkpoints), None), longest=models.longest_text, batch_size=models.batch_size
        )
    elif has_arguments:
        batches = [arguments]
    elif models.example:
        batches = [models.example]
    else:
        raise UsageError(
            "The models need inputs to be compared on: real ones, as made-up values clip differently."
        )
    sources = paths_among(float_model, quantized_model, *models.checkpoints, *reader.paths())
    pair = models.pair(batches[0])
    report = measure(pair, batches, sensitivity, check_compiled, progress or (lambda _: None))
    return replace(report, sources=sources)
