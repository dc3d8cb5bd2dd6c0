"""Check Quantir's kernels against stored answers on this machine's GPU, and time them beside PyTorch.

It needs torch, Triton and NumPy. With TRITON_INTERPRET=1 it runs on the CPU, where the times mean nothing.
The figures are written after each step, so a run that is cut short leaves those that it had. The exit status
is 1 if an answer is wrong.
"""

from __future__ import annotations

import argparse
import json
import lzma
import multiprocessing
import re
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import models
import torch
import triton

import quantir
from e2e_tests.compare import compare

HERE = Path(__file__).parent
DEVICE = torch.device("cpu" if triton.knobs.runtime.interpret else "cuda")
_ROUNDS, _SECONDS = (5, 0.2) if DEVICE.type == "cuda" else (1, 0.0)


@contextmanager
def opened(stem: Path) -> Iterator[tuple[quantir.Compiled, dict[str, Any]]]:
    with tempfile.NamedTemporaryFile(suffix=".quantir") as plain:
        with lzma.open(f"{stem}.quantir.xz") as packed:
            shutil.copyfileobj(packed, plain)
        plain.flush()
        yield quantir.load(plain.name), torch.load(f"{stem}.answers", weights_only=False)


def verdict(check: Callable[[], object]) -> str:
    try:
        check()
    except Exception as error:
        if getattr(error.__cause__ or error, "name", None) == "ml_dtypes":
            return "skipped: its types need ml_dtypes"
        return f"failed: {type(error).__name__}: {error}"
    return "passed"


def check_case(name: str) -> str:
    """Each call is made twice, since the second may be a replay."""

    def check() -> None:
        with opened(HERE / "cases" / name) as (compiled, stored):
            rows = list(zip(stored["calls"], stored["expected"], stored["unquantized"], strict=True))
            for (args, kwargs), expected, signal in rows * 2:
                result = compiled(*args, **kwargs)
                compare(result, expected, stored["allowance"], bitwise=stored["bitwise"], unquantized=signal)

    return verdict(check)


def peers(workload: models.Workload, inputs: list[torch.Tensor]) -> dict[str, Callable[[], object]]:
    """Each is given the layout that it is fastest in, and `torch.compile` replays a CUDA graph too."""
    model = workload.model().to(DEVICE)
    if not workload.scheme:
        own = "torch._int_mm" if inputs[0].dtype == torch.int8 else "torch._scaled_mm"
        x, weight = inputs[0].half() / 128, model.codes.half() / 128
        return {own: lambda: model(*inputs), "float16": lambda: x @ weight.t()}
    model = model.half().to(memory_format=torch.channels_last)
    halves = [x.half() if x.is_floating_point() else x for x in inputs]
    halves = [x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for x in halves]
    compiled = torch.compile(model, mode="reduce-overhead", dynamic=False)
    return {"float16": lambda: model(*halves), "torch.compile": lambda: compiled(*halves)}


def seconds_each(call: Callable[[], object], count: int) -> float:
    """Calls are queued back to back, so that the GPU never waits for the clock."""
    wait = torch.cuda.synchronize if DEVICE.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(count):
        call()
    wait()
    return (time.perf_counter() - start) / count


def in_turn(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    """The median milliseconds of each. Taking turns spreads the GPU's drift over all of them."""
    counts = {name: max(int(_SECONDS / seconds_each(call, 1)), 1) for name, call in calls.items()}
    rounds = [
        {name: seconds_each(calls[name], count) for name, count in counts.items()} for _ in range(_ROUNDS)
    ]
    return {name: 1000 * statistics.median(each[name] for each in rounds) for name in calls}


def measure(workload: models.Workload, without: list[str]) -> dict[str, Any]:
    inputs = [x.to(DEVICE) for x in workload.inputs(workload.batch)]
    with opened(HERE / "models" / workload.name) as (compiled, stored), torch.no_grad():

        def check() -> None:
            result = compiled(*inputs).cpu()[stored["rows"]]
            compare(result, stored["expected"], stored["allowance"], unquantized=stored["unquantized"])

        start, first = time.perf_counter(), verdict(check)
        figures: dict[str, Any] = {"batch": workload.batch, "first_call_s": time.perf_counter() - start}
        figures["answer"] = verdict(check) if first == "passed" else first
        if figures["answer"] != "passed":
            return figures
        calls = {name: call for name, call in peers(workload, inputs).items() if name not in without}
        states = {name: verdict(lambda call=call: seconds_each(call, 3)) for name, call in calls.items()}
        figures["unavailable"] = {name: state for name, state in states.items() if state != "passed"}
        working = {name: calls[name] for name, state in states.items() if state == "passed"}
        times = figures["ms"] = in_turn({"quantir": lambda: compiled(*inputs), **working})
        figures["speedup"] = {name: times[name] / times["quantir"] for name in working}
    return figures


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--output", type=Path, default=Path("figures.json"))
    parser.add_argument("--only", choices=("cases", "models"))
    parser.add_argument("--filter", default="", metavar="REGEX", help="run the models and cases that match")
    parser.add_argument("--without", nargs="+", default=[], metavar="PEER", help="such as torch.compile")
    parser.add_argument("--jobs", type=int, default=8, help="processes that check cases (default: 8)")
    options = parser.parse_args()
    if DEVICE.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU. To check the answers on the CPU, set TRITON_INTERPRET=1.")
    torch.backends.cudnn.benchmark = True

    contents = json.loads((HERE / "contents.json").read_text())
    chosen = {
        kind: [
            name
            for name in contents[kind]
            if re.search(options.filter, name) and options.only in (None, kind)
        ]
        for kind in ("cases", "models")
    }
    device = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "Triton's interpreter"
    figures = {**contents, "device": device, "torch": torch.__version__, "triton": triton.__version__}
    figures |= {"cases": {}, "models": {}}

    def record(kind: str, name: str, outcome: Any) -> None:
        figures[kind][name] = outcome
        options.output.write_text(json.dumps(figures, indent=1))
        print(f"{name}: {outcome}", flush=True)

    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        outcomes = (pool.map if options.jobs > 1 else map)(check_case, chosen["cases"])
        for name, outcome in zip(chosen["cases"], outcomes, strict=True):
            record("cases", name, outcome)
    for workload in models.WORKLOADS[contents["size"]]:
        if workload.name in chosen["models"]:
            record("models", workload.name, measure(workload, options.without))
    answers = [*figures["cases"].values(), *(each["answer"] for each in figures["models"].values())]
    counts = {
        kind: sum(each.startswith(kind) for each in answers) for kind in ("passed", "failed", "skipped")
    }
    print(", ".join(f"{count} {kind}" for kind, count in counts.items()))
    return int(counts["failed"] > 0 or not answers)


if __name__ == "__main__":
    sys.exit(main())
