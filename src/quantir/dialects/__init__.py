"""The ops of the quantir dialect. All work on builtin tensors and have no side effects.

Integers in IR have no sign. A quantization op's scheme says how to read its codes, an integer contraction has
an attribute for each operand, and other ops have `unsigned`. A zero point as wide as the codes it belongs to
has their sign; any other is signed. A dynamic size never broadcasts.

An attribute of a dynamically defined op cannot be optional, so schemes and windows are dictionaries.
`op.scheme` and `op.window` give them as dataclasses, and other attributes as plain Python values.

Reshapes, transposes, broadcasts, slices, pads and concatenations are upstream's named ops, in the tensor and
linalg dialects. A branch is an `scf.if`.
"""

from collections.abc import Sequence

from torch_mlir import ir

from quantir.arithmetic import Scheme
from quantir.dialects.base import OP_CLASSES, Operand, Quantir, QuantirOp, build, definition_of, load, made_by
from quantir.graph.quantization import FakeQuantize, FakeQuantizeCachemask
from quantir.ir.context import new_context

__all__ = ["Quantir", "QuantirOp", "build", "definition_of", "fake_quantize", "load", "made_by", "parse"]

FakeQuantizeCachemaskOp = OP_CLASSES[FakeQuantizeCachemask]


def fake_quantize(
    x: Operand, scale: Operand, zero_point: Operand, scheme: Scheme, *, block: Sequence[int]
) -> ir.Value:
    return build(FakeQuantize(scheme, tuple(block)), x, scale, zero_point)


def parse(source: str | bytes) -> ir.Module:
    """Read MLIR text or bytecode into a new context that has every dialect Quantir uses."""
    context = new_context()
    load(context)
    return ir.Module.parse(source, context)
