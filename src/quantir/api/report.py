"""How each matmul and convolution of a compiled model runs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from quantir.runtime.program import Contraction
from quantir.tables import format_table


@dataclass(frozen=True, repr=False)
class Report:
    """Prints as a table. Iterating gives the contractions, and `"text" in report` searches the table."""

    contractions: tuple[Contraction, ...]

    def __repr__(self) -> str:
        if not self.contractions:
            return "The model has no matmul or convolution."
        headings = ["node", "op", "shape", "arithmetic", "kernel", "why"]
        rows = [[c.node, c.op, c.shape, "integer" if c.integer else "float", c.kernel, c.why] for c in self]
        columns = len(headings) if any(c.why for c in self) else -1
        return format_table(headings[:columns], [row[:columns] for row in rows])

    def __contains__(self, item: object) -> bool:
        return item in str(self) if isinstance(item, str) else item in self.contractions

    def __iter__(self) -> Iterator[Contraction]:
        return iter(self.contractions)

    def __len__(self) -> int:
        return len(self.contractions)
