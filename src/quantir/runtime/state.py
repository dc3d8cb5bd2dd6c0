"""State: the inputs that a call updates in place.

It belongs to the caller or to a `Compiled`, so any number of threads and sequences can share one program.
"""

from __future__ import annotations

import itertools
import math
import operator
import sys
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantir.errors import InputError
from quantir.runtime import tensors
from quantir.runtime.signature import SEED, Signature, TensorSpec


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


def check_state_of(signature: Signature) -> None:
    """Raise `ValueError` unless the updates, buffers and seed of a stored signature fit its tensors."""
    if len(signature.buffers) + signature.takes_seed > len(signature.inputs):
        raise ValueError("it has too few inputs for its buffers and seed")
    if signature.takes_seed and signature.inputs[-1] != SEED:
        raise ValueError(f"its last input must be `{SEED.name}`, {SEED}")
    for update in signature.updates:
        if not (0 <= update.input < len(signature.inputs) and 0 <= update.output < len(signature.outputs)):
            raise ValueError("an update names a tensor that it does not have")
    for spec, buffer in zip(signature.kept, signature.buffers, strict=True):
        size = math.prod(map(operator.index, spec.shape)) * tensors.numpy_dtype(spec.dtype).itemsize  # type: ignore[arg-type]
        if len(buffer.initial) != size or len(buffer.saved) not in (0, size):
            raise ValueError(f"the contents of the buffer `{spec.name}` do not fill {spec}")


def check_growing(value: Any, spec: TensorSpec) -> GrowingTensor:
    """As `tensors.check_input`, for state that a call appends rows to. It makes no copy."""
    if not isinstance(value, GrowingTensor):
        raise InputError(f"A call appends rows to `{spec.name}`, so it takes a GrowingTensor.")
    if tensors.check_input(value.storage, spec) is not value.storage or not value.storage.flags.writeable:
        raise InputError(
            f"A call appends rows to `{spec.name}`, so its storage must be writable and contiguous."
        )
    return value


def check_written(value: Any, spec: TensorSpec) -> tensors.Tensor:
    """As `tensors.check_input`, for state whose elements a call replaces. A copy must be written back."""
    checked = tensors.check_input(value, spec)
    if not tensors.is_torch(value) and not (isinstance(value, np.ndarray) and value.flags.writeable):
        raise InputError(f"A call updates `{spec.name}` in place, so it must be a writable array or tensor.")
    if checked is not value and _overlaps_itself(_addresses(value)):
        raise InputError(
            f"A call updates `{spec.name}` in place, but some of its elements share memory. Pass a copy."
        )
    return checked


def check_unshared(values: Sequence[Any], specs: Sequence[TensorSpec], written: Sequence[int]) -> None:
    """The code reads every input before it writes to any, where eager mode would show a write in between."""
    places = {
        at: _addresses(x) for at, x in enumerate(values) if isinstance(x, np.ndarray) or tensors.is_torch(x)
    }
    if _are_allocated_apart(places.values()):  # A model may have hundreds, and so too many pairs.
        return
    for at, other in itertools.product(written, places):
        if at != other and share_memory(places[at], places[other]):
            raise InputError(
                f"A call updates `{specs[at].name}` in place, but it shares memory with "
                f"`{specs[other].name}`. Pass a copy of one."
            )


def _are_allocated_apart(arrays: Iterable[NDArray[Any]]) -> bool:
    owners = [x.base if isinstance(x.base, np.ndarray) else x for x in arrays]
    return all(x.flags.owndata for x in owners) and len(set(map(id, owners))) == len(owners)


def share_memory(first: tensors.Tensor, second: tensors.Tensor) -> bool:
    return np.shares_memory(_addresses(first), _addresses(second))


def write(target: tensors.Tensor, source: tensors.Tensor) -> None:
    """Replace the elements of `target`, unless it is `source`. Autograd is told of the write either way."""
    if not tensors.is_torch(target):
        if source is not target:
            target[...] = tensors.to_numpy(source)
    elif source is not target:
        with sys.modules["torch"].inference_mode(target.is_inference()):
            target.detach().copy_(source if tensors.is_torch(source) else tensors.to_torch(source))
    elif not target.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(target)


def _addresses(tensor: tensors.Tensor) -> NDArray[Any]:
    """An array whose elements lie where the tensor's do. That may be on a device, so it must not be read."""
    if isinstance(tensor, np.ndarray) or not tensor.numel():
        return tensor if isinstance(tensor, np.ndarray) else np.empty(0)
    layout = {
        "data": (tensor.data_ptr(), True),
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
        "typestr": f"|V{tensor.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__={**layout, "version": 3}))


def _overlaps_itself(array: NDArray[Any]) -> bool:
    """Two positions first differ on some axis, so compare each axis's first slice with its others."""
    tails = (array[(0,) * axis] for axis in range(array.ndim if array.size else 0))
    return any(np.shares_memory(tail[:1], tail[1:]) for tail in tails)


def with_fresh_state(signature: Signature, inputs: Sequence[Any]) -> list[Any]:
    """`inputs` with copies of their state, with room for as many rows as the longest axis of any input."""
    fresh, rows = list(inputs), max((size for each in inputs for size in each.shape), default=1)
    for update in (each for each in signature.updates if each.input < len(inputs)):
        old = inputs[update.input]
        data = old.storage[: old.length] if isinstance(old, GrowingTensor) else tensors.to_numpy(old)
        fresh[update.input] = GrowingTensor(data) if update.appends else data.copy()
        if update.appends:
            fresh[update.input].reserve(rows)
    return fresh
