"""The two kinds of kernel, each ready to be emitted as a function that runs one task."""

from __future__ import annotations

import math

from quantir.backends.cpu.contractions.packed import PackedContraction
from quantir.loops.index import ONE, Index
from quantir.loops.nests import LoopKernel, TiledNest


class TiledKernel(TiledNest[PackedContraction]):
    """A tiled nest, cut into tasks."""

    @property
    def blocks(self) -> dict[str, Index]:
        """How many tasks there are along each loop, from the outermost to the innermost."""
        lead = self.contractions[0]
        counts = {
            "batch": ONE if lead.all_batches else lead.batch.size,
            "rows": lead.row.size.ceil_div(lead.tile.rows * lead.blocking.tiles),
            "columns": lead.rhs.panel.size.ceil_div(lead.blocking.panels),
        }
        return {loop: counts[loop] for loop in lead.blocking.order}

    @property
    def tasks(self) -> Index:
        return math.prod(self.blocks.values(), start=ONE)


Kernel = LoopKernel | TiledKernel
