"""A pass that finds the op where a model spells it in pieces."""

from torch_mlir import ir

from acme.ops import Deadzone
from quantir import dialects
from quantir.graph.elementwise import Elementwise
from quantir.ir.rewriting import Declined, apply_patterns, replacement
from quantir.ir.types import dtype_of
from quantir.passes.analysis.movement import uniform_value
from quantir.passes.options import PipelineOptions, Placed


def _bounded(value: ir.Value, function: str) -> tuple[ir.Value | None, float | None]:
    """The tensor and the number of which `value` is that extreme."""
    op, operands = dialects.made_by(value, Elementwise)
    bound = uniform_value(operands[1]) if op == Elementwise(function) else None
    return (None, None) if bound is None else (operands[0], float(bound))


@replacement("quantir.elementwise")
def subtracted_clamp(op: ir.OpView) -> list[ir.Value] | Declined:
    if op.function != "subtract" or dtype_of(op.output) != "float32":
        return Declined("it is no subtraction of float32")
    raised, high = _bounded(op.operands[1], "minimum")
    source, low = _bounded(raised, "maximum")
    if high is None or high < 0 or low != -high or source != op.operands[0]:
        return Declined("what it subtracts is not its first operand, clamped around zero")
    return [dialects.build(Deadzone(high), source)]


def fuse_deadzone(module: ir.Module, options: PipelineOptions) -> None:
    """Turn `x - clip(x, -width, width)` into the NPU's deadzone."""
    apply_patterns(module, [subtracted_clamp])


FUSE_DEADZONE = Placed(fuse_deadzone, after="optimized", backends=["acme"])
