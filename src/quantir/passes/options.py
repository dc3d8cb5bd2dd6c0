"""What a pass is, and the options that all passes share."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import KW_ONLY, dataclass

from torch_mlir import ir

from quantir.errors import UsageError


@dataclass(frozen=True)
class PipelineOptions:
    """`precompute_scales` computes a weight's abs-max, scale and codes at compile time, not on every call.

    `fixed_point` asks for integer arithmetic throughout. `backend` names the one that the module is for.
    """

    precompute_scales: bool = True
    fixed_point: bool = False
    backend: str = "cpu"

    def flags(self) -> list[str]:
        """What tells `quantir-opt` the same."""
        switches = {"--no-precompute-scales": not self.precompute_scales, "--fixed-point": self.fixed_point}
        return [flag for flag, is_set in switches.items() if is_set]


Pass = Callable[[ir.Module, PipelineOptions], None]
"""Runs in the module's context."""


@dataclass(frozen=True)
class Placed:
    """A pass with a place in the pipeline: `before` or `after` a pass, or `after` a stage.

    A pass that runs twice is met the first time. With `backends`, it runs only for those.
    """

    function: Pass
    _: KW_ONLY
    before: str | None = None
    after: str | None = None
    backends: Collection[str] | None = None

    def __post_init__(self) -> None:
        if (self.before is None) == (self.after is None):
            raise UsageError(f"Give the pass {pass_name(self)} one of `before` and `after`.")
        if isinstance(self.backends, str):
            object.__setattr__(self, "backends", (self.backends,))

    def __call__(self, module: ir.Module, options: PipelineOptions) -> None:
        self.function(module, options)


def pass_name(each: Pass) -> str:
    """What the command line calls a pass."""
    return (each.function if isinstance(each, Placed) else each).__name__.replace("_", "-")
