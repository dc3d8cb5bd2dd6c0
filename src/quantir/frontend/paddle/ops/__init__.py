"""The translation of each Paddle op, under Paddle 3's name and with its order of operands."""

from quantir.frontend.calls import Operator
from quantir.frontend.paddle.ops import elementwise, interpolation, layers, movement, windows
from quantir.frontend.paddle.ops.quantization import Quantization


def operators() -> dict[str, Operator]:
    """A table for translating one model."""
    tables = elementwise.OPERATORS | layers.OPERATORS | movement.OPERATORS | windows.OPERATORS
    return tables | interpolation.OPERATORS | Quantization().operators()
