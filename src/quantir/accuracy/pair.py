"""A float model and its quantized form, with their layers matched, in terms that suit any framework."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from quantir.accuracy.folds import Fold
from quantir.arithmetic import Array
from quantir.quantizer.calibration import Batch


@dataclass(frozen=True)
class Layer:
    """A matmul, convolution or embedding with the quantizers around it: a function from floats to floats."""

    name: str
    op: str


@dataclass(frozen=True)
class Call:
    """What one use of a layer took and gave."""

    inputs: tuple[Any, ...]
    output: Array


@dataclass(frozen=True)
class Trace:
    """A model's float outputs, and each layer's calls, in order. A shared layer has several."""

    outputs: list[Array]
    calls: dict[Layer, list[Call]]


@dataclass(frozen=True)
class Simulation:
    """The output of a quantized layer as its own framework computes it.

    `clipped` has, for each quantizer of activations, the share of values beyond its range. `step` is the
    distance between neighbouring values of an output that is quantized again, and otherwise 0.
    """

    output: Array
    clipped: Sequence[float] = ()
    step: float | Array = 0.0


class Pair(ABC):
    """`notes` tell the user of any layers that could not be paired.

    A quantized layer's outputs are given as it computes them, and its entry in `folds` translates them.
    """

    notes: list[str]
    folds: dict[Layer, Fold]

    @abstractmethod
    def trace(self, batch: Batch) -> tuple[Trace, Trace]:
        """Run the float model and the quantized one. Only the first's calls keep their inputs."""

    @abstractmethod
    def perturb(self, batch: Batch, layer: Layer, errors: Sequence[Array]) -> list[Array]:
        """The float model's outputs when `errors` are added to the results of the calls of `layer`."""

    @abstractmethod
    def simulate(self, layer: Layer, call: Call) -> Simulation:
        """Run the quantized layer alone, on its form of the inputs of a call of the float one."""

    @abstractmethod
    def run_compiled(self, layer: Layer, call: Call) -> Array:
        """The same, compiled by Quantir."""
