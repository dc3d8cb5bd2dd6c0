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
from quantir.runtime.backends import BACKENDS
from quantir.runtime.interface import describe_range
from quantir.tables import format_table, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="a model saved by `quantir compile` or `Compiled.save`")
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> None:
    saved = archive.read(arguments.file)
    program, signature = saved.program, saved.signature
    backend = BACKENDS.get(program.backend)
    program = backend.best_here(program) if backend else program
    runs_here, target = None, f"{program.backend}, {program.target}"
    if backend and backend.why_not_here:
        problem = backend.why_not_here(program)
        runs_here, target = problem is None, f"{target}, which {problem or 'runs here'}"
    if arguments.json:
        facts = {"format_version": saved.version, "producer": saved.producer, "runs_here": runs_here}
        print_json(models.describe(arguments.file, program, signature) | facts)
        return

    lines = {
        "format": f"version {saved.version}, written by Quantir {saved.producer}",
        "target": target,
        **({"levels": models.name_levels(program)} if program.alternatives else {}),
        "code": f"{len(program.code):,} bytes",
        "weights": f"{program.weights.size:,} bytes",
    }
    for symbol, limits in signature.ranges.items():
        lines[f"size {symbol}"] = describe_range(*limits)
    for label, text in lines.items():
        print(printable(f"{label + ':':9} {text}"))
    groups = {"input": signature.given, "buffer": signature.kept, "output": signature.returned}
    tensors = [(role, spec.name, spec) for role, specs in groups.items() for spec in specs]
    print("", format_table(("tensor", "name", "type"), tensors), "", Report(program.contractions), sep="\n")
