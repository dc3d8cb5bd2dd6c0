"""Time every family of operators beside its peer, at a usual size and at ten times that."""

from __future__ import annotations

import argparse
import re
import sys

from benchmarks.ops.cases import CASES
from benchmarks.ops.worker import Outcome, Settings, Times, Worker
from benchmarks.timing import print_checks, processor

_MOST = 1.5
"""Times the peer's time."""


def _is_met(outcome: Outcome) -> bool:
    return isinstance(outcome, Times) and outcome.quantir <= _MOST * outcome.peer


def _cell(outcome: Outcome) -> str:
    if isinstance(outcome, str):
        return outcome
    mark = " " if _is_met(outcome) else "!"
    return f"{outcome.quantir / outcome.peer:7.2f}{mark}{outcome.quantir * 1e3:9.3f}{outcome.peer * 1e3:9.3f}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ops", description=__doc__)
    parser.add_argument("patterns", nargs="*", help=f"regular expressions for any of: {', '.join(CASES)}")
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10], help="multiples of the usual size")
    parser.add_argument("--threads", type=int, default=1, help="for both sides")
    parser.add_argument("--cpu-time", action="store_true", help="clock processor time, on a busy machine")
    parser.add_argument("--limit", type=float, default=60, help="seconds for each case, compilation included")
    options = parser.parse_args()
    names = [name for name in CASES if re.fullmatch("|".join(options.patterns) or ".*", name)]
    if not names:
        parser.error("no case has such a name")

    worker, width = Worker(Settings(options.threads, options.cpu_time, options.limit)), max(map(len, names))
    print(f"Quantir's time over its peer's, on {processor()} with threads={options.threads}\n")
    print(
        " " * width, *(f"{f'{scale}x size':>8}{'ms':>9}{'peer ms':>9}" for scale in options.scales), sep="   "
    )
    missed = []
    for name in names:
        outcomes = [worker.measure(name, scale) for scale in options.scales]
        print(name.ljust(width), *map(_cell, outcomes), sep="   ", flush=True)
        missed += [] if all(map(_is_met, outcomes)) else [name]
    print()
    claim = f"{len(names) - len(missed)} of {len(names)} ops are right and within {_MOST}x of their peer"
    return 0 if print_checks([(not missed, f"{claim}; not {', '.join(missed)}" if missed else claim)]) else 1


if __name__ == "__main__":
    sys.exit(main())
