"""What the rules for elementwise ops share. They promote explicitly, so the graph's ops see one dtype."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from quantir.frontend.torch.dtypes import FLOAT8


def as_dtype(operand: Any, dtype: torch.dtype) -> Tensor:
    """A tensor or number as a tensor of `dtype`, or for a float8 as float32."""
    if not isinstance(operand, Tensor):
        operand = torch.scalar_tensor(operand, dtype=dtype)
    elif operand.dtype != dtype:
        operand = operand.to(dtype)
    return operand.float() if dtype in FLOAT8 else operand


def as_real(x: Tensor) -> Tensor:
    """The operand of a function such as `exp`, whose result is a float whatever it is given."""
    return x if x.is_floating_point() else x.to(torch.get_default_dtype())
