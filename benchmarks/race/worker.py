"""One runner in a process of its own, which times a few calls whenever its turn comes."""

from __future__ import annotations

import multiprocessing
import os
import statistics
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks import timing
from benchmarks.race import prepare
from benchmarks.race.prepare import Case
from benchmarks.race.runners import RUNNERS, Runner


class WorkerError(Exception):
    """A runner failed. It costs that runner one row, and the race goes on."""


class Worker:
    """Runs `task(connection, *arguments)` in a new interpreter that is told to use `threads` threads."""

    def __init__(self, threads: int, task: Callable[..., None], *arguments: object) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        os.environ["OMP_NUM_THREADS"] = str(threads)
        self._process = context.Process(target=_main, args=(theirs, task, *arguments))
        self._process.start()
        theirs.close()

    def ask(self, request: object = None) -> Any:
        """Send `request`, if there is one, and wait for the next answer."""
        try:
            if request is not None:
                self._connection.send(request)
            answer = self._connection.recv()
        except (EOFError, OSError) as error:
            self._process.join()
            raise WorkerError(f"the process ended with status {self._process.exitcode}") from error
        if isinstance(answer, WorkerError):
            raise answer
        return answer

    def close(self) -> None:
        self._connection.close()
        self._process.join(timeout=5)
        self._process.kill()


def _main(connection: Connection, task: Callable[..., None], *arguments: object) -> None:
    try:
        task(connection, *arguments)
    except EOFError:
        pass  # The race is over.
    except Exception as error:
        traceback.print_exc()
        connection.send(WorkerError(f"{type(error).__name__}: {error}".splitlines()[0]))


def build(connection: Connection, name: str, case: Case, thread_counts: list[int]) -> None:
    """Make every file that `serve` reads, and answer with the model's file for each thread count."""
    runner = RUNNERS[name]
    prepare.float_outputs(case)
    if runner.simulated:
        runner.simulated(case)
    connection.send({threads: runner.artifact(case, threads) for threads in thread_counts})


def decibels(expected: NDArray[Any], actual: NDArray[Any]) -> float | None:
    """The power of the signal over that of the error, or None if there is no error."""
    noise = np.square(expected - actual, dtype=np.float64).sum()
    return float(10 * np.log10(np.square(expected, dtype=np.float64).sum() / noise)) if noise else None


def _accuracy(runner: Runner, case: Case, outputs: NDArray[Any]) -> dict[str, float | None]:
    expected = np.load(prepare.float_outputs(case))
    simulated = decibels(expected, np.load(runner.simulated(case))) if runner.simulated else None
    return {"decibels": decibels(expected, outputs), "simulated_decibels": simulated}


def serve(connection: Connection, name: str, case: Case, artifact: Path, threads: int) -> None:
    """Answer with what is known once the model is loaded, and then with a latency for each turn asked for."""
    runner = RUNNERS[name]
    loaded = runner.load(case, artifact, threads)
    batches = case.batches("evaluation")
    outputs = np.concatenate([np.asarray(loaded.run(batch)).copy() for batch in batches])
    facts = {
        "memory_mib": timing.peak_memory_mib(),
        "compile_cost": loaded.compile_cost,
        "integer_contractions": loaded.count_integer_contractions(),
        "why_float": loaded.why_float,
        **_accuracy(runner, case, outputs),
    }
    timing.settle()
    connection.send(facts)
    while True:
        latency = statistics.median(timing.sample(lambda: loaded.run(batches[0]), connection.recv()))
        timing.settle()
        connection.send(latency)
