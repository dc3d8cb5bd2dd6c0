"""Compile a model to a .quantir file, or print the IR of a stage, the scheduled loops or the assembly.

Without example inputs, symbolic dimensions stay dynamic. With them, the model is compiled for their shapes.

examples:
  quantir compile model.onnx -o model.quantir --report
  quantir compile model.pt2 --input x.npy --target x86-64-v3
  quantir compile model.onnx --target x86-64-v3,x86-64-v4-vnni
  quantir compile model.onnx --set-dim input:0=batch --set-dim sequence=128
  quantir compile timm/resnet18.a1_in1k
  quantir compile model.onnx --emit tosa -o model.mlir
  quantir compile model.onnx --emit optimized | quantir-opt --cse | quantir compile - -o model.quantir
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

import quantir
from quantir import extras
from quantir.api.choices import STAGES
from quantir.api.sources import find_model
from quantir.cli import models, paths
from quantir.cli.arrays import INPUT_HELP, Arrays, add_input_option, read_inputs
from quantir.cli.output import Progress, add_json_option, print_json
from quantir.errors import UsageError
from quantir.files import atomic_write
from quantir.runtime.backends import find_backend


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help=models.SOURCE_HELP)
    paths.add_output(
        parser,
        help="where to write (default: the model's name with .quantir, here; with --emit, standard output)",
    )
    add_input_option(parser, f"an example input, which may be repeated: {INPUT_HELP}")
    parser.add_argument(
        "--emit",
        type=str,
        metavar="FORM",
        help=f"write the IR of a stage ({', '.join(STAGES)}), or the back end's assembly, loops or source",
    )
    parser.add_argument("--bytecode", action="store_true", help="write that IR as bytecode, as for a .mlirbc")
    parser.add_argument("--locations", action="store_true", help="keep the layers' names in IR that is text")
    parser.add_argument(
        "--elide-weights", action="store_true", help="leave the weights out, as on a terminal"
    )
    parser.add_argument("--report", action="store_true", help="show how each matmul and convolution runs")
    add_json_option(parser)
    models.add_compile_options(parser)


def run(arguments: argparse.Namespace) -> None:
    examples = read_inputs(arguments.input)
    backend, is_piped = find_backend(arguments.backend or "cpu"), models.is_piped(arguments.model)
    if arguments.emit and arguments.emit not in (*STAGES, *backend.emitters):
        raise UsageError(
            f"--emit is {arguments.emit!r}. The {backend.name} back end prints "
            f"{', '.join((*backend.emitters, *STAGES))}."
        )
    if not is_piped:
        find_model(arguments.model)  # A fault of the model is reported before one of the output.
    if arguments.emit and str(arguments.output) == paths.STANDARD_STREAM:
        arguments.output = None
    if not arguments.output and not arguments.emit:
        arguments.output = Path(f"{'stdin' if is_piped else arguments.model.absolute().stem}.quantir")
    if (
        arguments.bytecode or arguments.locations or arguments.elide_weights
    ) and arguments.emit not in STAGES:
        raise UsageError("--bytecode, --locations and --elide-weights are for the IR that --emit writes.")
    arguments.bytecode |= arguments.emit in STAGES and Path(arguments.output or "").suffix == ".mlirbc"
    if arguments.bytecode and not arguments.output and sys.stdout.isatty():
        raise UsageError("Bytecode is not for a terminal. Give -o, or pipe it into another command.")
    if arguments.output:
        paths.check_file(arguments.output)
        paths.check_not_a_model(arguments.output)
    if arguments.emit:
        _emit(arguments, examples)
    else:
        _compile(arguments, examples)


def _compile(arguments: argparse.Namespace, examples: Arrays) -> None:
    output = arguments.output
    progress = Progress(arguments.quiet)
    compiled = models.compile_model(arguments, examples, progress)
    compiled.save(output)
    if arguments.json:
        print_json(
            models.describe(output, compiled.program, compiled.signature) | {"seconds": progress.seconds}
        )
        return
    report = compiled.report()
    if arguments.report:
        print(report, end="\n\n")
    print(
        f"Wrote {output} ({output.stat().st_size / 1e6:.2f} MB) for {models.name_levels(compiled.program)} "
        f"in {progress.seconds:.1f} s. Matmuls and convolutions on integer kernels: "
        f"{sum(contraction.integer for contraction in report)} of {len(report)}."
    )


def _emit(arguments: argparse.Namespace, examples: Arrays) -> None:
    if arguments.json or arguments.report:
        raise UsageError("--emit writes code, so it cannot be combined with --json or --report.")
    Progress(arguments.quiet)(f"lowering to {arguments.emit}")
    model, options = models.read_if_piped(arguments.model), models.compile_options(arguments)
    if arguments.emit in STAGES:
        del options["target"], options["threads"]
        data = _written(quantir.lower(model, *examples, to=arguments.emit, **options), arguments)
    else:
        data = (
            extras.require("quantir.api.lowering")
            .emit(model, *examples, form=arguments.emit, **options)
            .encode()
        )
    if arguments.output:
        with atomic_write(arguments.output) as file:
            file.write(data)
    else:
        sys.stdout.buffer.write(data if arguments.bytecode else data.rstrip() + b"\n")


def _written(module: Any, arguments: argparse.Namespace) -> bytes:
    """Only TOSA's generic form is the same in every version of MLIR. A terminal is spared the weights."""
    if arguments.bytecode:
        return bytes(extras.require("quantir.frontend.mlir.reading").bytecode(module))
    is_read = not arguments.output and sys.stdout.isatty()
    elided = (
        {"large_resource_limit": 0, "large_elements_limit": 1024}
        if is_read or arguments.elide_weights
        else {}
    )
    is_generic = arguments.emit == "tosa" and not elided
    text: bytes = module.operation.get_asm(
        binary=True, enable_debug_info=arguments.locations, print_generic_op_form=is_generic, **elided
    )
    return text
