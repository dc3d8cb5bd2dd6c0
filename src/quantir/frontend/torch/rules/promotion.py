"""What the rules for elementwise ops share. They promote explicitly, so torch-mlir sees one dtype."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch_mlir import ir

from quantir.frontend.torch.dtypes import CARRIERS, FLOAT8
from quantir.frontend.torch.tracer import Tracer
from quantir.ir import builders
from quantir.ir.types import element_of


def as_dtype(operand: Any, dtype: torch.dtype) -> Tensor:
    """A tensor or number as a tensor of `dtype`, or of one that torch-mlir knows and that holds it."""
    if not isinstance(operand, Tensor):
        operand = torch.scalar_tensor(operand, dtype=dtype)
    elif operand.dtype != dtype:
        operand = operand.to(dtype)
    return operand.to(torch.float32 if dtype in FLOAT8 else torch.int64) if dtype in CARRIERS else operand


def as_real(x: Tensor) -> Tensor:
    """The operand of a function such as `exp`, whose result is a float whatever it is given."""
    return x if x.is_floating_point() else x.to(torch.get_default_dtype())


def scalar_op(t: Tracer, build: Callable[..., ir.Value], *operands: Tensor) -> Tensor:
    """An op of the arith or math dialect on tensors of one dtype, where torch-mlir has no exact one."""
    shape = torch.broadcast_shapes(*(operand.shape for operand in operands))
    values = [t.builtin(operand) for operand in (operands[0].expand(shape), *operands[1:])]
    return t.traced(builders.elementwise(values, element_of(values[0]), build), shape, operands[0].dtype)
