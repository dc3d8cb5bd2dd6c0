"""Storage types, quantization schemes and their arithmetic in NumPy. Nothing here knows about MLIR."""

from quantir.arithmetic.quantization import (
    code_values,
    dequantize,
    fake_quantize,
    in_range,
    quantize,
    quantize_factor,
    spread,
    step_size,
    unclamped,
)
from quantir.arithmetic.scheme import Scheme
from quantir.arithmetic.storage import (
    STORAGES,
    Array,
    Storage,
    from_container,
    numpy_dtype,
    storage_for_range,
    storage_of,
    to_container,
)

__all__ = [
    "STORAGES",
    "Array",
    "Scheme",
    "Storage",
    "code_values",
    "dequantize",
    "fake_quantize",
    "from_container",
    "in_range",
    "numpy_dtype",
    "quantize",
    "quantize_factor",
    "spread",
    "step_size",
    "storage_for_range",
    "storage_of",
    "to_container",
    "unclamped",
]
