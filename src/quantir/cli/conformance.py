"""Run the conformance suite on a back end, and compare each result with that of the model's own framework.

The exit status is 0 if every case did what was expected, 1 if any did not, and 2 if the command is wrong.

examples:
  quantir conformance --config cpu --filter '^matmul/' -v
  quantir conformance --config npu --only quantization --junit report.xml
  quantir conformance --config npu --write-xfails npu_xfails.py
"""

from __future__ import annotations

import argparse
import os
import runpy
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from quantir.cli import paths
from quantir.conformance import reports
from quantir.conformance.configs import Config, find_config
from quantir.conformance.expectations import Outcome, XFail
from quantir.conformance.framework import QUANTIZATION, Case, SuiteError, matching, share_of
from quantir.conformance.workers import Pool
from quantir.files import atomic_write
from quantir.runtime.threads import resolve_threads

_GROUPS: dict[str, Callable[[Case], bool]] = {
    "quick": lambda case: not case.slow,
    "slow": lambda case: case.slow,
    "quantization": lambda case: case.family in QUANTIZATION,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-c",
        "--config",
        "--backend",
        type=str,
        default="cpu",
        help="a configuration or a back end (default: cpu)",
    )
    add(
        "-f",
        "--filter",
        type=str,
        default="",
        metavar="REGEX",
        help="run the cases in whose family/name it occurs",
    )
    add(
        "--only", choices=_GROUPS, action="append", default=[], help="run one group of cases; may be repeated"
    )
    add("--share", type=float, default=1.0, help="run this fraction of the cases, drawn at random")
    add("--seed", type=int, default=0, help="of that draw (default: 0)")
    add(
        "-j",
        "--jobs",
        "--workers",
        type=int,
        help="worker processes; 0 runs the cases in this one, for a debugger",
    )
    add("--timeout", type=float, metavar="SECONDS", help="for each case (default: the configuration's)")
    add(
        "--xfails",
        type=Path,
        metavar="FILE",
        help="take the expected failures from XFAILS in this Python file",
    )
    paths.add_output(parser, "--write-xfails", help="write the expected failures that make this run green")
    paths.add_output(parser, "--junit", help="write the verdicts as JUnit XML")
    add("--list", action="store_true", help="print the cases and run nothing")
    add("-v", "--verbose", action="store_true", help="print passing cases, and tracebacks")


def _read_xfails(path: Path) -> dict[str, XFail]:
    try:
        xfails = runpy.run_path(os.fspath(path)).get("XFAILS")
    except (OSError, SyntaxError) as error:
        raise SuiteError(f"{path} cannot be read: {error}") from error
    if not isinstance(xfails, dict) or not all(isinstance(each, XFail) for each in xfails.values()):
        raise SuiteError(f"{path} must define XFAILS, a dict from the names of cases to XFail.")
    return xfails


def _selected(config: Config, arguments: argparse.Namespace) -> list[Case]:
    cases = share_of(matching(config.cases(), arguments.filter), arguments.share, arguments.seed)
    if not (cases := [case for case in cases if all(_GROUPS[group](case) for group in arguments.only)]):
        raise SuiteError(f"no case of the {config.name} configuration matches {arguments.filter!r}")
    return cases


def _noting(outcomes: Iterable[Outcome], seen: list[Outcome]) -> Iterator[Outcome]:
    for outcome in outcomes:
        seen.append(outcome)
        yield outcome


def run(arguments: argparse.Namespace) -> int:
    jobs = min(resolve_threads(None), 8) if arguments.jobs is None else arguments.jobs
    if jobs < 0 or not (arguments.timeout is None or arguments.timeout > 0):
        raise SuiteError("--jobs cannot be negative, and --timeout must be positive")
    for output in filter(None, (arguments.junit, arguments.write_xfails)):
        paths.check_file(output)
    config = find_config(arguments.config)
    if arguments.xfails:
        config = replace(config, expected=_read_xfails(arguments.xfails))
    xfails, cases = config.xfails(), _selected(config, arguments)
    if arguments.list:
        print("\n".join(f"{case.family}/{case.name}" for case in cases))
        return 0

    seen: list[Outcome] = []
    with ExitStack() as stack:
        if jobs:
            pool = stack.enter_context(Pool(config, jobs, arguments.timeout or config.timeout))
            outcomes = pool.run(case.name for case in cases)
        else:
            from quantir.conformance.execute import execute

            outcomes = (execute(case, config) for case in cases)
        is_green = reports.report(_noting(outcomes, seen), xfails, arguments.verbose)
    if arguments.junit:
        with atomic_write(arguments.junit) as file:
            file.write(reports.junit(config.name, seen, xfails, {case.name: case.family for case in cases}))
    if arguments.write_xfails:
        updated = reports.updated_xfails(seen, xfails)
        with atomic_write(arguments.write_xfails) as file:
            file.write(reports.xfails_module(updated).encode())
        print(f"Wrote {len(updated)} expected failures to {arguments.write_xfails}. Give each its reason.")
    return 0 if is_green or arguments.write_xfails else 1
