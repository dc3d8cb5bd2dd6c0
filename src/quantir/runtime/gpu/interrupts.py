"""Stopping a loop with Ctrl-C. Python handles a signal only while it runs, so each iteration calls it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

POLL = "quantir.poll"
"""The function that a module with loops imports. It returns nonzero if the call must end."""


def _polls(raised: list[BaseException]) -> Iterator[int]:
    """A generator resumes inside its `try`, whereas a handler could raise before a function entered one."""
    stop = 0
    while True:
        try:
            yield stop
            stop = 0
        except GeneratorExit:
            return
        except BaseException as error:
            raised.append(error)
            stop = 1


def polling_module(iree: Any, raised: list[BaseException]) -> Any:
    """An IREE module that exports `POLL`, and appends to `raised` whatever a signal's handler raises."""
    polls = _polls(raised)
    next(polls)
    name, function = POLL.split(".")
    interface = iree.PyModuleInterface(name, lambda _: polls)
    interface.export(function, "0v_i", next)
    return interface.create()
