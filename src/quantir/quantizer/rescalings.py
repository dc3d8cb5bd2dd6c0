"""A change to each channel of a tensor, and the record of those that were folded into a model.

After a fold, a layer's input or output is no longer the float model's, though the model's outputs are.
The record lets the accuracy report compare such layers. Nothing needs it to run the model.
"""

import base64
import json
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from quantir.errors import InvalidModelError

_TYPES = {"divisor": "<f2", "shift": "<f4"}


@dataclass(frozen=True)
class Rescaling:
    """Takes each channel from x to (x - shift) / divisor."""

    divisor: torch.Tensor | None = None
    shift: torch.Tensor | None = None

    def __bool__(self) -> bool:
        return self.divisor is not None or self.shift is not None

    def of(self, channels: slice) -> "Rescaling":
        return Rescaling(*(None if each is None else each[channels] for each in (self.divisor, self.shift)))

    def __call__(self, x: torch.Tensor, axis: int = -1, offset: float = 0.0) -> torch.Tensor:
        """A model that adds an `offset` to x before using it gets that sum rescaled."""
        if not self:
            return x
        y = x.movedim(axis, -1).float() + offset
        y = y if self.shift is None else y - self.shift
        y = y if self.divisor is None else y / self.divisor
        return (y - offset).movedim(-1, axis).to(x.dtype)


# By layer: what takes its input in the float model to that in the quantized one, and likewise its output.
Folds = Mapping[str, tuple[Rescaling, Rescaling]]


def as_text(folds: Folds) -> str:
    """JSON, with each distinct vector once and in base64."""
    vectors: dict[str, int] = {}

    def numbers(rescaling: Rescaling) -> dict[str, int]:
        parts = {
            key: each.numpy().astype(_TYPES[key]) for key, each in vars(rescaling).items() if each is not None
        }
        return {
            key: vectors.setdefault(base64.b64encode(x.tobytes()).decode(), len(vectors))
            for key, x in parts.items()
        }

    layers = {name: list(map(numbers, pair)) for name, pair in folds.items()}
    return json.dumps({"layers": layers, "vectors": list(vectors)})


def from_text(text: str) -> Folds:
    def rescaling(numbers: Mapping[str, int]) -> Rescaling:
        parts = {
            key: np.frombuffer(base64.b64decode(record["vectors"][n]), _TYPES[key])
            for key, n in numbers.items()
        }
        return Rescaling(**{key: torch.from_numpy(each.astype(np.float32)) for key, each in parts.items()})

    try:
        record = json.loads(text)
        return {name: (rescaling(first), rescaling(last)) for name, (first, last) in record["layers"].items()}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InvalidModelError(
            f"The model's record of its rescaled channels is damaged: {error!r}"
        ) from error
