"""The calls that public clients make, on `quantir.InferenceSession` and on ONNX Runtime's."""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnxruntime

import quantir
from benchmarks import session_clients as clients
from benchmarks.timing import print_table, processor, sample, settle

Clock: TypeAlias = Callable[[], float]

_CLIENTS = {
    client.__name__: client
    for client in (
        clients.magika,
        clients.rapidocr,
        clients.faster_whisper,
        clients.sentence_transformers,
        clients.optimum,
    )
}
_HEADINGS = (
    *("client", "model", "input", "threads", "Quantir ms", "peer ms", "ratio", "range", "difference"),
    *("compile s", "cached s", "peer open s"),
)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.session", description=__doc__)
    parser.add_argument("--clients", nargs="+", choices=_CLIENTS, default=list(_CLIENTS))
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2], help="for both sides")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a machine that is busy")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter

    rows = []
    for name in options.clients:
        calls = clients.run_client(_CLIENTS[name], "onnxruntime").calls
        for call in {call.model: call for call in reversed(calls)}.values():  # The first for each model.
            shape = "x".join(map(str, np.shape(next(iter(call.feed.values())))))
            for threads in options.threads:
                figures = _measure(call, threads, options.rounds, clock)
                rows.append((name, Path(call.model).stem, shape, threads, *figures))
    print_table(f"Beside ONNX Runtime {onnxruntime.__version__}, on {processor()}", _HEADINGS, rows)
    return 0


def _measure(call: clients.Call, threads: int, rounds: int, clock: Clock) -> list[str]:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    with tempfile.TemporaryDirectory() as cache:
        open_ours = partial(quantir.InferenceSession, call.model, settings, cache=cache)
        open_peer = partial(onnxruntime.InferenceSession, call.model, settings)
        opened = [_timed(each, clock) for each in (open_ours, open_ours, open_peer)]
        (_, compiling), (ours, cached), (peer, opening) = opened
        runs = {"ours": partial(ours.run, None, call.feed), "peer": partial(peer.run, None, call.feed)}
        outputs = zip(runs["ours"](), runs["peer"](), strict=True)
        difference = max(np.abs(found - expected).max() for found, expected in outputs)
        turns = [{side: _turn(run, clock) for side, run in runs.items()} for _ in range(rounds)]
    ratios = [turn["ours"] / turn["peer"] for turn in turns]
    return [
        *(f"{statistics.median(turn[side] for turn in turns) * 1e3:.2f}" for side in runs),
        f"{statistics.median(ratios):.2f}",
        f"{min(ratios):.2f}-{max(ratios):.2f}",
        f"{difference:.0e}",
        *(f"{seconds:.2f}" for seconds in (compiling, cached, opening)),
    ]


def _turn(run: Callable[[], Any], clock: Clock) -> float:
    """The median of the calls that fit in 0.2 s, without the first if there are others."""
    seconds = []
    sample(lambda: seconds.append(_timed(run, clock)[1]), 0.2)
    settle()
    return statistics.median(seconds[1:] or seconds)


def _timed(function: Callable[[], Any], clock: Clock) -> tuple[Any, float]:
    start = clock()
    return function(), clock() - start


if __name__ == "__main__":
    sys.exit(main())
