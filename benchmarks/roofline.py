"""How near the race's models come to this machine's measured peaks, and which kernels are furthest from them.

A kernel's roof is the longer of two times: that of its multiplications at the peak rate, and that of its
bytes at the speed of a copy in memory. The last columns are about threads. They are measured on the cores at
hand, and modelled past them.
"""

from __future__ import annotations

import argparse
import math
import statistics
from collections import defaultdict

import quantir
from benchmarks import timing
from benchmarks.race import prepare
from benchmarks.race.models import MODELS
from quantir.api.profile import KernelTime, Profile, measure_machine

_FURTHEST = 5
_MODELLED_THREADS = (4, 8, 16)

_SHORTEST, _TURNS = 10, 5


def profile_of(case: prepare.Case, compiled_for: int, threads: int) -> Profile:
    compiled = quantir.compile(prepare.onnx_file(case), threads=compiled_for, cache=False)
    compiled.threads = threads
    return compiled.profile(*case.batches("evaluation")[0].values())


def share_of_roof(kernel: KernelTime) -> float:
    return min(max(kernel.share_of_peak or 0, kernel.share_of_bandwidth or 0), 1)


def furthest(profile: Profile) -> list[tuple[str, ...]]:
    """Kernels that do the same work count as one. They are ranked by their time above the roof."""
    groups: dict[tuple[str, int, int], list[KernelTime]] = defaultdict(list)
    for each in profile.kernels:
        groups[each.kernel.description, each.kernel.multiply_adds, each.kernel.bytes_moved].append(each)
    lost = {key: sum(x.seconds * (1 - share_of_roof(x)) for x in group) for key, group in groups.items()}
    rows: list[tuple[str, ...]] = []
    for key in sorted(lost, key=lost.__getitem__, reverse=True)[:_FURTHEST]:
        first, seconds = groups[key][0].kernel, sum(each.seconds for each in groups[key])
        shares = (seconds / profile.seconds, 1 - lost[key] / seconds, lost[key] / profile.seconds)
        rows.append((first.node, first.description, str(len(groups[key])), *(f"{x:.0%}" for x in shares)))
    return rows


def shared_seconds(alone: KernelTime, threads: int) -> float:
    """Its time if threads that cost nothing shared its tasks."""
    tasks = max(alone.kernel.tasks, 1)
    return alone.seconds * math.ceil(tasks / threads) / tasks


def measure_threads(case: prepare.Case, threads: int) -> tuple[float, float]:
    """The speed-up of one program from one thread to `threads`, and the seconds that a barrier costs.

    The second is what the shortest shared kernels take beyond their share: starting the workers, passing
    them their inputs, and waiting for the last.
    """
    compiled = quantir.compile(prepare.onnx_file(case), threads=threads, cache=False)
    inputs, turns = case.batches("evaluation")[0].values(), defaultdict(list)
    for compiled.threads in (1, threads) * _TURNS:
        turns[compiled.threads].append(compiled.profile(*inputs).kernels)
    alone, together = (
        [min(times, key=lambda each: each.seconds) for times in zip(*turns[count], strict=True)]
        for count in (1, threads)
    )
    shared = [pair for pair in zip(alone, together, strict=True) if pair[0].kernel.tasks > 1]
    shortest = sorted(shared, key=lambda pair: pair[0].seconds)[:_SHORTEST]
    barrier = statistics.median(many.seconds - shared_seconds(one, threads) for one, many in shortest)
    return sum(each.seconds for each in alone) / sum(each.seconds for each in together), barrier


def modelled_speedup(case: prepare.Case, threads: int, barrier: float) -> float:
    """From the tasks that are cut for `threads`, timed on one. It leaves out the limits of memory."""
    kernels = profile_of(case, threads, 1).kernels
    shared = sum(shared_seconds(each, threads) + barrier * (each.kernel.tasks > 1) for each in kernels)
    return sum(each.seconds for each in kernels) / shared


def scaling(case: prepare.Case, threads: int, profile: Profile) -> list[str]:
    speedup, barrier = measure_threads(case, threads)
    waiting = barrier * sum(each.kernel.tasks > 1 for each in profile.kernels) / profile.seconds
    speedups = [speedup, *(modelled_speedup(case, count, barrier) for count in _MODELLED_THREADS)]
    return [f"{1e6 * barrier:.1f}", f"{waiting:.1%}", *(f"{each:.2f}x" for each in speedups)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.roofline", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--batch", type=int, choices=(1, 2, 4, 8, 16), default=1)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--scaling", action="store_true", help="also time barriers, and model more threads")
    options = parser.parse_args()
    rows = []
    for model in (MODELS[name] for name in options.models):
        case = prepare.Case(model, options.batch)
        measure_machine.cache_clear()  # A shared machine's peaks drift between one model and the next.
        profile = profile_of(case, options.threads, options.threads)
        headings = ("Node", "Kernel", "Count", "Of the call", "Of its roof", "Call above the roof")
        timing.print_table(model.title, headings, furthest(profile))
        peak = sum(each.seconds * (each.share_of_peak or 0) for each in profile.kernels)
        bandwidth = sum(each.seconds * (each.share_of_bandwidth or 0) for each in profile.kernels)
        shares = (f"{seconds / profile.seconds:.0%}" for seconds in (peak, bandwidth))
        scaled = scaling(case, options.threads, profile) if options.scaling else []
        rows.append((model.title, f"{1e3 * profile.seconds:.1f}", *shares, *scaled))
    counts = (f"{threads} threads" for threads in (options.threads, *_MODELLED_THREADS))
    headings = (
        "",
        "ms",
        "Of peak",
        "Of bandwidth",
        *("Barrier, µs", "In barriers", *counts) * options.scaling,
    )
    timing.print_table(f"{timing.processor()}, {options.threads} threads", headings, rows)


if __name__ == "__main__":
    main()
