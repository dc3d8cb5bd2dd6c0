"""State: the inputs that a call updates in place.

It belongs to the caller, so any number of threads and sequences can share one program.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantir.errors import InputError
from quantir.runtime import tensors
from quantir.runtime.signature import Signature, TensorSpec


class GrowingTensor:
    """State that calls append rows to, such as a layer's keys: the first `length` rows of `storage`.

    Lower `length` to drop the last rows.
    """

    def __init__(self, rows: NDArray[Any]) -> None:
        self.storage, self.length = np.array(rows, order="C"), len(rows)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.length, *self.storage.shape[1:]

    def reserve(self, rows: int) -> None:
        """Make room for so many more rows. The storage doubles when it is full."""
        if self.length + rows > len(self.storage):
            grown = np.empty((2 * (self.length + rows), *self.storage.shape[1:]), self.storage.dtype)
            grown[: self.length] = self.storage[: self.length]
            self.storage = grown


def check_state(value: Any, spec: TensorSpec, appends: bool) -> tensors.Tensor | GrowingTensor:
    """As `tensors.check_input`, but it makes no copy, whose update the caller would never see."""
    if appends and not isinstance(value, GrowingTensor):
        raise InputError(f"A call appends rows to `{spec.name}`, so it takes a GrowingTensor.")
    memory = value.storage if appends else value
    if tensors.check_input(memory, spec) is not memory or (
        type(memory) is np.ndarray and not memory.flags.writeable
    ):
        raise InputError(
            f"A call updates `{spec.name}` in place, so it must be a writable, contiguous array."
        )
    return value


def with_fresh_state(signature: Signature, inputs: Sequence[Any]) -> list[Any]:
    """`inputs` with copies of their state, with room for as many rows as the longest axis of any input."""
    fresh, rows = list(inputs), max((size for each in inputs for size in each.shape), default=1)
    for update in signature.updates:
        old = inputs[update.input]
        data = old.storage[: old.length] if isinstance(old, GrowingTensor) else tensors.to_numpy(old)
        fresh[update.input] = GrowingTensor(data) if update.appends else data.copy()
        if update.appends:
            fresh[update.input].reserve(rows)
    return fresh
