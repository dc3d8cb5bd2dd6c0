"""The translation of each operator, by domain and name, from the tables of all modules of this package."""

import importlib
import pkgutil
from collections.abc import Container, Iterator

from quantir.frontend.calls import Operator
from quantir.frontend.onnx.ops.layouts import reshape_outside_blocks
from quantir.plugins import Registry, expect

_MODULES = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
_TABLES = {
    "": "OPERATORS",
    "com.microsoft": "MICROSOFT_OPERATORS",
    "com.microsoft.nchwc": "NCHWC_OPERATORS",
    "com.ms.internal.nhwc": "NHWC_OPERATORS",
    "finn.custom_op.general": "QONNX_OPERATORS",
    "onnx.brevitas": "QONNX_OPERATORS",
    "org.openvinotoolkit": "OPENVINO_OPERATORS",
    "qonnx.custom_op.channels_last": "QONNX_CHANNELS_LAST_OPERATORS",
    "qonnx.custom_op.general": "QONNX_OPERATORS",
    "trt": "TENSORRT_OPERATORS",
    "trt.plugins": "TENSORRT_OPERATORS",
}
_IN_BOTH = ("DequantizeLinear", "QuantizeLinear", "Trilu")


def _by_domain_and_name(table: object) -> Iterator[tuple[tuple[str, str], Operator]]:
    for key, operator in expect(table, dict).items():
        if not (isinstance(key, tuple) and len(key) == 2 and callable(operator)):
            raise TypeError(f"it maps {key!r} to {operator!r}, and not a (domain, name) to a function")
        yield ("" if key[0] == "ai.onnx" else key[0], key[1]), operator


_OWN: dict[tuple[str, str], Operator] = {
    (domain, name): operator
    for module in _MODULES
    for domain, table in _TABLES.items()
    for name, operator in getattr(module, table, {}).items()
}
_OWN |= {("com.microsoft", name): _OWN["", name] for name in _IN_BOTH}

OPERATORS = Registry("onnx_operators", _by_domain_and_name, [_OWN], replaceable=True)


def operators_for(domains: Container[str]) -> dict[tuple[str, str], Operator]:
    """The operators of a model that imports `domains`."""
    blocked = {("", "Reshape"): reshape_outside_blocks} if "com.microsoft.nchwc" in domains else {}
    return {**OPERATORS, **blocked}


def key_of(domain: str, op: str, domains: Container[str]) -> tuple[str, str]:
    """Models for TensorRT use blocks and float4 in opsets that lack them, so their Q and DQ are its own."""
    return "trt" if not domain and "trt" in domains and ("trt", op) in OPERATORS else domain, op
