"""Naming generated code for Linux's `perf`, which reads the names of such code from /tmp/perf-PID.map."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Mapping

from quantir.runtime.program import Kernel
from quantir.tables import printable

logger = logging.getLogger(__name__)

_MOST_NODES = 4


def _label(symbol: str, kernels: Iterable[Kernel]) -> str:
    """Layers that have the same code share one function."""
    users = [kernel for kernel in kernels if kernel.symbol == symbol]
    nodes = list(dict.fromkeys(kernel.node or "?" for kernel in users))
    rest = f" and {len(nodes) - _MOST_NODES} more" if len(nodes) > _MOST_NODES else ""
    return printable(f"{', '.join(nodes[:_MOST_NODES])}{rest} [{users[0].description}]") if users else symbol


def record(functions: Mapping[str, tuple[int, int]], kernels: Iterable[Kernel]) -> None:
    """Add each symbol's address and size. Anyone can write to /tmp, so a link is not followed."""
    lines = [f"{start:x} {size:x} {_label(symbol, kernels)}\n" for symbol, (start, size) in functions.items()]
    try:
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(os.open(f"/tmp/perf-{os.getpid()}.map", flags, 0o600), "wb") as file:
            file.write("".join(lines).encode(errors="replace"))
    except OSError as error:
        logger.warning("The kernels were not named for perf: %s", error)
