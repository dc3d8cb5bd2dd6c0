"""What a program's host code can ask for during one call. Saved models use these names, so they stay."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from quantir.errors import InputError, OutOfMemoryError
from quantir.runtime.triton.code import NO_FAULT
from quantir.runtime.triton.kernels import Extents, Launcher


@dataclass
class Call:
    """The first word of `table` records a fault.

    In a program that can be replayed, `inputs` and `outputs` are its other words, which hold their addresses.
    """

    device: torch.device
    kernels: Sequence[Launcher]
    weights: Sequence[torch.Tensor]
    faults: Sequence[str]
    table: torch.Tensor
    inputs: Sequence[torch.Tensor]
    outputs: Sequence[torch.Tensor] = ()
    launches: int = field(default=0, init=False)

    def launch(self, kernel: int, extents: Extents, *arguments: Any) -> None:
        if min(extents) > 0:
            self.kernels[kernel](extents, arguments)
            self.launches += 1

    def empty(self, dtype: str, *shape: int) -> torch.Tensor:
        return allocate(self.device, dtype, shape)

    def append(self, buffer: torch.Tensor, used: int, rows: torch.Tensor) -> torch.Tensor:
        """A buffer with the first `used` elements of `buffer`, and then `rows`. It doubles when full."""
        buffer, end = buffer.view(-1), used + rows.numel()
        if end > buffer.numel():
            full, buffer = buffer, self.empty(str(buffer.dtype).removeprefix("torch."), 2 * end)
            buffer[:used].copy_(full[:used])
        buffer[used:end].copy_(rows.view(-1))
        return buffer

    def read(self, scalar: torch.Tensor) -> int:
        """Wait for a number that a kernel has computed."""
        self.check_faults()
        return int(scalar.item())

    def check_faults(self) -> None:
        if self.faults and (fault := int(self.table[0].item())) != NO_FAULT:
            raise InputError(self.faults[fault])

    def fail(self, message: str) -> None:
        """A kernel's fault comes first, since it may be the cause."""
        self.check_faults()
        raise InputError(message)


def allocate(device: torch.device, dtype: str, shape: Sequence[int]) -> torch.Tensor:
    try:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=device)
    except (RuntimeError, TypeError) as error:
        if device.type != "cpu" and isinstance(error, torch.AcceleratorError):
            raise
        raise OutOfMemoryError(
            "There is not enough memory to run the model on inputs of these sizes."
        ) from error
