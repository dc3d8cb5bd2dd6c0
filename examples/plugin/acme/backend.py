"""A back end. The NPU is imaginary, so the CPU's code generator and runtime simulate it."""

from dataclasses import replace
from typing import Any

from quantir import UnsupportedError
from quantir.runtime.backends import BACKENDS, Backend, CodegenOptions
from quantir.runtime.program import Program
from quantir.runtime.signature import Signature

_CPU = BACKENDS["cpu"]


def compile_module(module: Any, signature: Signature, options: CodegenOptions) -> Program:
    program = _CPU.compile(module, signature, _CPU.options(None, 1))
    for layer in program.contractions:
        if not layer.integer:
            raise UnsupportedError(f"The NPU multiplies only integers, and in `{layer.node}` {layer.why}.")
    return replace(program, backend="acme")


BACKEND = Backend(
    "acme",
    compile=compile_module,
    link=_CPU.link,
    devices=lambda: ["a simulator"],
    checks_sizes=True,
    updates_state=True,
)
