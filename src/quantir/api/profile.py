"""Where a model's time goes, and how near each kernel comes to what this machine can do."""

from __future__ import annotations

import functools
import timeit
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from quantir import extras
from quantir.errors import UnavailableError
from quantir.runtime.cpu import CpuExecutable
from quantir.runtime.program import Kernel, Program
from quantir.runtime.signature import Signature, TensorSpec
from quantir.runtime.state import with_fresh_state
from quantir.runtime.tensors import Tensor
from quantir.tables import format_table

_SECONDS_TO_PROFILE = 0.5
_FEWEST_RUNS, _MOST_RUNS = 5, 1000
_COPY_BYTES = 128 << 20  # Well past a last-level cache.


@dataclass(frozen=True)
class Machine:
    """Measured rates, per second. The peaks are None where the compiler is not installed to measure them."""

    integer_multiply_adds: float | None
    float_multiply_adds: float | None
    bytes: float


@dataclass(frozen=True)
class KernelTime:
    """A kernel's median time in one call. A share is None where the kernel's work is unknown or nil.

    Either share can pass 1: Winograd skips multiplies that it is credited with, and cache outruns memory.
    """

    kernel: Kernel
    seconds: float
    share_of_peak: float | None
    share_of_bandwidth: float | None


@dataclass(frozen=True, repr=False)
class Profile:
    """Prints as a table, slowest kernel first. `kernels` is in the order in which they run."""

    kernels: tuple[KernelTime, ...]
    seconds: float
    threads: int
    machine: Machine

    def __repr__(self) -> str:
        rows = [
            (
                timed.kernel.node,
                timed.kernel.description,
                f"{timed.seconds * 1e6:.1f}",
                *map(_percent, (timed.seconds / self.seconds, timed.share_of_peak, timed.share_of_bandwidth)),
            )
            for timed in sorted(self.kernels, key=lambda timed: -timed.seconds)
        ]
        rates = {
            "G integer multiply-adds/s": self.machine.integer_multiply_adds,
            "G float multiply-adds/s": self.machine.float_multiply_adds,
            "GB/s of memory bandwidth": self.machine.bytes,
        }
        measured = ", ".join(f"{rate / 1e9:.0f} {unit}" for unit, rate in rates.items() if rate)
        table = format_table(("node", "kernel", "us", "of call", "of peak", "of bandwidth"), rows, "<<>>>>")
        return f"{table}\n\n{self.seconds * 1e3:.3f} ms a call, threads={self.threads}. Measured: {measured}."

    def __contains__(self, text: str) -> bool:
        return text in str(self)


def measure_profile(
    executable: CpuExecutable, program: Program, signature: Signature, inputs: Sequence[Tensor], threads: int
) -> Profile:
    """The state among `inputs` is left as it is."""

    def time_call(*timings: NDArray[np.int64]) -> float:
        fresh = with_fresh_state(signature, inputs)
        return _fastest(lambda: executable.run(fresh, threads, *timings), runs=1)

    machine = measure_machine(program.target, threads)
    warm = min(time_call(), time_call())
    runs = int(np.clip(_SECONDS_TO_PROFILE / warm, _FEWEST_RUNS, _MOST_RUNS))
    nanoseconds = np.zeros((runs, len(program.kernels)), np.int64)
    calls = list(map(time_call, nanoseconds))

    kernels = []
    for kernel, seconds in zip(program.kernels, (np.median(nanoseconds, axis=0) / 1e9).tolist(), strict=True):
        if kernel.entry_point != signature.name:
            continue
        peak = machine.integer_multiply_adds if kernel.integer else machine.float_multiply_adds
        shares = (
            _share(kernel.multiply_adds, seconds, peak),
            _share(kernel.bytes_moved, seconds, machine.bytes),
        )
        kernels.append(KernelTime(kernel, seconds, *shares))
    return Profile(tuple(kernels), float(np.median(calls)), threads, machine)


@functools.cache
def measure_machine(target: str, threads: int) -> Machine:
    """What `threads` threads can do here with the instructions of `target`."""
    return Machine(_peak(True, target, threads), _peak(False, target, threads), _bandwidth(threads))


def _peak(integer: bool, target: str, threads: int) -> float | None:
    try:
        program = extras.require("quantir.backends.cpu").peak_program(integer, target, threads)
    except UnavailableError:
        return None
    product = TensorSpec("product", "int32" if integer else "float32", (None, None))
    executable = CpuExecutable(program, Signature((), (product,)))
    work: int = sum(kernel.multiply_adds for kernel in program.kernels)
    return work / _fastest(lambda: executable.run([], threads), runs=500)


def _bandwidth(threads: int) -> float:
    """Bytes read and written in a second, by a copy split among the threads."""
    sources, targets = np.ones((2, threads, _COPY_BYTES // threads), np.uint8)
    with ThreadPoolExecutor(threads) as pool:
        return 2 * sources.nbytes / _fastest(lambda: list(pool.map(np.copyto, targets, sources)), runs=5)


def _fastest(function: Callable[[], object], runs: int) -> float:
    return min(timeit.repeat(function, number=1, repeat=runs))


def _share(work: int, seconds: float, rate: float | None) -> float | None:
    return work / seconds / rate if work and seconds and rate else None


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"
