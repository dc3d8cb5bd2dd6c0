"""Checking and timing cases in a process of their own, which is replaced if it dies or takes too long."""

from __future__ import annotations

import multiprocessing
import time
import timeit
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch

import quantir
from benchmarks.ops.cases import CASES
from benchmarks.ops.peers import Case
from benchmarks.timing import settle

_ROUNDS, _SECONDS_PER_TURN = 5, 0.01


@dataclass(frozen=True)
class Settings:
    threads: int
    cpu_time: bool
    limit: float
    """Seconds for a case, compilation included."""


@dataclass(frozen=True)
class Times:
    quantir: float
    peer: float


Outcome = Times | str
"""The seconds for a call, or why there are none."""


def _shortest(call: Callable[[], Any], settings: Settings) -> float:
    timer = timeit.Timer(call, timer=time.process_time if settings.cpu_time else time.perf_counter)
    times = [timer.timeit(1)]
    while sum(times) < _SECONDS_PER_TURN:
        times.append(timer.timeit(1))
    if settings.threads > 1:
        settle()
    return min(times)


def _check(case: Case, *results: Any) -> None:
    sides = (result if isinstance(result, tuple | list) else [result] for result in results)
    for pair in zip(*sides, strict=True):
        got, want = (case.summary(torch.as_tensor(result)) for result in pair)
        slack = case.tolerance if want.is_floating_point() and (want != want.round()).any() else 0
        size = float(want.nan_to_num(0, 0, 0).abs().float().mean()) if slack else 0
        torch.testing.assert_close(got, want, rtol=slack, atol=slack * size + case.steps)


def _measure(name: str, scale: int, settings: Settings) -> Outcome:
    torch.manual_seed(0)
    failure = "the peer failed"
    try:
        case = CASES[name](scale)
        expected = case.peer()
        failure = "refused"
        compiled = quantir.compile(case.model, case.inputs, threads=settings.threads, cache=False)
        failure = "wrong"
        _check(case, compiled(*case.inputs), expected)
    except Exception as error:
        return f"{failure}: {type(error).__name__}: {' '.join(str(error).split())[:160]}"
    calls = (lambda: compiled(*case.inputs), case.peer)
    rounds = [[_shortest(call, settings) for call in calls] for _ in range(_ROUNDS)]
    return Times(*map(min, zip(*rounds, strict=True)))


def _serve(pipe: Connection, settings: Settings) -> None:
    torch.set_num_threads(settings.threads)
    with suppress(EOFError):
        while True:
            name, scale = pipe.recv()
            pipe.send(_measure(name, scale, settings))


class Worker:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._settings), daemon=True)
        self._process.start()
        theirs.close()

    def measure(self, name: str, scale: int) -> Outcome:
        self._pipe.send((name, scale))
        try:
            if self._pipe.poll(self._settings.limit):
                outcome: Outcome = self._pipe.recv()
                return outcome
            outcome = f"over {self._settings.limit:g} s"
        except (EOFError, ConnectionError):
            outcome = "the process died"
        self._process.kill()
        self._start()
        return outcome
