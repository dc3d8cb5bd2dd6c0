"""The buffers of one compiled model: state that it keeps itself, from call to call."""

from __future__ import annotations

import os
import threading
import weakref
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantir.runtime.signature import Signature
from quantir.runtime.tensors import numpy_dtype

_ALL: weakref.WeakSet[Buffers] = weakref.WeakSet()


class Buffers:
    """`arrays` are the inputs that `signature.buffers` describes. A call holds `lock` while it uses them."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._specs = signature.kept
        self.lock = threading.Lock()
        self.arrays = self._read([buffer.saved or buffer.initial for buffer in signature.buffers])
        _ALL.add(self)

    def reset(self) -> None:
        with self.lock:
            self.arrays = self._read([buffer.initial for buffer in self._signature.buffers])

    def copies(self) -> dict[str, NDArray[Any]]:
        with self.lock:
            return {spec.name: array.copy() for spec, array in zip(self._specs, self.arrays, strict=True)}

    def saved_in(self, signature: Signature) -> Signature:
        """`signature`, with the contents that the buffers have now."""
        with self.lock:
            contents = [array.tobytes() for array in self.arrays]
        buffers = [
            replace(buffer, saved=b"" if data == buffer.initial else data)
            for buffer, data in zip(signature.buffers, contents, strict=True)
        ]
        return replace(signature, buffers=tuple(buffers))

    def _read(self, contents: list[bytes]) -> list[NDArray[Any]]:
        return [
            np.frombuffer(data, numpy_dtype(spec.dtype)).reshape(spec.shape).copy()  # type: ignore[arg-type]
            for spec, data in zip(self._specs, contents, strict=True)
        ]


def _renew_locks() -> None:
    """The thread that held a lock does not exist in a forked process."""
    for buffers in _ALL:
        buffers.lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_locks)
