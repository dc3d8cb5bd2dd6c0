"""What a back end hands to the runtime."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantir.runtime import _native
from quantir.runtime.signature import MAIN, Signature


@dataclass(frozen=True)
class Contraction:
    """How one matmul or convolution of the model runs. `why` says what kept a float one from integers."""

    node: str
    op: str
    shape: str
    integer: bool
    kernel: str
    why: str = ""
    entry_point: str = MAIN


@dataclass(frozen=True)
class Kernel:
    """One step of a program, with the work it does (0 where that depends on dynamic sizes)."""

    node: str
    description: str
    integer: bool = False
    multiply_adds: int = 0
    bytes_moved: int = 0
    entry_point: str = MAIN
    tasks: int = 0


@dataclass(frozen=True)
class Program:
    """The compiled code of one or more entry points, and the packed weights that they share.

    It never changes: state belongs to the caller. A program with a single entry point need not list it.

    For the CPU, `code` holds relocatable objects for the target named `target`, which needs the CPU
    `features`. It asks for `slots` blocks of working memory, and reports a failure as an index into `faults`.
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
    entry_points: tuple[Signature, ...] = ()

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """Unpickled weights are aligned here, once, or else each entry point would make its own copy."""
        vars(self).update(fields, weights=place_weights(fields["weights"]))


def place_weights(weights: NDArray[np.uint8], guard: int = _native.GUARD_NONE) -> NDArray[np.uint8]:
    """`weights` where code can read them: aligned, and beside a guard page if one is asked for."""
    alignment = _native.QUANTIR_ALIGNMENT
    if not guard and weights.ctypes.data % alignment == 0:
        return weights
    placed = np.frombuffer(_native.Block(weights.size + -weights.size % alignment, guard), np.uint8)
    placed[: weights.size] = weights
    return placed[: weights.size]
