"""Moving tensors to and from a device: host arrays are copied, and device tensors cross by DLPack."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantir import extras

_FLOAT_TYPES = {
    "bool": "BOOL_8",
    "float16": "FLOAT_16",
    "bfloat16": "BFLOAT_16",
    "float32": "FLOAT_32",
    "float64": "FLOAT_64",
}

_PADDING = 16
"""Shaders read and write whole words, so a buffer's length is rounded up to a multiple of this."""

_ALIGNMENT = 64
"""IREE's kernels assume it of every buffer, and use vector loads that fault or misread without it."""


@dataclass(frozen=True)
class DeviceTensor:
    """A finished result, for `torch.from_dlpack`."""

    device: Any
    view: Any
    place: tuple[int, int]

    def __dlpack__(self, **options: Any) -> Any:
        return self.device.create_dlpack_capsule(self.view, *self.place)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.place


class Transfers:
    def __init__(self, device: Any) -> None:
        self._iree, self._device = extras.require("iree.runtime"), device

    def _view(self, buffer: Any, shape: tuple[int, ...], dtype: str, itemsize: int) -> Any:
        element = getattr(self._iree.HalElementType, _FLOAT_TYPES.get(dtype, f"INT_{8 * itemsize}"))
        return self._iree.HalBufferView(buffer, list(shape), element)

    def upload(self, array: NDArray[Any]) -> Any:
        data = array.reshape(-1).view(np.uint8)
        if data.size % _PADDING or not data.size:
            data = np.concatenate([data, np.zeros(_PADDING - data.size % _PADDING, np.uint8)])
        buffer = self._device.allocator.allocate_buffer_copy(
            self._iree.MemoryType.DEVICE_LOCAL, self._iree.BufferUsage.DEFAULT, self._device, data
        )
        return self._view(buffer, array.shape, array.dtype.name, array.itemsize)

    def download(self, view: Any) -> NDArray[Any]:
        """A result as unsigned integers of its width. IREE's own `to_host` fails on Vulkan."""
        iree, source = self._iree, view.get_buffer()
        result = np.empty(view.shape, f"u{iree.HalElementType.dense_byte_count(view.element_type)}")
        if result.size:
            memory = int(iree.MemoryType.HOST_LOCAL | iree.MemoryType.DEVICE_VISIBLE)
            usage = int(iree.BufferUsage.TRANSFER_TARGET | iree.BufferUsage.MAPPING_SCOPED)
            staging = self._device.allocator.allocate_buffer(memory, usage, source.byte_length())
            done = self._device.create_semaphore(0)
            self._device.queue_copy(source, staging, [(done, 0)], [(done, 1)])
            done.wait(1)
            result[...] = staging.map().asarray(view.shape, result.dtype)
        return result

    def borrow(self, tensor: Any) -> Any:
        """A torch tensor on this device. It is copied there only if it is strided or misaligned."""
        torch, size = sys.modules["torch"], tensor.element_size()
        bits = tensor.detach().view(getattr(torch, f"int{8 * size}"))
        if bits.data_ptr() % _ALIGNMENT or not bits.is_contiguous():
            bits = bits.clone(memory_format=torch.contiguous_format)
        if bits.is_cuda:  # IREE works on a stream of its own.
            torch.cuda.current_stream(bits.device).synchronize()
        imported = self._device.from_dlpack_capsule(torch.utils.dlpack.to_dlpack(bits))
        return self._view(
            imported.get_buffer(), tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), size
        )

    def lend(self, view: Any, place: tuple[int, int]) -> DeviceTensor:
        """A result as signed integers of its width, uncopied. `place` is DLPack's device type and index."""
        bits = 8 * self._iree.HalElementType.dense_byte_count(view.element_type)
        element = getattr(self._iree.HalElementType, f"SINT_{bits}")
        return DeviceTensor(
            self._device, self._iree.HalBufferView(view.get_buffer(), view.shape, element), place
        )
