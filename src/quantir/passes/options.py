"""What a pass is, and the options that all passes share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch_mlir import ir


@dataclass(frozen=True)
class PipelineOptions:
    """`precompute_scales` computes a weight's abs-max, scale and codes at compile time, not on every call."""

    precompute_scales: bool = True


Pass = Callable[[ir.Module, PipelineOptions], None]
"""Runs in the module's context."""


def pass_name(function: Pass) -> str:
    """What the command line calls a pass."""
    return function.__name__.replace("_", "-")
