"""Compile a model to a .quantir file, or print the IR of a stage, the scheduled loops or the assembly.

Without example inputs, symbolic dimensions stay dynamic. With them, the model is compiled for their shapes.

examples:
  quantir compile model.onnx -o model.quantir --report
  quantir compile model.pt2 --input x.npy --target x86-64-v3
  quantir compile model.onnx --set-dim input:0=batch --set-dim sequence=128
  quantir compile timm/resnet18.a1_in1k
  quantir compile model.onnx --emit optimized
"""

from __future__ import annotations

import argparse
from pathlib import Path

import quantir
from quantir import extras
from quantir.api.choices import STAGES
from quantir.api.sources import find_model
from quantir.cli import models, paths
from quantir.cli.arrays import INPUT_HELP, Arrays, add_input_option, read_inputs
from quantir.cli.output import Progress, add_json_option, print_json
from quantir.errors import UsageError
from quantir.files import atomic_write
from quantir.runtime.backends import BACKENDS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help=models.SOURCE_HELP)
    paths.add_output(
        parser,
        help="where to write (default: the model's name with .quantir, here; with --emit, standard output)",
    )
    add_input_option(parser, f"an example input, which may be repeated: {INPUT_HELP}")
    parser.add_argument(
        "--emit",
        choices=(*STAGES, *{form: None for backend in BACKENDS.values() for form in backend.emitters}),
        help="write this as text; IR has its weights in a file, and leaves them out on standard output",
    )
    parser.add_argument("--report", action="store_true", help="show how each matmul and convolution runs")
    add_json_option(parser)
    models.add_compile_options(parser)


def run(arguments: argparse.Namespace) -> None:
    examples = read_inputs(arguments.input)
    find_model(arguments.model)  # A fault of the model is reported before one of the output.
    if not arguments.output and not arguments.emit:
        arguments.output = Path(f"{arguments.model.absolute().stem}.quantir")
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
        f"Wrote {output} ({output.stat().st_size / 1e6:.2f} MB) for {compiled.program.target} in "
        f"{progress.seconds:.1f} s. Matmuls and convolutions on integer kernels: "
        f"{sum(contraction.integer for contraction in report)} of {len(report)}."
    )


def _emit(arguments: argparse.Namespace, examples: Arrays) -> None:
    if arguments.json or arguments.report:
        raise UsageError("--emit writes code, so it cannot be combined with --json or --report.")
    Progress(arguments.quiet)(f"lowering to {arguments.emit}")
    if arguments.emit not in STAGES:
        emit = extras.require("quantir.api.lowering").emit
        text = emit(arguments.model, *examples, form=arguments.emit, **models.compile_options(arguments))
    else:
        module = quantir.lower(
            arguments.model,
            *examples,
            to=arguments.emit,
            dims=dict(arguments.dims),
            precompute_scales=arguments.precompute_scales,
        )
        text = str(module) if arguments.output else module.operation.get_asm(large_resource_limit=0)
    if arguments.output:
        with atomic_write(arguments.output) as file:
            file.write(text.encode())
    else:
        print(text.rstrip())
