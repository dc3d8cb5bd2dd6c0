"""A shape rule and a dtype rule for every op, as plain functions that raise `ShapeError` to refuse.

Builders take result types from these rules, verifiers check against them, and refine-types applies them.
"""

from quantir.shape_library.dims import Dim, Shape, broadcast_shape, compatible, differ, meet, show
from quantir.shape_library.dtypes import (
    dequantize_dtype,
    fake_quantize_cachemask_dtypes,
    fake_quantize_dtype,
    float_contraction_dtype,
    int_contraction_dtype,
    quantize_dtype,
    rescale_dtype,
)
from quantir.shape_library.shapes import (
    Window,
    conv_shape,
    fake_quantize_cachemask_shapes,
    infer_block,
    int_conv_shape,
    int_matmul_shape,
    matmul_shape,
    quantize_shape,
    rescale_shape,
)

__all__ = [
    "Dim",
    "Shape",
    "Window",
    "broadcast_shape",
    "compatible",
    "conv_shape",
    "dequantize_dtype",
    "differ",
    "fake_quantize_cachemask_dtypes",
    "fake_quantize_cachemask_shapes",
    "fake_quantize_dtype",
    "float_contraction_dtype",
    "infer_block",
    "int_contraction_dtype",
    "int_conv_shape",
    "int_matmul_shape",
    "matmul_shape",
    "meet",
    "quantize_dtype",
    "quantize_shape",
    "rescale_dtype",
    "rescale_shape",
    "show",
]
