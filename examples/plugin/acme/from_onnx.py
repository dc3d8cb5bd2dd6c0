"""The converter of a custom ONNX operator."""

from acme.ops import Deadzone
from quantir.frontend.calls import Call
from quantir.graph import Builder, Value


def convert(g: Builder, call: Call) -> Value:
    return g.apply(Deadzone(call.get("width", 1.0)), call[0])


OPERATORS = {("com.acme", "Deadzone"): convert}
