"""Check a .quantir file and describe its target, inputs, outputs, matmuls and convolutions.

None of the file's code is loaded or run, so this works for any target.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from quantir.api.report import Report
from quantir.cli import models
from quantir.cli.output import add_json_option, print_json
from quantir.runtime import archive
from quantir.runtime.cpu import why_not_here
from quantir.runtime.program import Program
from quantir.tables import format_table, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="a model saved by `quantir compile` or `Compiled.save`")
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> None:
    saved = archive.read(arguments.file)
    program, signature = saved.program, saved.signature
    if arguments.json:
        runs_here = why_not_here(program) is None if program.backend == "cpu" else None
        facts = {"format_version": saved.version, "producer": saved.producer, "runs_here": runs_here}
        print_json(models.describe(arguments.file, program, signature) | facts)
        return

    lines = {
        "format": f"version {saved.version}, written by Quantir {saved.producer}",
        "target": _describe_target(program),
        "code": f"{len(program.code):,} bytes",
        "weights": f"{program.weights.size:,} bytes",
    }
    for symbol, (low, high) in signature.ranges.items():
        lines[f"size {symbol}"] = f"at least {low}" if high is None else f"from {low} to {high}"
    for label, text in lines.items():
        print(printable(f"{label + ':':9} {text}"))
    groups = {"input": signature.inputs, "output": signature.outputs}
    tensors = [(role, spec.name, spec) for role, specs in groups.items() for spec in specs]
    print("", format_table(("tensor", "name", "type"), tensors), "", Report(program.contractions), sep="\n")


def _describe_target(program: Program) -> str:
    target = f"{program.backend}, {program.target}"
    return f"{target}, which {why_not_here(program) or 'runs here'}" if program.backend == "cpu" else target
