"""Running cases in worker processes, so that a crash or a hang costs one case.

A worker lives for many cases. Where the system can, workers are forked from a server that has imported
PyTorch already, so replacing a dead one is cheap too.
"""

from __future__ import annotations

import faulthandler
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from .configs import Config
from .expectations import Outcome, Stage
from .framework import discover

_PRELOAD = ["torch", "torch._dynamo", "torch.ao.quantization.fx._decomposed"]
_START_SECONDS = 600.0
_OUTPUT_CHARACTERS = 4000


def _serve(connection: Connection, config: Config, log: Path) -> None:
    """A worker's life: take a name, announce each stage, answer with the outcome."""
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    faulthandler.enable(2)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides

    import torch

    from .execute import execute

    torch.set_num_threads(1)
    cases = discover(config.package)
    while True:
        try:
            name = connection.recv()
        except EOFError:
            return
        outcome = execute(cases[name], config, connection.send)
        sys.stdout.flush()
        connection.send(outcome)


def _context() -> Any:
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOAD)
    return context


class _Worker:
    """The parent's view of one process, and of the case that it is running."""

    def __init__(self, config: Config, log: Path, timeout: float) -> None:
        self.log, self.timeout = log, timeout
        log.touch()
        context = _context()
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, config, log))
        self.process.start()
        theirs.close()

    def begin(self, name: str) -> None:
        self.name = name
        self.stage: Stage | None = None
        self.started = time.monotonic()
        self.log.write_bytes(b"")
        self.connection.send(name)

    @property
    def deadline(self) -> float:
        """A new worker's imports do not count against its first case."""
        return self.started + (self.timeout if self.stage else _START_SECONDS)

    def poll(self) -> Outcome | None:
        """The case's outcome, if it has ended. A worker that crashed or overran is stopped."""
        try:
            while self.connection.poll():
                message = self.connection.recv()
                if isinstance(message, Outcome):
                    return message
                if self.stage is None:
                    self.started = time.monotonic()
                self.stage = message
        except (EOFError, OSError):
            self.process.join(10)
            code = self.process.exitcode or 0
            return self._abandon(
                f"crashed: {signal.Signals(-code).name if code < 0 else f'exit status {code}'}"
            )
        if time.monotonic() >= self.deadline:
            return self._abandon(f"timed out after {self.timeout:g} s")
        return None

    def _abandon(self, message: str) -> Outcome:
        self.stop()
        output = self.log.read_text(errors="replace")[:_OUTPUT_CHARACTERS]
        return Outcome(self.name, self.stage or "build", message, output, time.monotonic() - self.started)

    def stop(self, grace: float = 0.0) -> None:
        """An idle worker leaves by itself, and tidily, when its connection closes."""
        self.connection.close()
        self.process.join(grace)
        self.process.kill()
        self.process.join()


class Pool:
    """Up to `jobs` workers that run the cases of one configuration. Use it in a `with`."""

    def __init__(self, config: Config, jobs: int = 1, timeout: float = 300.0) -> None:
        self._config, self._jobs, self._timeout = config, jobs, timeout
        self._idle: list[_Worker] = []
        self._busy: list[_Worker] = []
        self._started = 0

    def __enter__(self) -> Pool:
        self._logs = tempfile.TemporaryDirectory(prefix="quantir-e2e-")
        return self

    def __exit__(self, *exception: object) -> None:
        for worker in self._busy:
            worker.stop()
        for worker in self._idle:
            worker.stop(grace=5.0)
        self._logs.cleanup()

    def run(self, names: Iterable[str]) -> Iterator[Outcome]:
        """The outcome of each named case, as it ends."""
        waiting = deque(names)
        while waiting or self._busy:
            while waiting and len(self._busy) < self._jobs:
                self._busy.append(self._take_worker())
                self._busy[-1].begin(waiting.popleft())
            patience = min(worker.deadline for worker in self._busy) - time.monotonic()
            wait([worker.connection for worker in self._busy], max(patience, 0.0))
            for worker in list(self._busy):
                if outcome := worker.poll():
                    self._busy.remove(worker)
                    self._idle.append(worker)
                    yield outcome

    def _take_worker(self) -> _Worker:
        while self._idle:
            if (worker := self._idle.pop()).process.is_alive():
                return worker
        self._started += 1
        log = Path(self._logs.name, f"{self._started}.log")
        return _Worker(self._config, log, self._timeout)
