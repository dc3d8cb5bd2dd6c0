"""Quantize a float model.

A Hugging Face model becomes a compressed-tensors folder that transformers loads, or a GGUF file that
llama.cpp loads. An ONNX file becomes a Q/DQ model that ONNX Runtime loads. Quantir compiles all three.
If a run is stopped, the same command resumes it.

schemes:
  int8          8-bit weights and activations; needs --calibration
  int8-dynamic  8-bit weights, and activation scales chosen at run time
  int4          4-bit weights in groups: rounded to nearest, or fitted with --calibration
  fp8           e4m3 weights and activations; needs --calibration

examples:
  quantir quantize HuggingFaceTB/SmolLM2-135M-Instruct -o smol --scheme int4 --layerwise
  quantir quantize resnet.onnx -o resnet-int8.onnx --scheme int8 --calibration images.npy
  quantir quantize bert.onnx -o bert-int8.onnx --scheme int8 --calibration text.txt --min-snr 30
"""

import argparse
import math
from pathlib import Path
from typing import Any

import quantir
from quantir.cli.output import Progress, add_json_option, keywords_for, print_json
from quantir.cli.paths import add_output
from quantir.tables import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a Hugging Face model's name or folder, or an .onnx file")
    add_output(
        parser, type=str, required=True, metavar="OUT", help="the folder, .gguf file or .onnx file to write"
    )
    add("--scheme", required=True, choices=["int8", "int8-dynamic", "int4", "fp8"])
    add("--layerwise", action="store_true", help="hold one block's weights at a time; the result is the same")
    add(
        "--exclude",
        type=str,
        action="append",
        metavar="NAME",
        help="leave in float; takes wildcards, and repeats",
    )
    add("--overwrite", action="store_true", help="replace an earlier output")
    add("-q", "--quiet", action="store_true", help="print no progress")
    add_json_option(parser)

    add = parser.add_argument_group("weights").add_argument
    add("--group-size", type=int, metavar="N", help="how many int4 weights share a scale (default: 32)")
    add("--asymmetric", dest="symmetric", action="store_false", help="give each int4 group a zero point")
    add("--head", choices=["float", "int8", "int4"], help="a language model's output layer (default: float)")
    add("--embeddings", choices=["float", "int8"], help="large embedding tables (default: float)")

    add = parser.add_argument_group("calibration").add_argument
    add("--calibration", metavar="FILE", help="text (.txt, .jsonl) or arrays of samples (.npy, .npz)")
    add("--validation", metavar="FILE", help="data to measure the error on (default: part of --calibration)")
    add(
        "--method",
        choices=["fitted", "minmax"],
        help="minmax takes ranges as they were seen (default: fitted)",
    )
    add("--samples", type=int, metavar="N", help="the most samples to use (default: 128 of text, all arrays)")
    add("--sequence-length", type=int, metavar="N", help="tokens in a sample of text (default: 512)")
    add("--tokenizer", metavar="NAME", help="a tokenizer's name or folder (default: the one with the model)")
    add(
        "--block-bytes", type=int, metavar="N", help="weights in one block of an ONNX graph (default: 64 MiB)"
    )

    add = parser.add_argument_group("targets, met by choosing each layer's precision").add_argument
    add("--min-snr", type=float, metavar="DB", help="the least signal-to-noise ratio against the float model")
    add("--max-bytes", type=int, metavar="N", help="the size that the output may have")


def run(arguments: argparse.Namespace) -> None:
    progress = Progress(arguments.quiet)
    summaries: list[Any] = []
    options = keywords_for(quantir.quantize, arguments)
    output: Path = quantir.quantize(**options, progress=progress, report=summaries.append)
    (summary,) = summaries

    files = list(output.iterdir()) if output.is_dir() else [output, output.with_name(f"{output.name}.data")]
    size = sum(file.stat().st_size for file in files if file.exists())
    if arguments.json:
        written = {
            "output": str(output),
            "scheme": arguments.scheme,
            "bytes": size,
            "seconds": progress.seconds,
        }
        snr = summary.snr if summary.snr is not None and math.isfinite(summary.snr) else None
        print_json(written | {"snr": snr, "held_out": summary.is_held_out, "precisions": summary.precisions})
    else:
        for line in str(summary).splitlines() if summary.batches else ():
            print(printable(line))
        print(f"Wrote {arguments.output}: {arguments.scheme}, {size / 1e6:.1f} MB")
