"""The clocks, tables and verdicts that the benchmarks share."""

from __future__ import annotations

import multiprocessing
import platform
import resource
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from quantir.tables import format_table

T = TypeVar("T")


def sample(call: Callable[[], object], seconds: float) -> list[float]:
    """The durations of calls made back to back for about `seconds`.

    The first call refills the caches that others have used, so it is left out unless it took the whole time.
    """
    durations = []
    deadline = time.perf_counter() + seconds
    while True:
        start = time.perf_counter()
        call()
        end = time.perf_counter()
        durations.append(end - start)
        if end >= deadline:
            return durations[1:] or durations


def settle(limit: float = 0.5) -> None:
    """Wait until this process's thread pools stop spinning, so that they take no time from the next turn."""
    deadline = time.perf_counter() + limit
    while time.perf_counter() < deadline:
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.001:
            return


def in_turn(
    calls: Mapping[str, Callable[[], object]], rounds: int = 5, seconds: float = 0.2
) -> dict[str, float]:
    """The median seconds of each call. Taking turns spreads the machine's drift over all of them."""
    medians: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            medians[name].append(statistics.median(sample(call, seconds)))
            settle()
    return {name: statistics.median(values) for name, values in medians.items()}


@dataclass
class Cost:
    """Seconds on the clock, and seconds of processor time with those of child processes."""

    wall: float = 0.0
    cpu: float = 0.0


def _cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


@contextmanager
def charged_to(cost: Cost) -> Iterator[None]:
    wall, cpu = time.perf_counter(), _cpu_seconds()
    yield
    cost.wall += time.perf_counter() - wall
    cost.cpu += _cpu_seconds() - cpu


def in_new_process(function: Callable[..., T], *arguments: object) -> T:
    """Call a module-level function in a fresh interpreter, whose memory and caches are its own."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def proc_field(file: str, name: str) -> str:
    """A field of a Linux /proc file, or "" where there is none."""
    path = Path("/proc", file)
    lines = path.read_text().splitlines() if path.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(name)), "")


def peak_memory_mib() -> float:
    """The largest resident size of this process. Linux's `ru_maxrss` would count the parent's too."""
    if high_water := proc_field("self/status", "VmHWM"):
        return int(high_water.split()[0]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def processor() -> str:
    flags = proc_field("cpuinfo", "flags").split()
    notable = [flag for flag in ("avx2", "avx512bw", "avx_vnni", "avx512_vnni", "amx_int8") if flag in flags]
    name = proc_field("cpuinfo", "model name") or platform.machine()
    return f"{name} ({', '.join(notable)})" if notable else name


def print_table(title: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(
        title,
        format_table(headings, rows, align="<".ljust(len(headings), ">")),
        sep="\n\n",
        end="\n\n",
        flush=True,
    )


def print_checks(checks: Iterable[tuple[bool, str]]) -> bool:
    """Print each target with its verdict, and return whether all were met."""
    verdicts = list(checks)
    print(*(f"{'met' if met else 'MISSED':>6}: {claim}" for met, claim in verdicts), "", sep="\n", flush=True)
    return all(met for met, _ in verdicts)
