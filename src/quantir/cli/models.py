"""What the subcommands that take a model have in common: its options, opening it and describing it."""

from __future__ import annotations

import argparse
import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import quantir
from quantir.api.compiled import Compiled
from quantir.api.model_files import MODEL_SUFFIXES
from quantir.cli.arrays import INPUT_HELP, Arrays, add_input_option
from quantir.cli.output import Progress
from quantir.cli.paths import STANDARD_STREAM
from quantir.errors import UsageError
from quantir.runtime import archive
from quantir.runtime.backends import BACKENDS
from quantir.runtime.program import Program
from quantir.runtime.signature import Signature, TensorSpec
from quantir.runtime.targets import TARGETS

SOURCE_HELP = (
    "a .pt2, an .onnx, a .tflite, an .mlir, a .gguf, a Paddle .pdmodel or .json, a folder that holds one "
    "model, the name of a Hugging Face checkpoint, or - for MLIR on standard input"
)


def read_if_piped(model: Path) -> Path | bytes:
    """A pipe can be read only once, and has no suffix, so it holds MLIR."""
    if str(model) == STANDARD_STREAM:
        if sys.stdin is None or sys.stdin.isatty():
            raise UsageError("The model - is MLIR on standard input, but nothing is piped into that.")
        return sys.stdin.buffer.read()
    return model.read_bytes() if is_piped(model) else model


def is_piped(model: Path) -> bool:
    return str(model) in (STANDARD_STREAM, "/dev/stdin") or model.is_fifo()


def _dimension(text: str) -> tuple[str, int | str]:
    key, _, value = text.rpartition("=")
    if not key or not value:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form input:0=batch or sequence=128")
    return key, int(value) if value.isdecimal() else value


def add_compile_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=int, metavar="N", help="threads for one call (default: all usable)")
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress")
    group = parser.add_argument_group("compiling")
    group.add_argument(
        "--backend", type=str, help=f"{', '.join(BACKENDS.built_in)}, or a plug-in's (default: cpu)"
    )
    group.add_argument(
        "--target",
        type=str,
        help=f"a CPU level ({', '.join(TARGETS)}, portable), several with commas between them, or a GPU "
        "architecture such as sm_80 (default: this machine's)",
    )
    group.add_argument(
        "--set-dim",
        dest="dims",
        type=_dimension,
        action="append",
        default=[],
        metavar="DIM=VALUE",
        help="make a dimension symbolic (input:0=batch) or fixed (sequence=128); may be repeated",
    )
    group.add_argument(
        "--no-precompute-scales",
        dest="precompute_scales",
        action="store_false",
        help="quantize weights on every call, where the model does, and not once",
    )
    group.add_argument(
        "--fixed-point", action="store_true", help="compute in integers throughout, as TOSA does"
    )
    group.add_argument("--no-cache", dest="cache", action="store_false", help="do not use the disk cache")


def add_model_and_inputs(parser: argparse.ArgumentParser) -> None:
    """The arguments of a command that runs a model, compiled or not, on input files."""
    parser.add_argument("model", type=Path, help=f"a .quantir file, or to compile first, {SOURCE_HELP}")
    parser.add_argument("inputs", nargs="*", default=[], metavar="INPUT", help=INPUT_HELP)
    add_input_option(parser, "another way to give an INPUT")


def compile_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords that decide what code is generated."""
    return {
        "backend": arguments.backend or "cpu",
        "dims": dict(arguments.dims),
        "target": arguments.target,
        "threads": arguments.threads,
        "precompute_scales": arguments.precompute_scales,
        "fixed_point": arguments.fixed_point,
    }


def compile_model(arguments: argparse.Namespace, examples: Arrays, progress: Progress) -> Compiled:
    options = compile_options(arguments)
    return quantir.compile(
        read_if_piped(arguments.model), *examples, **options, cache=arguments.cache, progress=progress
    )


def open_flat(arguments: argparse.Namespace, examples: Arrays) -> Compiled:
    """Load or compile `arguments.model`, so that it takes flat inputs and returns a tuple."""
    if is_piped(arguments.model) or not archive.is_archive(arguments.model):
        examples = ([], {}) if arguments.dims else examples
        compiled = compile_model(arguments, examples, Progress(arguments.quiet))
    elif any(
        (
            arguments.backend,
            arguments.target,
            arguments.dims,
            arguments.fixed_point,
            not arguments.precompute_scales,
        )
    ):
        raise UsageError(f"{arguments.model} is compiled already, so options for compiling cannot change it.")
    elif arguments.model.suffix.lower() in (*MODEL_SUFFIXES, ".mlir", ".mlirbc"):
        raise UsageError(
            f"{arguments.model} is named as a model to compile, but it is a saved model, which holds native "
            "code. If you trust it as a program, rename it to end in .quantir."
        )
    else:
        compiled = quantir.load(arguments.model)
    return Compiled(compiled.program, compiled.signature.flat(), arguments.threads)


def name_levels(program: Program) -> str:
    return ", ".join(level.target for level in program.levels)


def describe(path: Path, program: Program, signature: Signature) -> dict[str, Any]:
    """A saved model, as JSON data."""

    def tensors(specs: Sequence[TensorSpec]) -> list[dict[str, Any]]:
        return [dataclasses.asdict(spec) for spec in specs]

    return {
        "file": str(path),
        "backend": program.backend,
        "target": program.target,
        "levels": [level.target for level in program.levels],
        "features": program.features,
        "code_bytes": len(program.code),
        "weight_bytes": program.weights.size,
        "kernels": len(program.kernels),
        "inputs": tensors(signature.given),
        "outputs": tensors(signature.returned),
        "ranges": signature.ranges,
        "contractions": [dataclasses.asdict(contraction) for contraction in program.contractions],
    }
