"""Time a model's calls, and with --profile each of its kernels.

Without inputs, it runs on made-up ones: random floats, and zeros for integers.

examples:
  quantir bench model.quantir --threads 1
  quantir bench model.onnx --dim batch_size=1 --dim sequence_length=128 --profile
  quantir bench model.quantir inputs.npz --json
"""

from __future__ import annotations

import argparse
import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from quantir.cli import arrays, models
from quantir.cli.output import add_json_option, print_json
from quantir.errors import UsageError
from quantir.runtime.examples import example_inputs
from quantir.tables import printable

_WARM_UP_CALLS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_model_and_inputs(parser)
    parser.add_argument(
        "--dim",
        type=_dimension,
        action="append",
        default=[],
        metavar="NAME=SIZE",
        help="the size of a dynamic dimension in made-up inputs (default: its smallest)",
    )
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--seconds", type=float, default=2.0, help="how long to measure (default: 2)")
    length.add_argument("--runs", type=int, metavar="N", help="measure this many calls")
    parser.add_argument("--profile", action="store_true", help="also time each kernel")
    add_json_option(parser)
    models.add_compile_options(parser)


def run(arguments: argparse.Namespace) -> None:
    if not 0 < arguments.seconds < math.inf or (arguments.runs is not None and arguments.runs < 1):
        raise UsageError("--seconds and --runs must be positive.")
    inputs = arrays.read_inputs(arguments.inputs + arguments.input)
    if any(inputs) and arguments.dim:
        raise UsageError("--dim sizes made-up inputs, so it cannot be combined with input files.")
    compiled = models.open_flat(arguments, inputs)
    if not any(inputs):
        inputs = example_inputs(compiled.signature, dict(arguments.dim)), {}
    args, kwargs = arrays.restore_dtypes(inputs, compiled.signature)

    times = _time_calls(lambda: compiled(*args, **kwargs), arguments.seconds, arguments.runs)
    given = dict(zip((spec.name for spec in compiled.signature.inputs), args, strict=False)) | kwargs
    report: dict[str, Any] = {
        "target": compiled.program.target,
        "threads": compiled.threads,
        "shapes": {name: list(array.shape) for name, array in given.items()},
        "runs": len(times),
        **{
            f"{key}_ms": 1e3 * np.percentile(times, q)
            for key, q in {"min": 0, "median": 50, "p99": 99}.items()
        },
    }
    profile = compiled.profile(*args, **kwargs) if arguments.profile else None
    if arguments.json:
        print_json(report | ({"profile": dataclasses.asdict(profile)} if profile else {}))
        return
    if profile:
        print(profile, end="\n\n")
    shapes = ", ".join(f"{printable(name)} {shape}" for name, shape in report["shapes"].items())
    print(f"{shapes or 'No inputs'}; {report['target']}, threads={report['threads']}, {report['runs']} runs")
    print(", ".join(f"{key} {report[f'{key}_ms']:.4g} ms" for key in ("median", "min", "p99")))


def _dimension(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name or not size.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=SIZE")
    return name, int(size)


def _time_calls(call: Callable[[], object], seconds: float, runs: int | None) -> list[float]:
    for _ in range(_WARM_UP_CALLS):
        call()
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < (runs or 1) or (not runs and time.perf_counter() < deadline):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times
