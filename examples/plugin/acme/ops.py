"""An op, with its shape rule and its meaning."""

from dataclasses import dataclass

import numpy as np

from quantir import ShapeError
from quantir.arithmetic import Array
from quantir.graph.op import Op, Type, Value


@dataclass(frozen=True)
class Deadzone(Op):
    """`input - clip(input, -width, width)`: zero near zero, and a line of slope 1 beyond."""

    width: float

    name = "acme_deadzone"
    axis_fields = ()  # It names no axis, so it works in any layout.

    def infer(self, input: Value) -> Type:
        if input.dtype != np.float32 or self.width < 0:
            raise ShapeError("it takes float32, and a width that is not negative")
        return input.shape, input.dtype

    def evaluate(self, x: Array) -> Array:
        return x - x.clip(-self.width, self.width)
