"""Every node test as the onnx package gives it, and again with its small inputs as initializers."""

from .node_tests import node_case, node_tests, parameters
from .xfails import NEED_CONSTANTS, XFAILS


def _gains_from_constants(name):
    """An inlined function repeats another test, so it needs constants only to be compiled at all."""
    return name in NEED_CONSTANTS or (name not in XFAILS and "expanded" not in name and parameters(name))


CASES = [
    *map(node_case, node_tests()),
    *(node_case(name, constant_parameters=True) for name in node_tests() if _gains_from_constants(name)),
]
