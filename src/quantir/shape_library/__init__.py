"""A shape rule and a dtype rule for every op, as plain functions that raise `ShapeError` to refuse.

Builders take result types from these rules, verifiers check against them, and refine-types applies them.
"""

from quantir.shape_library.dims import Shape, broadcast_shape, compatible, meet, show
from quantir.shape_library.shapes import Window, conv_shape, matmul_shape

__all__ = ["Shape", "Window", "broadcast_shape", "compatible", "conv_shape", "matmul_shape", "meet", "show"]
