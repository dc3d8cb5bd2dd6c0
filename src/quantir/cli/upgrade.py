"""Rewrite a .quantir file of an earlier format in the current one.

None of its code is loaded or changed, so this works for any target. The new file appears whole or not at all.

examples:
  quantir upgrade model.quantir
  quantir upgrade old.quantir -o new.quantir
"""

from __future__ import annotations

import argparse

from quantir.cli import paths
from quantir.runtime import archive
from quantir.tables import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=str, help="a saved model")  # As text, since it may be replaced.
    paths.add_output(parser, help="where to write (default: over the file)")


def run(arguments: argparse.Namespace) -> None:
    saved = archive.read(arguments.file)
    if arguments.output:
        paths.check_file(arguments.output)
        paths.check_not_a_model(arguments.output)
    elif saved.version == archive.VERSION:
        print(printable(f"{arguments.file} has the current format version, {archive.VERSION}."))
        return
    output = arguments.output or arguments.file
    archive.write(output, saved.program, saved.signature)
    print(printable(f"Wrote {output} in format version {archive.VERSION}, from version {saved.version}."))
