"""Turn a .quantir file into a C library that needs only libc, libm and pthreads.

It writes NAME.h, libNAME.a, libNAME.so, NAME.weights and example.c. It needs a C compiler.

examples:
  quantir export model.quantir -o build --name resnet
  quantir export model.quantir -o build --name resnet --cc aarch64-linux-gnu-gcc
"""

from __future__ import annotations

import argparse
from pathlib import Path

from quantir.c_library import export
from quantir.tables import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="a model saved by `quantir compile` or `Compiled.save`")
    # The folder is only added to, so it may be the one that holds the model. Each file is checked by itself.
    parser.add_argument(
        "-o", "--output", type=str, default=".", metavar="DIR", help="the folder (default: here)"
    )
    parser.add_argument(
        "--name", type=str, default="model", help="of the files and functions (default: model)"
    )
    parser.add_argument(
        "--cc",
        type=str,
        metavar="COMMAND",
        help="the C compiler, with any flags (default: $CC, or else one for the model's architecture)",
    )


def run(arguments: argparse.Namespace) -> None:
    paths = export(arguments.file, arguments.output, arguments.name, cc=arguments.cc)
    print(printable(f"Wrote {', '.join(path.name for path in paths)} in {paths[0].parent}."))
