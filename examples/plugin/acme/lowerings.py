"""The op as linalg, with which every back end can run it."""

from torch_mlir import ir

from acme.ops import Deadzone
from quantir.ir import builders, scalars


def lower_deadzone(op: Deadzone, result: ir.Value, x: ir.Value) -> ir.Value:
    def body(element: ir.Value) -> ir.Value:
        return scalars.subtract(element, scalars.clamp(element, -op.width, op.width))

    return builders.elementwise([x], result.type.element_type, body)


LOWERINGS = {Deadzone: lower_deadzone}
