"""What the subcommands print. Reports go to standard output and progress to standard error."""

from __future__ import annotations

import argparse
import json
import sys
import time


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
            print(f"[{self.seconds:6.1f} s] {message}", file=sys.stderr, flush=True)
