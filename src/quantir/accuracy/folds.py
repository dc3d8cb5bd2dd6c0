"""Translates between a float layer's values and those of a quantized layer whose channels were rescaled.

    float        x ------------------> layer ------------------> y
    quantized    x -> fold.input ----> layer -> fold.restored -> y, with the layer's error

The quantizer folds such rescalings into norms and earlier layers, and leaves a record of them in the model.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch

from quantir.arithmetic import Array
from quantir.errors import InvalidModelError, UsageError
from quantir.quantizer.rescalings import Rescaling, from_text


@dataclass(frozen=True)
class Fold:
    """What takes the float layer's input and output to the quantized one's. The channels are on `axis`."""

    name: str = ""
    axis: int = -1
    inputs: Rescaling = field(default_factory=Rescaling)
    outputs: Rescaling = field(default_factory=Rescaling)

    def input(self, x: Array) -> Array:
        """What the quantized layer takes where the float one takes `x`."""
        divisor, shift = self._vectors(self.inputs, x)
        return ((x - shift) / divisor).astype(x.dtype) if self.inputs else x

    def output(self, y: Array) -> Array:
        """What the quantized layer should give where the float one gives `y`."""
        divisor, shift = self._vectors(self.outputs, y)
        return ((y - shift) / divisor).astype(y.dtype) if self.outputs else y

    def restored(self, y: Array) -> Array:
        """The quantized layer's output `y` in the float model's terms."""
        divisor, shift = self._vectors(self.outputs, y)
        return (y * divisor + shift).astype(y.dtype) if self.outputs else y

    def restored_step(self, step: float | Array, y: Array) -> Array:
        """The same for the distance between the values that `y` may take, which then varies by channel."""
        return step * self._vectors(self.outputs, y)[0]

    def _vectors(self, rescaling: Rescaling, x: Array) -> tuple[Array, Array]:
        """The divisor and the shift, shaped to broadcast against `x`."""

        def along_axis(vector: torch.Tensor | None, neutral: float) -> Array:
            if vector is None:
                return np.array(neutral, np.float32)
            if x.ndim < -self.axis or x.shape[self.axis] != len(vector):
                raise _misfit(f"`{self.name}` has {len(vector)} channels there, but meets a shape {x.shape}")
            return vector.numpy().reshape(-1, *[1] * (-1 - self.axis))

        return along_axis(rescaling.divisor, 1.0), along_axis(rescaling.shift, 0.0)


def _misfit(reason: str) -> UsageError:
    return UsageError(
        f"The quantized model's record of its rescaled channels does not fit the float model: {reason}. "
        "Compare it with the model that it was made from."
    )


def read_folds(record: str | None, axes: Mapping[str, int], prefix: str = "") -> dict[str, Fold]:
    """By layer. `axes` has the channels' axis for each layer of the float model, counted from the end.

    `prefix` is the path of the submodule that holds the record.
    """
    folds = {}
    for key, rescalings in ({} if record is None else from_text(record)).items():
        if (name := ".".join(filter(None, (prefix, key)))) not in axes:
            raise _misfit(f"that has no layer `{name}`")
        if not all(map(_is_invertible, rescalings)):
            raise InvalidModelError(
                f"The model's record of its rescaled channels is damaged: `{name}` has a divisor that is not "
                "positive, or a value that is not finite."
            )
        folds[name] = Fold(name, axes[name], *rescalings)
    return folds


def _is_invertible(rescaling: Rescaling) -> bool:
    logarithm = None if rescaling.divisor is None else rescaling.divisor.log()
    return all(each is None or each.isfinite().all() for each in (logarithm, rescaling.shift))
