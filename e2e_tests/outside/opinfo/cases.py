"""A case for each op of PyTorch's `op_db` and each of four dtypes that it has. It holds several samples."""

from __future__ import annotations

import functools
import random
from collections.abc import Iterator
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo

from ...framework import Allowance, Case, Example
from .samples import Samples, draw_samples

KINDS = (
    ((torch.float32,), 12),
    ((torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8), 4),
    ((torch.bool,), 4),
    ((torch.float16, torch.bfloat16, torch.float64), 4),
)
"""Each op gets one dtype of each kind, drawn by its name, with up to this many samples."""


def _allowance(op: Any, dtype: torch.dtype) -> Allowance:
    eps = torch.finfo(dtype if dtype.is_floating_point else torch.float32).eps
    error = eps * (2 if dtype in (torch.float16, torch.bfloat16) else 32)
    if isinstance(op, UnaryUfuncInfo | BinaryUfuncInfo):
        return Allowance("the last bits of a function differ", absolute=eps, proportional=error)
    return Allowance("sums are taken in another order", absolute=error, relative=error)


def _build(op: Any, dtype: torch.dtype, count: int) -> Example:
    return Samples(draw_samples(op, dtype, count), _allowance(op, dtype)).example()


def _cases(op: Any) -> Iterator[Case]:
    for dtypes, count in KINDS:
        if supported := [dtype for dtype in dtypes if dtype in op.supported_dtypes("cpu")]:
            dtype = random.Random(op.full_name).choice(supported)
            name = f"{op.full_name}-{str(dtype).removeprefix('torch.')}"
            build = functools.partial(_build, op, dtype, count)
            yield Case(name, "opinfo", build, allowance=_allowance(op, dtype))


# The jiterator ops claim dtypes on every device, but run only on CUDA.
CASES = [case for op in op_db if not op.name.startswith("jiterator") for case in _cases(op)]
