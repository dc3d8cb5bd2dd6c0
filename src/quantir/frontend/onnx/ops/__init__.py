"""The translation of each operator, by domain and name."""

from quantir.frontend.onnx.builder import Operator
from quantir.frontend.onnx.ops import (
    attention,
    blockwise,
    contractions,
    einsum,
    elementwise,
    fused,
    indexing,
    movement,
    ordering,
    qoperators,
    quantization,
    recurrent,
    reductions,
    resize,
    scatter,
    sequences,
    windows,
)

_STANDARD = (
    contractions,
    einsum,
    elementwise,
    indexing,
    movement,
    ordering,
    qoperators,
    quantization,
    recurrent,
    reductions,
    resize,
    scatter,
    sequences,
    windows,
)
_MICROSOFT = (attention, blockwise, fused, qoperators, recurrent)
_IN_BOTH = ("DequantizeLinear", "QuantizeLinear", "Trilu")

OPERATORS: dict[tuple[str, str], Operator] = {
    ("", name): operator for module in _STANDARD for name, operator in module.OPERATORS.items()
}
OPERATORS |= {("com.microsoft", name): OPERATORS["", name] for name in _IN_BOTH}
OPERATORS |= {
    ("com.microsoft", name): operator
    for module in _MICROSOFT
    for name, operator in module.MICROSOFT_OPERATORS.items()
}
