"""Making Triton's interpreter refuse an access outside a kernel's tensors, which it would carry out."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
from triton.runtime.interpreter import InterpreterBuilder

from quantir.runtime.triton.call import allocate
from quantir.runtime.triton.interpreter import InterpretedKernel

from ..compare import Mismatch


class _Checker:
    def __init__(self) -> None:
        self._bound: Sequence[torch.Tensor] = ()  # The inputs and outputs that kernels find through a table.
        self._starts = self._ends = np.zeros(0, np.uint64)

    def launch(self, arguments: Sequence[Any]) -> None:
        self._bound = next((each for each in arguments if isinstance(each, tuple)), self._bound)
        tensors = [each for each in (*arguments, *self._bound) if isinstance(each, torch.Tensor)]
        spans = np.array(
            sorted([(0, 0), *((x.data_ptr(), x.data_ptr() + x.nbytes) for x in tensors)]), np.uint64
        )
        self._starts, self._ends = spans[:, 0], np.maximum.accumulate(spans[:, 1])

    def access(self, pointers: Any, mask: Any) -> None:
        addresses = pointers.data[mask.data.astype(bool)]
        if addresses.size:  # One access reads one tensor.
            holder = np.searchsorted(self._starts, addresses.min(), "right") - 1
            if addresses.max() >= self._ends[holder]:
                raise Mismatch("a kernel reached outside its tensors")


def _before(owner: type, name: str, hook: Callable[..., None]) -> Any:
    original = getattr(owner, name)

    def hooked(self: Any, *arguments: Any) -> Any:
        hook(*arguments)
        return original(self, *arguments)

    return mock.patch.object(owner, name, hooked)


def _poisoned(*arguments: Any) -> torch.Tensor:
    tensor = allocate(*arguments)
    tensor.untyped_storage().fill_(0xFF)  # type: ignore[attr-defined]
    return tensor


@contextmanager
def checked_memory() -> Iterator[None]:
    """New buffers also start as NaNs, so that a read of one that is not yet written shows."""
    checker = _Checker()
    with (
        _before(InterpretedKernel, "__call__", lambda _, arguments: checker.launch(arguments)),
        _before(InterpreterBuilder, "create_masked_load", lambda at, mask, *_: checker.access(at, mask)),
        _before(InterpreterBuilder, "create_masked_store", lambda at, _, mask, *__: checker.access(at, mask)),
        mock.patch("quantir.runtime.triton.call.allocate", _poisoned),
        mock.patch("quantir.runtime.triton.executable.allocate", _poisoned),
    ):
        yield
