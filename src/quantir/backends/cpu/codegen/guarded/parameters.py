"""The parameters that both subroutines have, and how the first leaves its result for the second."""

from __future__ import annotations

from dataclasses import dataclass

from torch_mlir import ir

from quantir.backends.cpu.codegen.emitter import Emitter
from quantir.backends.cpu.codegen.frame import Argument
from quantir.backends.cpu.contractions.guarded import STEPS_PER_MASK, STEPS_PER_RUN, run_lengths
from quantir.backends.cpu.contractions.microkernels import MicroKernel
from quantir.backends.cpu.contractions.tiling import MOST_ROWS
from quantir.loops.expr import I8, I16, I32, I64, Expr, apply, at_least, const, index_of, select, value_of
from quantir.loops.index import Index, Indexable, Symbol, Var, index
from quantir.loops.node import find
from quantir.loops.tensors import Load, Tensor

ROWS = [Tensor((), I8) for _ in range(MOST_ROWS)]
OFFSETS = Tensor((), I64)
"""Where each run lies in a window."""

MASKS, WIDENED = Tensor((), I64), Tensor((), I16)

UNCENTERED, CORRECTIONS = Tensor((), I8), Tensor((), I32)
"""The rows of an uncentered tile. Each has a term and a factor to correct its sums; a flag follows those."""

STEPS_PER_BLOCK = 2 * STEPS_PER_RUN
"""The steps that are tested at once, which make a byte of each mask."""

MORE_BLOCKS = Symbol("blocks")
"""Those of a long sum, past its first mask."""


def as_parameter(steps: Index) -> tuple[Index, list[Index]]:
    """Long sums share their subroutines. This is `steps` as those see it, and what they must be passed."""
    more, rest = divmod(steps.estimate() - STEPS_PER_MASK, STEPS_PER_BLOCK)
    if more < 0 or rest:
        return steps, []
    return index(MORE_BLOCKS) * STEPS_PER_BLOCK + STEPS_PER_MASK, [index(more)]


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
        return [*ROWS[: self.rows], *self.scratch, *[OFFSETS] * self.windows, *find(Symbol, self.steps)]

    @property
    def run_lengths(self) -> tuple[int, ...]:
        return run_lengths(self.steps.estimate())

    @property
    def scratch(self) -> dict[Tensor, Index]:
        """The parameters that are a tile's own memory, and their sizes."""
        codes = self._padded_k * self.rows
        sizes = {MASKS: mask_words(self.steps) * len(self.masks(0)), WIDENED: codes}
        uncentering = {UNCENTERED: codes, CORRECTIONS: index(2 * self.rows + 1)}
        return sizes | uncentering if self.kernel.lhs.centered else sizes

    @property
    def _padded_k(self) -> Index:
        return self.steps.ceil_div(STEPS_PER_BLOCK) * (STEPS_PER_BLOCK * self.kernel.group)

    @property
    def is_uncentered(self) -> Load:
        return CORRECTIONS[(2 * self.rows,)]

    def corrections(self, row: int) -> tuple[Load, Load]:
        """`128 * sum(u - z)` and `z`."""
        return CORRECTIONS[(2 * row,)], CORRECTIONS[(2 * row + 1,)]

    def uncentered(self, row: int, k: Indexable) -> Load:
        return UNCENTERED[(self._padded_k * row + k,)]

    def masks(self, word: Indexable) -> list[Load]:
        """With a bit for each step: whether its run might overflow, for each length, or it might saturate.

        A step is in one only if it is in those before.
        """
        count = len(self.run_lengths) + 1
        return [MASKS[(index(word) * count + test,)] for test in range(count)]

    def within(self, word: Var, mask: Expr) -> Expr:
        """`mask` without the bits past the last step."""
        last = apply("arith.shrui", const(-1, I64), value_of(word.size * STEPS_PER_MASK - self.steps))
        return mask & select(at_least(word, word.size - 1), last, last.like(-1))

    def start_of(self, emit: Emitter, row: int, run: Index, step: Indexable = 0) -> ir.Value:
        """The address of a step of a run."""
        start = index_of(OFFSETS[(run,)]) if self.windows else run * (STEPS_PER_RUN * self.kernel.group)
        return emit.address(ROWS[row][(start + index(step) * self.kernel.group,)])

    def widened(self, row: int, step: Index, half: int) -> Load:
        """The first and third activation of a wide step, or for `half` 1 the second and fourth."""
        line = (step // STEPS_PER_BLOCK * self.rows + row) * 2 + half
        return WIDENED[((line * STEPS_PER_BLOCK + step % STEPS_PER_BLOCK) * 2,)]
