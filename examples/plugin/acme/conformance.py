"""The back end's configuration of the conformance suite, with the cases that it is known to fail."""

from quantir.conformance.configs import Config
from quantir.conformance.expectations import XFail

XFAILS = dict.fromkeys(
    ["fp8_weight_linear", "int4_groups", "int4_packed_odd_width"],
    XFail("compile", "multiplies only integers", "the NPU has no kernel for float activations"),
)

CONFIG = Config("acme", filter="^(matmul|narrow_types|pooling)/", expected=XFAILS)
