"""Sharing out work on large arrays, during which NumPy lets other threads run."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from quantir.runtime.threads import resolve_threads

Part = TypeVar("Part")
Result = TypeVar("Result")

_MOST_THREADS = 4
"""Each takes the interpreter's lock between its calls, so more would only wait."""


def map_side_by_side(work: Callable[[Part], Result], parts: Sequence[Part]) -> list[Result]:
    threads = min(resolve_threads(None), len(parts), _MOST_THREADS)
    if threads < 2 or not threading.main_thread().is_alive():  # Python's pools then take no more work.
        return list(map(work, parts))
    with ThreadPoolExecutor(threads, "quantir-arrays") as pool:
        return list(pool.map(work, parts))
