"""Lays out the plots of the HTML report. The markup, inline SVG included, is in `page.html.jinja`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files

import jinja2

from quantir.accuracy.layer import LayerAccuracy, format_decibels, format_share
from quantir.tables import printable

# The plotting area, in the units of the SVG's view box.
LEFT, RIGHT, TOP = 56, 950, 10


@dataclass(frozen=True)
class Axis:
    """A vertical axis over round numbers, drawn from `TOP` down to `bottom`."""

    ticks: tuple[float, ...]
    bottom: int

    @classmethod
    def covering(cls, values: Sequence[float | None], bottom: int) -> Axis:
        finite = [0.0, *(value for value in values if value is not None and math.isfinite(value))]
        low, high = min(finite), max(finite)
        rough = (high - low) / 5 or 1.0
        unit = 10 ** math.floor(math.log10(rough))
        step = next(unit * multiple for multiple in (1, 2, 5, 10, 20) if unit * multiple >= rough)
        first = math.floor(low / step)
        last = max(math.ceil(high / step), first + 1)
        return cls(tuple(index * step for index in range(first, last + 1)), bottom)

    def y(self, value: float) -> float:
        """Infinite values land on the ends."""
        fraction = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.bottom - (self.bottom - TOP) * min(max(fraction, 0), 1), 1)


@dataclass(frozen=True, eq=False)
class Column:
    """The strip that a layer has in every plot."""

    layer: LayerAccuracy
    rank: int
    share: float
    is_offender: bool


def render(title: str, findings: Sequence[str], columns: Sequence[Column]) -> str:
    width, layers = (RIGHT - LEFT) / len(columns), [column.layer for column in columns]
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(decibels=format_decibels, share=format_share, printable=printable)
    template = environment.from_string((files(__package__) / "page.html.jinja").read_text(encoding="utf-8"))
    return template.render(
        title=title,
        findings=findings,
        columns=columns,
        width=width,
        left=LEFT,
        right=RIGHT,
        top=TOP,
        x={column: LEFT + (at + 0.5) * width for at, column in enumerate(columns)},
        share_axis=Axis.covering([100 * column.share for column in columns], 150),
        error_axis=Axis.covering([db for each in layers for db in (each.local_db, each.accumulated_db)], 220),
        # It reaches 1% at least, so that a few stray values do not look like a fault.
        clipped_axis=Axis.covering([max(100 * (each.clipped or 0), 1) for each in layers], 120),
    )
