"""What the accuracy report knows of one layer."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class CompiledCheck:
    """The largest `difference` of a compiled layer from the simulated one, or the `error` that it gave."""

    matches: bool
    difference: float | None = None
    allowed: float | None = None
    error: str | None = None

    def __str__(self) -> str:
        return "fails" if self.error is not None else "matches" if self.matches else "DIFFERS"

    @property
    def detail(self) -> str:
        return self.error or f"differs by {self.difference:.3g} at most, where {self.allowed:.3g} is allowed"


@dataclass(frozen=True)
class LayerAccuracy:
    """One quantized layer against the float one.

    `local_db` is the error that the layer adds to exact inputs, and `output_db` what that error alone does to
    the model's outputs. `accumulated_db` is the error at the layer's output with the whole model quantized.
    `clipped` is the share of activations beyond the range of the layer's worst quantizer, if it has any.
    """

    name: str
    op: str
    accumulated_db: float | None
    local_db: float
    output_db: float | None
    clipped: float | None
    compiled: CompiledCheck | None

    @property
    def ranking_db(self) -> float:
        return self.local_db if self.output_db is None else self.output_db


def format_decibels(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"


def format_share(value: float | None) -> str:
    return "-" if value is None else "<0.01%" if 0 < value < 1e-4 else f"{value:.2%}"
