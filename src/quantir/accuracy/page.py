"""Lays out the plots of the HTML report. The markup, inline SVG included, is in `page.html.jinja`."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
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


@dataclass(frozen=True)
class Column:
    """The strip that a layer has in every plot."""

    layer: LayerAccuracy
    rank: int
    share: float
    is_offender: bool
    x: float


def render(
    title: str,
    findings: Sequence[str],
    layers: Sequence[LayerAccuracy],
    ranks: Mapping[str, int],
    shares: Mapping[str, float],
    offenders: int,
) -> str:
    width = (RIGHT - LEFT) / len(layers)
    columns = [
        Column(
            layer,
            ranks[layer.name],
            shares[layer.name],
            ranks[layer.name] <= offenders,
            LEFT + (at + 0.5) * width,
        )
        for at, layer in enumerate(layers)
    ]

    def axis(bottom: int, *getters: Callable[[Column], float | None]) -> Axis:
        return Axis.covering([get(column) for get in getters for column in columns], bottom)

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
        share_axis=axis(150, lambda each: 100 * each.share),
        error_axis=axis(220, lambda each: each.layer.local_db, lambda each: each.layer.accumulated_db),
        # It reaches 1% at least, so that a few stray values do not look like a fault.
        clipped_axis=axis(120, lambda each: max(100 * (each.layer.clipped or 0), 1)),
    )
