"""Keeping a command's outputs off the files that it reads.

An argument declared with `action=Output` names a file to write. Any other that is a path or untyped text is
taken to name a source, with the files that belong to it; declare `type=str` for text that is never a path.
So a command that declares nothing cannot replace what its command line names.
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from quantir import files
from quantir.api.model_files import MODEL_SUFFIXES, with_parts
from quantir.errors import UsageError

STANDARD_STREAM = "-"


class Output(argparse.Action):
    """An argument that names a file or folder to write."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, value: Any, _: Any = None
    ) -> None:
        setattr(namespace, self.dest, value)


def add_output(parser: argparse.ArgumentParser, *flags: str, **options: Any) -> None:
    """Declare the option that names what a command writes. It is `-o FILE` unless `flags` say otherwise."""
    defaults: dict[str, Any] = {"type": Path, "metavar": "FILE"}
    parser.add_argument(*flags or ("-o", "--output"), action=Output, **defaults | options)


@contextmanager
def guarded(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> Iterator[None]:
    """Check the declared outputs before the block, and any other file as it is written."""
    outputs: list[str] = []
    sources: list[Path] = []
    for action in parser._actions:
        value = getattr(arguments, action.dest, None)
        values = value if isinstance(value, list) else [value]
        words = [os.fspath(each) for each in values if isinstance(each, str | Path)]
        if isinstance(action, Output):
            outputs += [word for word in words if word != STANDARD_STREAM]
        elif action.type is not str and not action.choices:
            sources += [file for word in words for path in _paths_in(word) for file in with_parts(path)]
    with files.protecting(sources):
        files.check_outputs(outputs)
        yield


def check_file(output: Path) -> None:
    """Refuse, before the work and not after it, a file that cannot be written."""
    if output.is_dir():
        raise UsageError(f"The output {output} is a folder. Name a file.")
    if not output.parent.is_dir():
        raise UsageError(f"Cannot write {output}: there is no folder {output.parent}.")
    files.check_outputs([output])
    files.check_writable(output)


def check_not_a_model(output: Path) -> None:
    """For an output that is no source model. This also covers the files of a model given by its hub name."""
    if output.exists() and output.suffix in MODEL_SUFFIXES:
        raise UsageError(f"The output {output} would replace a source model's file. Name another.")


def _paths_in(word: str) -> list[Path]:
    """What a word may name: standard input, a path, or the path in NAME=PATH."""
    texts = (word, word.partition("=")[2], "/dev/stdin" if word == STANDARD_STREAM else "")
    return [Path(text) for text in texts if os.path.exists(text)]
