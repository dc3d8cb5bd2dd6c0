"""What a back end hands to the runtime."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantir.runtime.signature import MAIN, Signature

ALIGNMENT = 64
"""Of each weight. The native runtime's `QUANTIR_ALIGNMENT` is the same."""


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
    """One step of a program, with the work it does (0 where that depends on dynamic sizes).

    Steps with the same code share its `symbol`.
    """

    node: str
    description: str
    integer: bool = False
    multiply_adds: int = 0
    bytes_moved: int = 0
    entry_point: str = MAIN
    tasks: int = 0
    symbol: str = ""


@dataclass(frozen=True)
class WorkingMemory:
    """The most bytes that an entry point asks for, where no size varies: in each slot, and on each thread."""

    entry_point: str
    slots: tuple[int, ...]
    scratch: int


@dataclass(frozen=True)
class Level:
    """The fields of a `Program` that depend on its target."""

    target: str
    code: bytes = field(repr=False)
    contractions: tuple[Contraction, ...]
    features: tuple[str, ...]
    slots: int
    kernels: tuple[Kernel, ...]
    faults: tuple[str, ...]
    memory: tuple[WorkingMemory, ...]


@dataclass(frozen=True)
class Program:
    """The compiled code of one or more entry points, and the packed weights that they share.

    It never changes: state belongs to the caller. A program with a single entry point need not list it.

    For the CPU, `code` holds relocatable objects for the target named `target`, which needs the CPU
    `features`. It asks for `slots` blocks of working memory, and reports a failure as an index into `faults`.

    `alternatives` hold the same entry points for other targets, and read the same weights.

    `attachments` are named bytes saved with the program, for whoever drives it. They change no result.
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
    attachments: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    memory: tuple[WorkingMemory, ...] = ()
    alternatives: tuple[Level, ...] = ()

    @property
    def levels(self) -> list[Level]:
        """Its own and its alternatives. Those that need less of a CPU, and so are slower, come first."""
        own = Level(**{each.name: getattr(self, each.name) for each in fields(Level)})
        return sorted((own, *self.alternatives), key=lambda level: (len(level.features), level.target))

    def at(self, level: Level) -> Program:
        """The same program, with one of its `levels` as its own, and the others as alternatives."""
        others = tuple(each for each in self.levels if each.target != level.target)
        return replace(self, **vars(level), alternatives=others)

    def signatures_from(self, first: Signature) -> list[Signature]:
        """Those of all its entry points. `first` leads, and stands for the one of its name."""
        return [first, *(each for each in self.entry_points if each.name != first.name)]

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickled weights are aligned here, once, or else each entry point would make its own copy."""
        vars(self).update({"attachments": {}} | state, weights=aligned_weights(state["weights"]))


def aligned_weights(weights: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """`weights`, copied if they do not start on a multiple of `ALIGNMENT`."""
    if weights.ctypes.data % ALIGNMENT == 0:
        return weights
    memory = np.empty(weights.size + 2 * ALIGNMENT, np.uint8)
    placed = memory[-memory.ctypes.data % ALIGNMENT :][: weights.size]
    placed[:] = weights
    return placed
