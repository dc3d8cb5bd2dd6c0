"""Uses each plug-in of the installed package, as a model's owner would, and checks the answers."""

import numpy as np
import onnx
import torch
from acme.from_torch import deadzone

import quantir

MODEL = """
<ir_version: 10, opset_import: ["": 21, "com.acme": 1]>
model (float[batch, 8] x) => (float[batch, 8] y) { y = com.acme.Deadzone<width = 0.5>(x) }
"""


class Custom(torch.nn.Module):
    def forward(self, x):
        return deadzone(x, 0.5)


class InPieces(torch.nn.Module):
    def forward(self, x):
        return x - x.clamp(-0.5, 0.5)


x = torch.randn(4, 8)
expected = torch.nn.functional.softshrink(x, 0.5)

assert torch.equal(quantir.compile(Custom(), (x,))(x), expected)
assert np.array_equal(quantir.compile(onnx.parser.parse_model(MODEL))(x.numpy())[0], expected)

assert "acme_deadzone" not in str(quantir.lower(InPieces(), (x,), to="optimized"))
assert "acme_deadzone" in str(quantir.lower(InPieces(), (x,), to="optimized", backend="acme"))
assert torch.equal(quantir.compile(InPieces(), (x,), backend="acme")(x), expected)
print("The op, its two converters, the pass and the back end work.")
