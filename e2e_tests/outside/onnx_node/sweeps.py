"""What the sweeps share: each case is many unconnected nodes, compiled as one model."""

import numpy as np

from ...framework import Allowance, Example
from ...onnx_builders import side_by_side

ROUNDING = Allowance("functions and sums are rounded otherwise", absolute=1e-5, relative=1e-5)


def example(uses, oracle, opset=21):
    model, args = side_by_side(uses, opset)
    return Example(model, args, specialize=False, reference=np.errstate(all="ignore")(oracle(model)))
