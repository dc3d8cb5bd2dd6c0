"""Shape functions for the fake-quantize ops, without which torch.export cannot give them a dynamic size."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from quantir.torch_internals import has_kernel


def _value(x: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(x)


def _value_and_mask(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)


_KERNELS = {
    "fake_quantize_per_tensor_affine_cachemask": _value_and_mask,
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams": _value_and_mask,
    "fake_quantize_per_channel_affine_cachemask": _value_and_mask,
    "_fake_quantize_learnable_per_tensor_affine": _value,
    "_fake_quantize_learnable_per_channel_affine": _value,
}


@functools.cache
def register_missing_shape_functions() -> torch.library.Library:
    """Only tensors without data reach these kernels. They stay registered as long as the result is cached."""
    library = torch.library.Library("aten", "IMPL", "Meta")
    for name, kernel in _KERNELS.items():
        if not has_kernel(f"aten::{name}", "Meta"):
            library.impl(name, kernel)
    return library
