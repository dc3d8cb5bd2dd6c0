"""Quantize a float model to a standard format, in memory that does not grow with its depth if asked."""

import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from quantir.api.model_files import is_onnx
from quantir.errors import UsageError
from quantir.extras import require
from quantir.quantizer.calibration import CalibrationData
from quantir.quantizer.job import Progress
from quantir.quantizer.recipe import Recipe
from quantir.quantizer.request import Request
from quantir.quantizer.search import Target
from quantir.quantizer.summary import Summary
from quantir.tables import printable

__all__ = ["Summary", "quantize"]


def quantize(
    source: Any,
    scheme: str = "int8",
    *,
    output: str | os.PathLike[str] | None = None,
    calibration: Any = None,
    layerwise: bool = False,
    exclude: str | Iterable[str] = (),
    group_size: int = 32,
    symmetric: bool = True,
    head: str = "float",
    samples: int | None = None,
    sequence_length: int = 512,
    tokenizer: Any = None,
    block_bytes: int = 64 << 20,
    overwrite: bool = False,
    progress: Progress | None = None,
    embeddings: str = "float",
    method: str = "fitted",
    min_snr: float | None = None,
    metric: Callable[[Any], float] | None = None,
    min_metric: float | None = None,
    max_bytes: int | None = None,
    validation: Any = None,
    report: Callable[[Summary], object] | None = None,
) -> Any:
    """Quantize a model's linear layers and convolutions. The source is left unchanged.

    Args:
        source: An `nn.Module`, a Hugging Face model's name or folder, an ONNX file or an `onnx.ModelProto`.
        scheme: "int8" or "fp8" for weights and calibrated activations; "int8-dynamic" for activation scales
            chosen at run time; "int4" for weights alone. The last two need no data, but gain from it.
        output: Where to write a compressed-tensors folder or a .gguf file, or for ONNX a Q/DQ model.
        calibration: A text, JSON Lines, .npy or .npz file; an array, or a dict of them, with samples on the
            first axis; or an iterable of strings, or of batches (a tensor, a tuple or a dict of arguments).
        layerwise: Calibrate with one block's weights in memory at a time. The result has the same bits.
        exclude: Names of layers, or of their parents, to leave in float. Wildcards work.
        group_size: How many int4 weights share a scale.
        symmetric: If False, each group of int4 weights also has a zero point.
        head: How to store the output layer of a transformers language model: "float", "int8" or "int4".
        samples: The most calibration samples to use; by default 128 sequences of text, or all else.
        sequence_length: How many tokens of text make a sample.
        tokenizer: A tokenizer, or its name or folder, if the model has none with it.
        block_bytes: The most float32 weights in one block of an ONNX graph, unless one node has more.
        overwrite: Replace an earlier output.
        progress: Called with a line of text at each step; `print` will do.
        embeddings: How to store large embedding tables that are not tied to a head: "float" or "int8".
        method: "fitted" smooths channels, chooses ranges by their error and compensates for rounding.
            "minmax" takes the extremes that calibration saw, and for int4 is plain GPTQ.
        min_snr: Raise layers' precisions until every output is this many dB above its error.
        metric: Takes a quantized model, and returns a score that is better the higher it is.
        min_metric: Raise layers' precisions until `metric` gives at least this.
        max_bytes: The size that the output may have. Alone, it asks for the most accurate model that fits.
        validation: Data to judge the result on, in the forms of `calibration`. By default a part of that.
        report: Called with a `Summary` of the precisions and the error. Without it, the summary's text goes
            to `progress`, or for want of that, if there is data, to standard error.

    Returns:
        The path of the output if one was given, and otherwise the quantized module or `ModelProto`.
        `quantir.compile` takes all three.
    """
    patterns = (exclude,) if isinstance(exclude, str) else tuple(exclude)

    def data(given: Any) -> CalibrationData | None:
        return None if given is None else CalibrationData(given, samples, sequence_length, tokenizer)

    def tell(summary: Summary) -> None:
        for line in str(summary).splitlines():
            if progress:
                progress(line)
            elif summary.batches:
                print(printable(line), file=sys.stderr)

    target, calibrated = Target(min_snr, metric, min_metric, max_bytes), calibration is not None
    request = Request(
        Recipe(scheme, calibrated, patterns, group_size, symmetric, head, method, embeddings, bool(target)),
        data(calibration),
        data(validation),
        target,
        None if output is None else Path(os.path.abspath(output)),
        layerwise,
        block_bytes,
        overwrite,
        progress or (lambda _message: None),
        report or tell,
    )
    with torch.no_grad():
        if is_onnx(source):
            return require("quantir.quantizer.onnx").quantize_onnx(source, request)
        if isinstance(source, torch.nn.Module | str | os.PathLike):
            return require("quantir.quantizer.pytorch").quantize_pytorch(source, request)
    raise UsageError(
        f"A {type(source).__name__} cannot be quantized. Pass an nn.Module, a Hugging Face model's name or "
        "folder, or an ONNX model."
    )
