"""The calls that public clients make, on `quantir.InferenceSession` and on ONNX Runtime's."""

from __future__ import annotations

import argparse
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

import quantir
from benchmarks import session_clients as clients
from benchmarks.timing import in_turn, print_table, processor

_CLIENTS = {
    client.__name__: client for client in clients.CLIENTS if client is not clients.optimum_with_binding
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.session", description=__doc__)
    parser.add_argument("--clients", nargs="+", choices=_CLIENTS, default=list(_CLIENTS))
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2], help="for both sides")
    options = parser.parse_args()

    rows = []
    for name in options.clients:
        calls = clients.run_client(_CLIENTS[name], "onnxruntime").calls
        for call in {call.model: call for call in reversed(calls)}.values():  # The first for each model.
            shape = "x".join(map(str, np.shape(next(iter(call.feed.values())))))
            for threads in options.threads:
                ours, theirs = _seconds(call, threads)
                times = f"{ours * 1e3:.2f}", f"{theirs * 1e3:.2f}", f"{ours / theirs:.2f}"
                rows.append((name, Path(call.model).stem, shape, threads, *times))
    headings = "client", "model", "input", "threads", "Quantir", "ONNX Runtime", "ratio"
    print_table(f"Milliseconds for a call of `run`, on {processor()}", headings, rows)
    return 0


def _seconds(call: clients.Call, threads: int) -> list[float]:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    sessions = {each.__name__: each.InferenceSession(call.model, settings) for each in (quantir, onnxruntime)}
    return list(
        in_turn({name: partial(each.run, None, call.feed) for name, each in sessions.items()}).values()
    )


if __name__ == "__main__":
    sys.exit(main())
