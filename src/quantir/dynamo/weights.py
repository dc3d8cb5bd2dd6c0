"""Telling whether a weight still has the value that was compiled in.

A tensor's version counter misses writes through `.data` and through NumPy, and tensors made in inference mode
have none. So by default the bytes are compared with a copy, in every call. Trusting the counter is an option.
"""

from __future__ import annotations

import ctypes
import weakref
from typing import Any

import torch
from torch import Tensor

from quantir import torch_internals

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


class Snapshot:
    """A copy of a weight. Dynamo's guards keep the weight's dtype and strides as they were."""

    def __init__(self, weight: Tensor, *, trust_version: bool) -> None:
        self.value = weight.detach().clone()
        self._weight = weakref.ref(weight)
        self._version = _version(weight) if trust_version else None

    @property
    def is_orphan(self) -> bool:
        return self._weight() is None

    def matches(self, weight: Tensor) -> bool:
        if self._version is not None and self._version == _version(weight) and self._weight() is weight:
            return True
        if weight.shape != self.value.shape or not _same_bytes(weight, self.value):
            return False
        if self._version is not None and self._weight() is weight:
            self._version = _version(weight)
        return True


def _version(weight: Tensor) -> Any:
    return None if weight.is_inference() else (torch_internals.version(weight), weight.data_ptr())


def _same_bytes(weight: Tensor, copy: Tensor) -> bool:
    """A clone is dense, and so is any tensor with its strides. Here, NaN equals itself."""
    if weight.stride() != copy.stride():
        weight, copy = weight.contiguous(), copy.contiguous()
    if not weight.is_cpu:
        weight, copy = (x.detach().as_strided([x.numel()], [1]).view(torch.uint8) for x in (weight, copy))
        return torch.equal(weight, copy)
    return not copy.nbytes or _memcmp(weight.data_ptr(), copy.data_ptr(), copy.nbytes) == 0
