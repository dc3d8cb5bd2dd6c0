"""What a back end hands to the runtime."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Contraction:
    """How one matmul or convolution of the model runs. `why` says what kept a float one from integers."""

    node: str
    op: str
    shape: str
    integer: bool
    kernel: str
    why: str = ""


@dataclass(frozen=True)
class Kernel:
    """One step of a program, with the work it does (0 where that depends on dynamic sizes)."""

    node: str
    description: str
    integer: bool = False
    multiply_adds: int = 0
    bytes_moved: int = 0


@dataclass(frozen=True)
class Program:
    """Compiled code and its packed weights.

    For the CPU, `code` is a relocatable object for the target named `target`, which needs the CPU `features`.
    It asks for `slots` blocks of working memory, and reports a failure as an index into `faults`.
    """

    backend: str
    target: str
    code: bytes
    weights: NDArray[np.uint8]
    contractions: tuple[Contraction, ...] = ()
    features: tuple[str, ...] = ()
    slots: int = 0
    kernels: tuple[Kernel, ...] = ()
    faults: tuple[str, ...] = ()
