"""The three kinds of kernel. Each runs as a grid of programs, and a program works on lanes."""

from __future__ import annotations

from dataclasses import dataclass

from quantir.loops.index import Index, Var
from quantir.loops.nests import LoopKernel, Nest, TiledContraction, TiledNest
from quantir.runtime.triton.code import Tile


class LaneVar(Var):
    """A reduction's loop that is spread over the lanes of `block`, one of `code.BLOCKS`."""

    def __init__(self, size: Index, block: str) -> None:
        super().__init__(size)
        self.block = block


@dataclass(frozen=True)
class NestKernel(LoopKernel):
    """A program makes the stores of `body` for a tile of rows and columns. No nest reads another's result.

    If a reduction runs over `column` itself, a tile holds whole rows.
    """

    column: Var
    tiles: tuple[Tile, ...]

    @property
    def nests(self) -> list[Nest]:
        return [each for each in self.body if isinstance(each, Nest)]


@dataclass(frozen=True)
class RoutineKernel(LoopKernel):
    """A program of one warp runs the instructions of a row, after `prologue` has run for all rows."""

    prologue: NestKernel | None = None


@dataclass(frozen=True)
class DotKernel(TiledNest[TiledContraction]):
    """A program computes a tile of sums on matrix instructions. A call with one row runs `one_row`."""

    tiles: tuple[Tile, ...]
    one_row: NestKernel | None = None


Kernel = NestKernel | RoutineKernel | DotKernel
