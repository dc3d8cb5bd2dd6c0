"""Run the conformance suite on one configuration."""

from __future__ import annotations

import argparse
import os
import sys
import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from e2e_tests.configs import CONFIGS
from e2e_tests.expectations import Outcome, Verdict, XFail, judge
from e2e_tests.framework import SuiteError, matching, share_of
from e2e_tests.workers import Pool


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m e2e_tests", description=__doc__)
    add = parser.add_argument
    add("-c", "--config", choices=CONFIGS, default="cpu", help="how to compile the cases (default: cpu)")
    add("-f", "--filter", default="", metavar="REGEX", help="run the cases in whose family/name this occurs")
    add("--only", choices=("quick", "slow"), help="run only the cases that are marked slow, or are not")
    add("--share", type=float, default=1.0, help="run this fraction of the cases, drawn at random")
    add("--seed", type=int, default=0, help="of that draw (default: 0)")
    add(
        "-j",
        "--jobs",
        type=int,
        default=min(os.cpu_count() or 1, 8),
        help="worker processes; 0 runs the cases in this process, for a debugger",
    )
    add("--timeout", type=float, metavar="SECONDS", help="for each case (default: the configuration's)")
    add("--list", action="store_true", help="print the cases and run nothing")
    add("-v", "--verbose", action="store_true", help="print passing cases, and tracebacks")
    return parser


def report(outcomes: Iterable[Outcome], xfails: Mapping[str, XFail], verbose: bool = False) -> bool:
    """Print the verdicts as they come, then their totals. True if the run is green."""
    totals: Counter[Verdict] = Counter()
    for outcome in outcomes:
        verdict, explanation = judge(outcome, xfails.get(outcome.name))
        totals[verdict] += 1
        if verbose or not verdict.green:
            details = outcome.details if verbose and not verdict.green else ""
            text = textwrap.indent(f"\n{explanation}\n{details}".rstrip(), " " * 6)
            print(f"{verdict.name:5} {outcome.name} ({outcome.seconds:.1f} s){text}", flush=True)
    print(", ".join(f"{totals[verdict]} {verdict.value}" for verdict in Verdict if totals[verdict]))
    return all(verdict.green for verdict in totals)


def _run(options: argparse.Namespace) -> bool:
    config = CONFIGS[options.config]
    xfails = config.xfails()
    cases = share_of(matching(config.cases(), options.filter), options.share, options.seed)
    if options.only:
        cases = [case for case in cases if case.slow == (options.only == "slow")]
    if not cases:
        raise SuiteError(f"no case of the {config.name} configuration matches {options.filter!r}")
    if options.list:
        print("\n".join(f"{case.family}/{case.name}" for case in cases))
        return True
    if options.jobs == 0:
        from e2e_tests.execute import execute

        return report((execute(case, config) for case in cases), xfails, options.verbose)
    with Pool(config, options.jobs, options.timeout or config.timeout) as pool:
        return report(pool.run(case.name for case in cases), xfails, options.verbose)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.jobs < 0 or not (options.timeout is None or options.timeout > 0):
        parser.error("--jobs cannot be negative, and --timeout must be positive")
    try:
        return 0 if _run(options) else 1
    except SuiteError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
