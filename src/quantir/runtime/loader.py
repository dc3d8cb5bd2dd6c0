"""From a program to something that runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from quantir import extras
from quantir.runtime.cpu import CpuExecutable
from quantir.runtime.program import Program
from quantir.runtime.signature import Signature
from quantir.runtime.tensors import Tensor


class Executable(Protocol):
    def run(self, inputs: Sequence[Tensor], threads: int, /) -> Sequence[Any]:
        """Run on the results of `tensors.check_input`, whose shapes have been checked too.

        Each output is fresh: a NumPy array whose elements have the right width, or a device tensor with
        `__dlpack__`. Calls may come from several threads at once.
        """


def link(program: Program, signature: Signature) -> Executable:
    """Put the program on its device, or raise `UnavailableError` if this machine cannot run it."""
    if program.backend == "cpu":
        return CpuExecutable(program, signature)
    executable: Executable = extras.require("quantir.runtime.gpu").GpuExecutable(program, signature)
    return executable
