"""The accuracy report as data, and as text.

Errors are signal-to-noise ratios in decibels: higher is better, 20 dB is an error of 10%, and 40 dB one of
1%.
"""

from __future__ import annotations

import math
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from quantir.accuracy import page
from quantir.accuracy.layer import CompiledCheck as CompiledCheck  # Stored pickles name it here.
from quantir.accuracy.layer import LayerAccuracy, format_decibels, format_share
from quantir.api.model_files import check_spares
from quantir.files import atomic_write
from quantir.tables import format_table, printable


@dataclass(frozen=True, repr=False)
class AccuracyReport:
    """The quantized `layers`, in the order in which they run, and the whole model's error, `output_db`."""

    layers: tuple[LayerAccuracy, ...]
    output_db: float
    batches: int
    notes: tuple[str, ...] = ()
    sources: tuple[Path, ...] = field(default=(), compare=False)
    """The models and data that were read, which `save_html` does not replace."""

    def ranked(self) -> list[LayerAccuracy]:
        """The layers in the order in which to leave them in higher precision."""
        return sorted(self.layers, key=lambda layer: layer.ranking_db)

    def shares(self) -> dict[str, float]:
        """Each layer's part of the sum of the errors that the layers cause one at a time."""
        # Clamped, so that layers whose error is infinite share it and the others get none.
        powers = {layer.name: 10 ** (-min(max(layer.ranking_db, -300), 300) / 10) for layer in self.layers}
        total = sum(powers.values())
        return {name: power / total for name, power in powers.items()}

    def main_offenders(self) -> list[LayerAccuracy]:
        """The fewest layers that cause half of the error."""
        shares, chosen, covered = self.shares(), [], 0.0
        for layer in self.ranked():
            if covered < 0.5:
                chosen.append(layer)
                covered += shares[layer.name]
        return chosen

    def mismatches(self) -> list[LayerAccuracy]:
        """The layers that Quantir computes differently from the simulation, or does not compile."""
        return [layer for layer in self.layers if layer.compiled and not layer.compiled.matches]

    def findings(self) -> list[str]:
        """What the numbers come to, in sentences."""
        count, worst = len(self.layers), self.main_offenders()
        share = sum(self.shares()[layer.name] for layer in worst)
        names = ", ".join(layer.name for layer in worst[:5]) + (", ..." if len(worst) > 5 else "")
        batches = "1 batch" if self.batches == 1 else f"{self.batches} batches"
        sentences = [
            f"The quantized model is {self.output_db:.1f} dB from the float one, over {batches}.",
            f"{share:.0%} of the error comes from {len(worst)} of {count} quantized layers: {names}",
        ]
        if any(layer.compiled for layer in self.layers):
            mismatches = self.mismatches()
            sentences.append(
                f"{count - len(mismatches)} of {count} compiled layers match the simulated ones."
            )
            sentences += [f"{each.name}: {each.compiled.detail}" for each in mismatches if each.compiled]
        return [*sentences, *self.notes]

    def table(self, top: int | None = None) -> str:
        """The `top` layers, or all of them, worst first, and the findings."""
        shares = self.shares()
        rows = [
            (
                rank,
                layer.name,
                layer.op,
                f"{shares[layer.name]:.1%}",
                *map(format_decibels, (layer.output_db, layer.local_db, layer.accumulated_db)),
                format_share(layer.clipped),
                layer.compiled or "-",
            )
            for rank, layer in enumerate(self.ranked()[:top], 1)
        ]
        headings = ("#", "layer", "op", "share", "output dB", "local dB", "so far dB", "clipped", "compiled")
        lines = [format_table(headings, rows, align="><<>>>>>")]
        if hidden := len(self.layers) - len(rows):
            lines.append(f"... and {hidden} more")
        return "\n".join([*lines, "", *map(printable, self.findings())])

    def __repr__(self) -> str:
        return self.table()

    def to_dict(self) -> dict[str, Any]:
        """Data for JSON, which has no infinity: that becomes the string "inf" or "-inf"."""

        def fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            return {k: str(v) if isinstance(v, float) and not math.isfinite(v) else v for k, v in pairs}

        data = asdict(self, dict_factory=fields)
        del data["sources"]
        return data | {"ranked": [layer.name for layer in self.ranked()]}

    def html(self, title: str = "Accuracy report") -> str:
        """One page with plots, which loads nothing and runs no script."""
        shares, offenders = self.shares(), len(self.main_offenders())
        ranks = {layer.name: rank for rank, layer in enumerate(self.ranked(), 1)}
        columns = [
            page.Column(each, ranks[each.name], shares[each.name], ranks[each.name] <= offenders)
            for each in self.layers
        ]
        return page.render(title, self.findings(), columns)

    def save_html(self, path: str | os.PathLike[str], title: str = "Accuracy report") -> None:
        check_spares(path, self.sources)
        with atomic_write(path) as file:
            file.write(self.html(title).encode(errors="backslashreplace"))
