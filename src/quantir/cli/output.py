"""What the subcommands share. Reports go to standard output and progress to standard error."""

from __future__ import annotations

import argparse
import functools
import inspect
import json
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from quantir.tables import printable

Main: TypeAlias = Callable[[Sequence[str]], int]


def entry_point(main: Main) -> Callable[..., int]:
    """Give `main` the process's arguments by default, and end quietly if a reader such as `head` has gone."""

    @functools.wraps(main)
    def run(argv: Sequence[str] | None = None) -> int:
        try:
            try:
                return main(sys.argv[1:] if argv is None else argv)
            finally:
                sys.stdout.flush()
        except BrokenPipeError:
            for stream in (sys.stdout, sys.stderr):
                try:
                    stream.flush()
                except BrokenPipeError:  # Keep the flush at exit from failing again.
                    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
            return 128 + signal.SIGPIPE

    return run


def keywords_for(function: Callable[..., object], arguments: argparse.Namespace) -> dict[str, Any]:
    """The arguments that were given and that are named as parameters of `function`."""
    wanted = inspect.signature(function).parameters
    return {name: value for name, value in vars(arguments).items() if name in wanted and value is not None}


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2))


class Progress:
    """Call it with a message to print that with the time since the work began."""

    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet
        self._start = time.perf_counter()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._start

    def __call__(self, message: str) -> None:
        if not self._quiet:
            print(f"[{self.seconds:6.1f} s] {printable(message)}", file=sys.stderr, flush=True)
