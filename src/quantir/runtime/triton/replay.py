"""Replaying a call's launches as a CUDA graph.

A graph fixes the arguments of its kernels. So they find a call's inputs and outputs through a table of
addresses, which is written before each replay, and no tensor is copied.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from quantir.runtime.triton.code import BLOCKS, NO_FAULT, KernelCode, Tile

_BIND = f"""\
@jit
def bind(table, tensors, bucket, {", ".join(f"{name}: tl.constexpr" for name in BLOCKS)}):
    tl.store(table, tl.full((), {NO_FAULT}, tl.int64))
    for number in tl.static_range(len(tensors)):
        tl.store(table + 1 + number, tensors[number].to(tl.int64))
"""
BIND = KernelCode("bind", _BIND, (), (Tile(1, 1, warps=1),))
"""Clears a table's fault, and writes into it the address of each tensor."""

MOST_LAUNCHES = 20_000
"""A longer call, as of a loop with many iterations, is launched anew each time."""


class Recording:
    """The graph, with the memory of its temporaries and its `table`."""

    def __init__(self, table: torch.Tensor, launch: Callable[[], object]) -> None:
        self.table, self._graph, self._finished = table, torch.cuda.CUDAGraph(), torch.cuda.Event()
        # The default stream for captures belongs to whichever GPU made the first.
        with torch.cuda.graph(self._graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
            launch()

    @contextmanager
    def replayed(self) -> Iterator[None]:
        """Bind the table inside. Calls on different streams take turns, since they share that memory."""
        stream = torch.cuda.current_stream()
        stream.wait_event(self._finished)
        self.table.record_stream(stream)
        yield
        self._graph.replay()
        self._finished.record(stream)
