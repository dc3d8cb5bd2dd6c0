"""The parameters that both subroutines have, and how the first leaves its result for the second."""

from __future__ import annotations

from dataclasses import dataclass

from torch_mlir import ir

from quantir.backends.cpu.codegen.emitter import Emitter
from quantir.backends.cpu.codegen.frame import Argument
from quantir.backends.cpu.contractions.guarded import STEPS_PER_MASK, STEPS_PER_RUN, run_lengths
from quantir.backends.cpu.contractions.microkernels import MicroKernel
from quantir.backends.cpu.contractions.tiling import MOST_ROWS
from quantir.loops.expr import I8, I16, I64, index_of
from quantir.loops.index import Index, Indexable, index
from quantir.loops.tensors import Load, Tensor

ROWS = [Tensor((), I8) for _ in range(MOST_ROWS)]
OFFSETS = Tensor((), I64)
"""Where each run lies in a window."""

MASKS, WIDENED = Tensor((), I64), Tensor((), I16)

STEPS_PER_BLOCK = 2 * STEPS_PER_RUN
"""The steps that are tested at once, which make a byte of each mask."""


def mask_words(steps: Indexable) -> Index:
    return index(steps).ceil_div(STEPS_PER_MASK)


@dataclass(frozen=True)
class TileSubroutine:
    """Unless the rows are `windows`, each lies in one piece."""

    kernel: MicroKernel
    rows: int
    steps: Index
    windows: bool

    @property
    def parameters(self) -> list[Argument]:
        return [*ROWS[: self.rows], MASKS, WIDENED, *[OFFSETS] * self.windows]

    @property
    def run_lengths(self) -> tuple[int, ...]:
        return run_lengths(self.steps.estimate())

    @property
    def scratch_sizes(self) -> tuple[Index, Index]:
        """The elements of `MASKS` and of `WIDENED`."""
        words = mask_words(self.steps)
        return words * len(self.masks(0)), words * (STEPS_PER_MASK * self.kernel.group * self.rows)

    def masks(self, word: Indexable) -> list[Load]:
        """With a bit for each step: whether its run might overflow, for each length, or it might saturate.

        A step is in one only if it is in those before.
        """
        count = len(self.run_lengths) + 1
        return [MASKS[(index(word) * count + test,)] for test in range(count)]

    def start_of(self, emit: Emitter, row: int, run: Index, step: Indexable = 0) -> ir.Value:
        """The address of a step of a run."""
        start = index_of(OFFSETS[(run,)]) if self.windows else run * (STEPS_PER_RUN * self.kernel.group)
        return emit.address(ROWS[row][(start + index(step) * self.kernel.group,)])

    def widened(self, row: int, step: Index, half: int) -> Load:
        """The first and third activation of a wide step, or for `half` 1 the second and fourth."""
        line = (step // STEPS_PER_BLOCK * self.rows + row) * 2 + half
        return WIDENED[((line * STEPS_PER_BLOCK + step % STEPS_PER_BLOCK) * 2,)]
